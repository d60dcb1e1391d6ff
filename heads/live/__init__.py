"""A trained head on media as it arrives."""
