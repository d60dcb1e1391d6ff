"""Trains heads and adapters, and runs them over recordings."""
