"""Checks on what a file holds. Only `Malformed` is blamed on the file; any other exception is a bug of ours."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from egocache.errors import EgocacheError


class Malformed(Exception):
    """A file's content is not what its format requires. Whoever opened the file adds its name."""


@contextmanager
def refusing(heading: str) -> Iterator[None]:
    """Report a `Malformed` from the block under a heading that names the file."""
    try:
        yield
    except Malformed as error:
        raise EgocacheError(f"{heading}: {error}") from None


def parse_json(data: bytes | str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(data, object_hook=object_hook)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(f"it is cut short or is not JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Malformed("there is no such file")
    return typed(parse_json(path.read_bytes()), dict)


def typed(value: Any, kind: Any, strict: bool = True) -> Any:
    """The value as that type. Without `strict`, numbers may be written as text."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise Malformed(error) from None


def entry(section: Any, name: str, kind: Any = dict) -> Any:
    """One required entry of a JSON object, as that type."""
    if name not in typed(section, dict):
        raise Malformed(f"it has no {name!r}")
    try:
        return typed(section[name], kind)
    except Malformed as error:
        raise Malformed(f"{name}: {error}") from None
