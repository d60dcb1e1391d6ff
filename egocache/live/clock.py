"""Media in pieces of any size to the rows that a cache would hold. The sound is the clock."""

import copy
import math
from bisect import bisect
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from egocache import plan
from egocache.errors import EgocacheError
from egocache.faces.offline import MADE_BY
from egocache.faces.tracker import FaceTracker
from egocache.features.identity import settings_for
from egocache.live.microphone import ChannelChoice, Microphone
from egocache.live.rows import Corners, Cutoff, Resized, RowMaker
from egocache.media.audio import MAX_LATENESS, Jitter
from egocache.media.display import easycom_banner
from egocache.media.probe import MAX_RATE, MAX_SIDE, MIN_RATE
from egocache.media.resample import CausalResampler
from egocache.settings import EncoderChoice, Execution, Settings
from egocache.store.format import SIGNALS, Stream

GAP = Fraction(1)  # seconds without sound that start a new recording
MAX_WAITING_BYTES = 2e9
MAX_WAITING_BOXES = 100_000
Time = float | Fraction
Frame = np.ndarray | Callable[[], np.ndarray]
Sound = np.ndarray | bytes | bytearray | memoryview


class TimedFrame(NamedTuple):
    """Each function works once, when it is first needed."""

    time: Fraction
    whole: Callable[[], np.ndarray]  # but for any banner
    resized: Callable[[], Resized]


def _exact(time: Time) -> Fraction:
    if not math.isfinite(time):
        raise EgocacheError(f"{time} is not a time in seconds")
    if isinstance(time, Fraction):
        return time
    return Fraction(round(float(time) * plan.MICROSECONDS), plan.MICROSECONDS)


