"""Keeping up with a source that doesn't wait."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from queue import Queue
from typing import Any

from heads.acting.live import Decision, Live
from heads.corpus import log

BEHIND, HOPELESS = 0.3, 5.0  # seconds of lag past which decisions are skipped, and media is dropped
NOTICE_EVERY = 10.0
PIECES_AHEAD = {"file": 64, "stream": 1024}


def arrivals(source: Iterable[Any], ahead: int) -> Iterator[tuple[float, Any]]:
    """Each piece with when it came. A thread reads them, so that a device's buffer never overflows."""
    queue: Queue[Any] = Queue(ahead)

    def read() -> None:
        try:
            for piece in source:
                queue.put((time.monotonic(), piece))
            queue.put(None)
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    while (item := queue.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item


def follow(live: Live, source: Iterable[Any], is_file: bool, speed: float) -> Iterator[tuple[Decision, float]]:
    """Each decision with its lag in seconds. A file plays at `speed`; at 0 nothing is paced or skipped."""
    origin, noticed, dropping = time.monotonic(), -math.inf, False
    for arrived, piece in arrivals(source, PIECES_AHEAD["file" if is_file else "stream"]):
        due = origin + float(piece.end) / speed if speed else time.monotonic()
        if is_file:
            time.sleep(max(0, due - time.monotonic()))
        elif speed:
            due = arrived
        lag = time.monotonic() - due
        if lag > HOPELESS and not dropping:
            log.warning(f"{lag:.1f} s behind at {float(piece.time):.1f} s: dropping that media and starting afresh")
        if dropping := lag > (BEHIND if dropping else HOPELESS):
            continue
        if (skip := lag > BEHIND) and due - noticed > NOTICE_EVERY:
            log.warning(f"{lag:.1f} s behind at {float(piece.time):.1f} s: skipping decisions to catch up")
            noticed = due
        decisions = []
        if piece.picture is not None:
            live.add_frame(piece.picture, piece.time)
        elif piece.sound is not None:
            decisions = live.add_sound(piece.sound, piece.time, skip=skip)
        else:
            decisions = live.wait_until(piece.time, skip=skip)
        yield from ((decision, time.monotonic() - due) for decision in decisions)
