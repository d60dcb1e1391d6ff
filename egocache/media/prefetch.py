"""Iterators that run ahead of their reader, by a bounded amount, so that decoding and writing overlap the model."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Background(Generic[T]):
    """Runs a generator in a thread, at most `ahead` items in front. Its exception is raised in the reader, in order.

    With `patience`, waiting for an item for that many seconds raises TimeoutError, and closing waits for nothing.
    """

    def __init__(self, items: Generator[T, None, None], ahead: int, patience: float | None = None) -> None:
        self._patience = patience
        self._ready: deque[T] = deque()
        self._changed = threading.Condition()
        self._closed = self._ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._produce, args=(items, ahead), daemon=True)
        self._thread.start()

    def _produce(self, items: Generator[T, None, None], ahead: int) -> None:
        try:
            for item in items:
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed or len(self._ready) < ahead)
                    if self._closed:
                        break
            items.close()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def __iter__(self) -> "Background[T]":
        return self

    def __next__(self) -> T:
        with self._changed:
            if not self._changed.wait_for(lambda: self._ready or self._ended, self._patience):
                raise TimeoutError
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
        raise self._error or StopIteration

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(None if self._patience is None else 0)
        self._ready.clear()


def started_ahead(start: Callable[[T], C], items: Iterable[T], count: int) -> Generator[C, None, None]:
    """Yield `start(item)` in order with `count` of them running, and close each when the reader moves on."""
    running = deque[C]()
    waiting = map(start, items)
    try:
        running.extend(islice(waiting, count))
        while running:
            yield running[0]
            running.popleft().close()
            running.extend(islice(waiting, 1))
    finally:
        for started in running:
            started.close()
