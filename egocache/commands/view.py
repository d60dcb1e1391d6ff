"""The `view` command."""


def view() -> None:
    """To be written."""
