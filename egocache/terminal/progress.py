"""The one kind of progress bar that every long job shows."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from tqdm import tqdm

from egocache.errors import log

T = TypeVar("T")


def progress_bar(
    title: str,
    unit: str,
    items: Iterable | None = None,
    *,
    total: int | None = None,
    done: int = 0,
    shown: bool = True,
) -> tqdm:
    """A tqdm bar over `items`, or one to update by hand. It is drawn only on a terminal, and not with `--quiet`."""
    wanted = shown and log.isEnabledFor(logging.WARNING)
    return tqdm(
        items,
        desc=title,
        total=total,
        leave=False,
        initial=done,
        unit=f" {unit}",
        smoothing=0.1,
        disable=None if wanted else True,  # None leaves it to whether there is a terminal
    )


def for_each_recording(title: str, work: Callable[[str], T], ids: Sequence[str], threads: int, shown: bool) -> list[T]:
    """Do the work in threads, under a bar. An error or an interrupt cancels what has not yet begun."""
    with ThreadPoolExecutor(threads) as pool, closing(pool.map(work, ids)) as done:  # type: ignore[type-var]
        return list(progress_bar(title, "recordings", done, total=len(ids), shown=shown))
