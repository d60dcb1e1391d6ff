"""How we tell the user that something is wrong: an error that stops the work, or a notice that doesn't."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("egocache")


class EgocacheError(Exception):
    """A fault in what the user gave us. The message names the file and the cause."""


class TakenError(EgocacheError):
    """Writing to a path would lose something, or another command is writing there."""

    def __init__(self, cause: str, remedy: str = "move it", option: str = "--out") -> None:
        super().__init__(f"{cause}; {remedy}, or choose another {option}")
        self.cause = cause


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Put `where`, such as a file's name, in front of any error that is raised inside."""
    try:
        yield
    except EgocacheError as error:
        raise EgocacheError(f"{where}: {error}") from None


@contextmanager
def each_notice_once(logger: logging.Logger = log) -> Iterator[None]:
    """Hide repeats of a notice, for work that opens the same file several times."""
    seen = Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        seen[record.getMessage()] += 1
        return seen[record.getMessage()] == 1

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
