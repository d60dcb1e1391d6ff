class EgocacheError(Exception):
    """A fault in what the user gave us. The message names the file and the cause."""
