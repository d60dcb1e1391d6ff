"""Proof that features are right, on the user's own weights and media."""
