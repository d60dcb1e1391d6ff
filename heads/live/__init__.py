"""Runs a trained head on media as it arrives."""
