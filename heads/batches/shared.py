"""Lets the arms of a study share their reading of a cache."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from egocache import CachedRecording


class SharedReads:
    """Hashes each array once, and keeps the latest rows that were read, up to `room` bytes."""

    def __init__(self, room: float = 0) -> None:
        self._room = room
        self._held = 0  # in bytes
        self._rows: OrderedDict[Hashable, np.ndarray] = OrderedDict()  # the least recently used come first
        self._verified: set[Hashable] = set()
        self._lock = threading.Lock()

    def verify(self, source: CachedRecording, array: str) -> None:
        key = source.stored_as(array)
        if key not in self._verified:
            source.verify([array])
            self._verified.add(key)

    def read(self, source: CachedRecording, array: str, start: int, stop: int) -> np.ndarray:
        """Other arms may get the same rows, so they must not be changed in place."""
        if not self._room:
            return source.read(array, start, stop)
        key = source.stored_as(array), start, stop
        with self._lock:
            if key in self._rows:
                self._rows.move_to_end(key)
                return self._rows[key]
        rows = source.read(array, start, stop)
        with self._lock:
            if key not in self._rows:
                self._rows[key] = rows
                self._held += _bytes_held(rows)
            while self._held > self._room:
                _, dropped = self._rows.popitem(last=False)
                self._held -= _bytes_held(dropped)
        return rows


def _bytes_held(rows: np.ndarray) -> int:
    """Rows are a view of the whole chunks that were read for them."""
    return rows.base.nbytes if isinstance(rows.base, np.ndarray) else rows.nbytes


_current: ContextVar[SharedReads | None] = ContextVar("shared_reads", default=None)


def shared_reads() -> SharedReads:
    """Those of the study that this thread runs. Outside a study, nothing is kept."""
    return _current.get() or SharedReads()


@contextmanager
def sharing_reads(room: float) -> Iterator[None]:
    token = _current.set(SharedReads(room))
    try:
        yield
    finally:
        _current.reset(token)
