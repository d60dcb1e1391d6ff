"""Fitting heads and adapters, and running them over recordings."""
