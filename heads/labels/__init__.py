"""Turns speech intervals into targets and events."""
