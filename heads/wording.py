"""Counts as they are written in messages and reports."""


def plural(count: int, noun: str) -> str:
    """For example, "1 onset" and "1,026 onsets"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
