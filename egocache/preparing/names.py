"""The parts of a file's name."""

import re

from egocache.datasets.text import as_name

SEPARATORS = re.compile(r"[-_. ]+")
DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_. ]?(0[1-9]|1[0-2])[-_. ]?(0[1-9]|[12]\d|3[01])")
TOKEN = re.compile(r"\d+|[^\W\d_]+")
# A number after one of these words may count whole sessions.
SESSION_WORD = re.compile(r"session|sess?|meeting|conversation|interview|visit|call|episode|ep|group|dyad|pair|family")
# A folder with such a name sorts files by their kind, and is no session's.
KIND_FOLDER = re.compile(r"(video|audio|sound|media|recording|clip|wav|flac|mp3|mp4)s?")


def name_key(name: str) -> str:
    """Names with the same key are the same name."""
    return as_name(name).casefold().strip()


def tokens_of(name: str) -> list[str]:
    """Its words and numbers, in lower case."""
    return TOKEN.findall(as_name(name).casefold())
