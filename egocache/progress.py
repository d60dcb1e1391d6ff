"""The one kind of progress bar that every long job shows."""

import logging
from collections.abc import Iterable

from tqdm import tqdm

from egocache.errors import log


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
    return tqdm(items, title, total, initial=done, unit=f" {unit}", smoothing=0.1, disable=None if wanted else True)
