"""How we speak to the user: the logger, errors, and the small pieces that messages are made of."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from egocache import EgocacheError

log = logging.getLogger("heads")


class TakenError(EgocacheError):
    """Writing to a path would lose something, or another command is writing there."""

    def __init__(self, cause: str, remedy: str = "move it", option: str = "--out") -> None:
        super().__init__(f"{cause}; {remedy}, or choose another {option}")
        self.cause = cause


def flag(setting: str) -> str:
    """The command-line option of a setting, such as `--batch-size` for `batch_size`."""
    return "--" + setting.replace("_", "-")


def listed(phrases: Sequence[str], conjunction: str = "and") -> str:
    """The phrases as in a sentence: "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key whose value differs, such as "epochs is 3, and was 1"."""
    keys = (key for key in {**then, **now} if then.get(key) != now.get(key))
    return {key: f"{key} is {now.get(key)!r:.80}, and was {then.get(key)!r:.80}" for key in keys}


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Put `where`, such as a file's name, in front of any error that is raised inside."""
    try:
        yield
    except EgocacheError as error:
        raise EgocacheError(f"{where}: {error}") from None
