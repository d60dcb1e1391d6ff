"""Turns forecasts into measures and their intervals."""
