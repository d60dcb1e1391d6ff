"""Shares scoring among the cores. Threads are enough, since NumPy and Arrow release the interpreter's lock."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from egocache.terminal.cores import usable_cores

MOST_THREADS = 16  # each holds arrays of its own, and more would only wait for the lock
Result = TypeVar("Result")


def in_threads(work: Callable[..., Result], *arguments: Iterable[Any], most: int = MOST_THREADS) -> list[Result]:
    """Like `map`, with a thread for each core that this process may use."""
    threads = min(usable_cores(), most, MOST_THREADS)
    if threads == 1:
        return list(map(work, *arguments))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, *arguments))
