"""Keeps up with a live source, by skipping decisions or dropping media when the model falls behind."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, Queue

from egocache import LiveSource, MediaPiece
from heads.live.decision import Decision
from heads.live.session import Live
from heads.notices import log

SKIP_LAG = 0.3  # with more seconds of lag than this, decisions are skipped
DROP_LAG = 5.0  # and with more than this, media is dropped
NOTICE_EVERY = 10.0  # seconds
CLOCK_JUMP = 1.0  # a step back of this many seconds is a new clock, not an overlap of sound and frames
PIECES_AHEAD = {"file": 64, "stream": 1024}


class Arrivals:
    """The pieces of a source with their arrival times. A thread reads them, so a device's buffer never overflows."""

    def __init__(self, source: LiveSource, speed: float) -> None:
        self.is_file = source.is_file
        self.speed = speed
        capacity = PIECES_AHEAD["file" if source.is_file else "stream"]
        self._queue: Queue[tuple[float, MediaPiece] | Exception | None] = Queue(capacity)
        threading.Thread(target=self._read, args=(source,), daemon=True).start()

    def _read(self, source: LiveSource) -> None:
        warned = False
        try:
            for piece in source:
                if self.speed and not self.is_file and self._queue.full():
                    if not warned:
                        log.warning("too much media is waiting, so the oldest is dropped; --speed 0 keeps it all")
                    warned = True
                    with suppress(Empty):
                        self._queue.get_nowait()
                self._queue.put((time.monotonic(), piece))
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)

    def __iter__(self) -> Iterator[tuple[float, MediaPiece]]:
        for item in iter(self._queue.get, None):
            if isinstance(item, Exception):
                raise item
            yield item


def follow(live: Live, arrivals: Arrivals) -> Iterator[tuple[Decision, float]]:
    """Each decision with its lag in seconds. A file is played at `arrivals.speed`; at 0 nothing waits or is skipped."""
    speed = arrivals.speed
    due = time.monotonic()  # when the latest piece should have been handled
    reached = 0.0  # on the media's clock
    noticed = -math.inf  # when the last notice of lag was given
    dropping = False
    for arrived, piece in arrivals:
        step = float(piece.end) - reached
        is_overlap = -CLOCK_JUMP < step < 0
        if not is_overlap:
            reached += step
        if not speed:
            due = time.monotonic()
        elif arrivals.is_file:
            due += max(0, step) / speed
            time.sleep(max(0, due - time.monotonic()))
        else:
            due = arrived

        lag = time.monotonic() - due
        if lag > DROP_LAG and not dropping:
            log.warning(f"{lag:.1f} s behind at {float(piece.time):.1f} s: dropping that media and starting afresh")
        # Once it has begun, dropping goes on until the lag is all but gone.
        dropping = lag > (SKIP_LAG if dropping else DROP_LAG)
        if dropping:
            continue
        skip = lag > SKIP_LAG and live.can_skip
        if lag > SKIP_LAG and due - noticed > NOTICE_EVERY:
            remedy = "skipping decisions to catch up" if skip else "this head's memory needs every cutoff"
            log.warning(f"{lag:.1f} s behind at {float(piece.time):.1f} s: {remedy}")
            noticed = due
        for decision in _hand_over(live, piece, skip):
            yield decision, time.monotonic() - due


def _hand_over(live: Live, piece: MediaPiece, skip: bool) -> list[Decision]:
    if piece.picture is not None:
        live.add_frame(piece.picture, piece.time)
        return []
    if piece.sound is not None:
        return live.add_sound(piece.sound, piece.time, skip=skip)
    return live.wait_until(piece.time, skip=skip)
