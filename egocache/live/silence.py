"""Giving up on a source that has stopped sending."""

import threading
from collections.abc import Generator
from contextlib import closing, suppress
from queue import Empty, Queue
from typing import Any, TypeVar

from egocache.recordings import MediaError

T = TypeVar("T")
ITEMS_AHEAD = 8


def until_silent(items: Generator[T, None, None], seconds: float, name: str) -> Generator[T, None, None]:
    """The items, read in a thread: FFmpeg's own timeout starts afresh at each retry, and never ends a pipe's read."""
    ready, abandoned = Queue[Any](ITEMS_AHEAD), threading.Event()

    def read() -> None:
        try:
            with closing(items):
                for item in items:
                    ready.put(item)
                    if abandoned.is_set():
                        return
            ready.put(StopIteration())
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    try:
        while not isinstance(item := ready.get(timeout=seconds), Exception):
            yield item
    except Empty:
        raise MediaError(f"{name}: sent no sound or picture for {seconds:g} s; check that it is running") from None
    finally:
        abandoned.set()
        with suppress(Empty):
            ready.get_nowait()  # the thread may be waiting for room
    if not isinstance(item, StopIteration):
        raise item