class LiveFeatures:
    """Features of media as it arrives. Add frames and boxes before the sound of the same time, on one clock."""

    faces_by = MADE_BY  # what `faces` finds them with, as a cache's `boxes_by` names it

    def __init__(
        self,
        streams: Mapping[str, Stream],
        *,
        rate: int = plan.SAMPLE_RATE,
        channels: int | None = None,
        channel: ChannelChoice = None,
        pcm: str = "int16",
        picture: tuple[int, int] | None = None,
        cut_banner: bool = False,
        boxes: bool = False,
        faces: bool = False,
        face_model: str | Path | None = None,
        weights: str | Path | None = None,
        adapter: str | Path | None = None,
        audio_encoder: EncoderChoice = None,
        visual_encoder: EncoderChoice = None,
        execution: Execution | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        """`picture` is the frames' height and width. `cut_banner` cuts EasyCom's banner from them.

        People are pooled under the `boxes` that you add, or under the `faces` that are tracked, or from whole frames.
        Sound given as bytes has `channels` interleaved, in the format `pcm`. `channel` picks one, counted from 1,
        or as many as the streams hear, in order. It may be a function of how many there are.
        `only` names the streams to make, if not all are wanted.
        """
        if not MIN_RATE <= rate <= MAX_RATE or rate % 1:
            raise EgocacheError(f"a rate of {rate} Hz: give a whole number from {MIN_RATE} to {MAX_RATE}")
        if picture is not None and (len(picture) != 2 or not all(1 <= side <= MAX_SIDE for side in picture)):
            raise EgocacheError(f"a picture of {picture}: give a height and a width, up to {MAX_SIDE}")
        if (faces or cut_banner) and picture is None:
            raise EgocacheError("`faces` and `cut_banner` need frames, so give `picture=(height, width)`")
        if faces and boxes:
            raise EgocacheError("give either `boxes=True` to add boxes of your own, or `faces=True` to have them found")
        self._rate = int(rate)
        self._picture = picture and (picture[0], picture[1])
        self._boxed = boxes
        self._banner = easycom_banner(*picture) if picture and cut_banner else 0
        wanted = {name: stream for name, stream in streams.items() if only is None or name in only}
        heard = max((stream.channels for stream in wanted.values()), default=1)
        hearing = [stream for stream in wanted.values() if "channel" in stream.settings]
        sides = bool(hearing) and all(stream.has_sides for stream in hearing)
        self._microphone = Microphone(channels, channel, pcm, heard, sides)
        if SIGNALS in wanted:
            raise EgocacheError("signals come from a table, and can't be made live; name the other streams in `only`")
        self._tracker = FaceTracker(face_model) if faces and "people" in wanted else None
        parts = settings_for(
            streams, weights=weights, adapter=adapter, audio_encoder=audio_encoder, visual_encoder=visual_encoder
        )
        cut_picture = picture and (picture[0], picture[1] - self._banner)
        self._rows = RowMaker(wanted, _narrowed(parts, wanted), cut_picture, execution or Execution())
        self._frames: deque[TimedFrame] = deque()
        self._untracked: deque[TimedFrame] = deque()
        self._boxes: deque[tuple[Fraction, Mapping[Any, Corners]]] = deque()
        self._restart(Fraction(0))

    @property
    def channels(self) -> int:
        """How many channels the sound has, as far as is known."""
        return self._microphone.channels or 1

    def reset(self, time: Time = 0) -> None:
        """Start a new recording, whose zero is at this time."""
        self._microphone.reset()
        for waiting in (self._frames, self._untracked, self._boxes):
            waiting.clear()
        self._restart(_exact(time))

    def _restart(self, zero: Fraction) -> None:
        self._zero = zero
        self._last_stamp = zero
        self._position = 0  # in samples from zero
        self._resample = CausalResampler(self._rate)
        # The resampler takes whole samples in and out. At a rate such as 44,056 Hz that is a second, and not a step.
        self._span_steps = plan.STEPS_PER_SECOND // math.gcd(self._rate, plan.STEPS_PER_SECOND)
        self._span = self._microphone.silence(self._samples_before(self._span_steps))
        self._real = False
        self._latest: TimedFrame | None = None
        self._rows.restart(zero)
        if self._tracker:
            self._tracker.reset()
            self._boxes.clear()

    def add_frame(self, picture: Frame, time: Time) -> None:
        """Add a frame as upright RGB bytes [height, width, 3], or as a function that gives them when needed."""
        if self._picture is None:
            raise EgocacheError("to take frames, give `picture=(height, width)` at the start")
        if not callable(picture):
            picture = np.array(picture)
            if picture.dtype != np.uint8 or picture.shape != (*self._picture, 3):
                raise EgocacheError(f"a frame is {picture.dtype} {picture.shape}, and not uint8 {(*self._picture, 3)}")

        @cache
        def without_banner() -> np.ndarray:
            pixels = picture() if callable(picture) else picture
            return pixels[:, self._banner :]

        frame = TimedFrame(_exact(time), without_banner, cache(lambda: self._rows.resized(without_banner())))
        self._resize_early(frame.time)
        for waiting in [self._frames, self._untracked] if self._tracker else [self._frames]:
            _queue(waiting, frame, MAX_WAITING_BYTES / (3 * math.prod(self._picture)))

    def _resize_early(self, now: Fraction) -> None:
        """Once the frames have passed the next slot, its frame is known, and a decision needn't wait for resizing."""
        if not self._frames:
            return
        last = self._frames[-1]
        slot = plan.count_slots(self._position * plan.STEPS_PER_SECOND // self._rate)
        if plan.first_slot_showing(last.time - self._zero) == slot < plan.first_slot_showing(now - self._zero):
            last.resized()

    def add_boxes(self, boxes: Mapping[Hashable, Sequence[float]], time: Time) -> None:
        """Add each visible person's box at this time, as x1, y1, x2 and y2 in the pixels of the frames as given."""
        if not self._boxed or self._picture is None:
            raise EgocacheError("to take boxes, give `boxes=True` and `picture` at the start")
        edges = {person: np.array(box, float) for person, box in boxes.items()}
        if not all(box.shape == (4,) and np.isfinite(box.astype(np.float32)).all() for box in edges.values()):
            raise EgocacheError("a box is four finite numbers: x1, y1, x2 and y2")
        shifted = {person: (box - (self._banner, 0) * 2).astype(np.float32).tolist() for person, box in edges.items()}
        _queue(self._boxes, (_exact(time), shifted), MAX_WAITING_BOXES)

    def add_sound(self, samples: Sound, time: Time | None = None, *, skip: bool = False) -> list[Cutoff]:
        """Add sound, which starts at `time` or else follows the last. Returns the cutoffs that it completes.

        It is PCM bytes, cut anywhere, or an array of [samples] or [samples, channels].
        With `skip`, the language model runs only at block boundaries, and the other cutoffs may come out later.
        """
        start = None if time is None else _exact(time)
        begun = self._microphone.begun
        heard = self._microphone(samples)
        if heard.shape[1:] != self._span.shape[1:]:  # the first sound has shown how many channels there are
            self._span = self._microphone.silence(len(self._span))
        gap = 0 if start is None else math.ceil(self._samples_until(start) - begun)
        # A Fraction is a file's own exact stamp. A float comes from a clock that jitters both ways.
        tick = 1 if isinstance(time, Fraction) else MAX_LATENESS * self._rate
        correction = Jitter.of(self._rate, tick).correction(gap)
        silence = self._microphone.silence(max(0, correction))
        sound = heard[max(0, -correction) :]
        return self._write(silence, False, skip) + self._write(sound, True, skip)

    def wait_until(self, time: Time, *, skip: bool = False) -> list[Cutoff]:
        """Move the clock on where there is no sound."""
        missing = math.floor(self._samples_until(time))
        # A cutoff that falls between two samples is reached all the same.
        cutoff = math.floor((_exact(time) - self._zero) * plan.STEPS_PER_SECOND)
        missing = max(0, missing, self._samples_before(cutoff) - self._position)
        return self._write(self._microphone.silence(missing), False, skip)

    def _samples_before(self, cutoff: int) -> int:
        return -(-cutoff * self._rate // plan.STEPS_PER_SECOND)

    def _samples_until(self, time: Time) -> Fraction:
        """After a gap, or a clock that went back, a new recording starts at this time."""
        time = _exact(time)
        if (time - self._zero) * self._rate - self._position > GAP * self._rate or time < self._last_stamp - GAP:
            self._restart(time)
        self._last_stamp = time
        return (time - self._zero) * self._rate - self._position

    def _write(self, samples: np.ndarray, real: bool, skip: bool) -> list[Cutoff]:
        cutoffs = []
        while len(samples):
            self._microphone.settle()
            cutoff = self._position * plan.STEPS_PER_SECOND // self._rate + 1
            at = self._position % len(self._span)
            room = self._samples_before(cutoff) - self._position
            part = samples[:room]
            samples = samples[room:]
            self._span[at : at + len(part)] = part
            self._position = self._position + len(part)
            self._real = self._real or real
            self._track_faces()
            if len(part) == room:
                slot = plan.new_slot(cutoff)
                if slot is not None:
                    self._rows.show(slot, self._frame_at(slot), self._boxes_at(slot))
                cutoffs += self._rows.take(self._resampled_step(cutoff), self._real, skip)
                self._real = False
        return cutoffs

    def _resampled_step(self, cutoff: int) -> np.ndarray:
        """The filter is causal, so the part of the span that is yet to come changes nothing in this step."""
        resample = copy.copy(self._resample) if cutoff % self._span_steps else self._resample
        return np.split(resample(self._span), self._span_steps)[(cutoff - 1) % self._span_steps]

    def _track_faces(self) -> None:
        """A frame is tracked once the sound has passed it, since only then is it known which recording it is of."""
        while self._tracker and self._untracked and (self._untracked[0][0] - self._zero) * self._rate < self._position:
            time, picture, _ = self._untracked.popleft()
            if time < self._zero:
                continue
            boxes = self._tracker.add_frame(picture, time - self._zero)
            if boxes:
                self._boxes.append((time, boxes))

    def _frame_at(self, slot: int) -> Resized | None:
        while self._frames and plan.first_slot_showing(self._frames[0].time - self._zero) <= slot:
            self._latest = self._frames.popleft()
        if self._latest is None:
            return None
        time = self._latest.time - self._zero
        return self._latest.resized() if time >= 0 and plan.is_fresh(time, slot) else None

    def _boxes_at(self, slot: int) -> dict[Hashable, Corners] | None:
        shown: dict[Hashable, Corners] = {}
        while self._boxes:
            time, boxes = self._boxes[0]
            used_by, fresh = plan.slot_of_box((time - self._zero) * plan.MICROSECONDS)
            if used_by > slot:
                break
            self._boxes.popleft()
            if used_by == slot and fresh and time >= self._zero:
                shown.update(boxes)
        return shown if self._boxed or self._tracker else None


def _narrowed(parts: Sequence[Settings], wanted: Collection[str]) -> list[Settings]:
    """The settings that make any of the wanted streams, cut down to those."""
    narrowed = []
    for part in parts:
        streams = [name for name in part.streams if name in wanted]
        if streams:
            adapter = part.adapter if "global" in streams else None
            narrowed.append(replace(part, streams=streams, adapter=adapter))
    return narrowed


def _queue(waiting: deque, item: TimedFrame | tuple[Fraction, object], limit: float) -> None:
    """Insert an item in order of time. If it lies well before the last one, the clock went back."""
    if waiting and item[0] < waiting[-1][0] - GAP:
        waiting.clear()
    if len(waiting) >= limit:
        raise EgocacheError(f"{len(waiting):,} frames are waiting for their sound; call `add_sound` or `wait_until`")
    waiting.insert(bisect(waiting, item[0], key=lambda earlier: earlier[0]), item)
