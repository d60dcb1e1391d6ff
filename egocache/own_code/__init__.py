"""Loads a user's own code, and recognises it again."""
