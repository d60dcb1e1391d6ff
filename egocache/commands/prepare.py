"""The `prepare` command."""


def prepare() -> None:
    """To be written."""
