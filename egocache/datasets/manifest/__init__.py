"""The user's own recordings, listed in a CSV file."""
