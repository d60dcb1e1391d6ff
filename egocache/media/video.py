"""A recording's picture as one small upright frame a slot."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter

from egocache import plan
from egocache.media.decoders import GPU_CODECS, GPU_MIN_PIXELS, Decoders
from egocache.media.display import Display
from egocache.media.packets import Decoder, TimedFrame, decode_wanted
from egocache.media.pieces import SPLIT_CODECS, PacketRun, cut, decode_piece
from egocache.media.prefetch import Background, started_ahead
from egocache.recordings import MediaError, VideoSource

FRAMES_AHEAD = 128  # a little over a one-minute file, so that several can decode at once
# A custom encoder gets frames at full size, and few of those fit in memory. No other model's are so large.
LARGE_PIXELS = 800_000
LARGE_AHEAD = 8
MAX_LANES = 16  # files or pieces decoded at once
GPU_LANES = 7
SPARE_DECODERS = 3  # each holds about 100 MB, also in a recording that waits its turn
MAX_THREADS = 16
GPU_ERRORS = (MediaError, RuntimeError)  # FFmpeg's; PyAV's and PyTorch's

Sizes = Sequence[tuple[int, int]]  # heights and widths


class SmallFrame(NamedTuple):
    time: Fraction  # in the recording
    pictures: list[np.ndarray]  # upright, one for each size


SmallFrames = Generator[SmallFrame, None, None]


def is_large(sizes: Sizes) -> bool:
    return sum(height * width for height, width in sizes) > LARGE_PIXELS


def read_slots(
    sources: Sequence[VideoSource],
    sizes: Sizes,
    first_slot: int,
    decoders: Decoders,
    place: int = 0,
    split: bool = True,
) -> Generator[list[np.ndarray] | None, None, None]:
    """Yield without end each slot's frame [height, width, 3] at each size, or None where the slot is invalid.

    With `split`, a lone file is decoded in pieces at once. That reads minutes ahead, and gives the same frames.
    """
    since = Fraction(first_slot, plan.SLOTS_PER_SECOND) - plan.MAX_FRAME_AGE
    sources = [source for source in sources if source.offset + source.end >= since]
    reader = _FrameReader(sizes, since, decoders, place, on_gpu=_suits_gpu(sources, sizes, decoders))
    can_split = len(sources) == 1 and reader.lanes > 1 and sources[0].codec.startswith(SPLIT_CODECS)
    frames = reader.split(sources[0]) if split and can_split else reader.files(sources)
    with closing(frames):
        latest = None
        upcoming = next(frames, None)
        for slot in itertools.count(first_slot):
            while upcoming is not None and plan.first_slot_showing(upcoming.time) <= slot:
                latest = upcoming
                upcoming = next(frames, None)
            if latest is not None and plan.is_fresh(latest.time, slot):
                yield latest.pictures
            else:
                yield None


@dataclass(frozen=True)
class _FrameReader:
    """The frames that some slot shows, in order, from several decoders at once."""

    sizes: Sizes
    since: Fraction
    decoders: Decoders
    place: int
    on_gpu: bool

    @property
    def lanes(self) -> int:
        return min(self.decoders.cores, GPU_LANES if self.on_gpu else MAX_LANES)

    def files(self, sources: Sequence[VideoSource]) -> SmallFrames:
        threads = self._threads(max(1, min(len(sources), self.lanes)))

        def decode(source: VideoSource) -> SmallFrames:
            if self.on_gpu:
                return _from_gpu(source, self.sizes, self.since, threads, self.decoders)
            return _shown(source, self.sizes, self.since, threads)

        with closing(self._at_once(map(decode, sources))) as files:
            yield from itertools.chain.from_iterable(files)

    def split(self, source: VideoSource) -> SmallFrames:
        """Decode one file in pieces. After any error a single decoder starts over, and decides if the file is bad."""
        given = 0
        with suppress(*GPU_ERRORS), closing(self._pieces(source)) as frames:
            for frame in frames:
                yield frame
                given += 1
            return
        with closing(self.files([source])) as frames:
            yield from itertools.islice(frames, given, None)

    def _pieces(self, source: VideoSource) -> SmallFrames:
        with closing(cut(source, self.since)) as pieces:
            ready = deque(itertools.islice(pieces, self.lanes))
            count = len(ready)
            if count == 1:
                raise MediaError(f"{source.path}: has no seam")
            in_order = itertools.chain((ready.popleft() for _ in range(count)), pieces)
            idle: list[Decoder] = []
            decoding = (self._piece(source, piece, idle, self._threads(count)) for piece in in_order)
            with closing(self._at_once(decoding)) as parts:
                yield from _joined_at_seams(parts)

    def _piece(self, source: VideoSource, piece: PacketRun, idle: list[Decoder], threads: int) -> SmallFrames:
        """Decoders are used again, since opening one reads the file's whole index.

        A used decoder keeps the headers that it last met. Only an opening seam shows whether those suit this piece.
        """
        endless = piece.packets is None
        usable = [] if endless or piece.opening is None else idle
        try:
            decoder = usable.pop()
        except IndexError:
            engine = self.decoders.engine() if self.on_gpu else None
            if engine:
                threads = 1
            elif endless:
                threads = self._threads(1)
            decoder = Decoder(source, threads, engine, midway=piece.first > 0)
        if piece.opening is None:
            decoder.read_headers_before(piece.first)
        frames = decode_piece(piece, decoder, source, self.since)
        shrink = _shrinker(source, self.sizes, self.on_gpu)
        if piece.opening is not None:
            key = next(frames)
            yield shrink(key)
            frames = itertools.chain([key], frames)
        yield from map(shrink, _frames_in_use(frames, self.since))
        if len(idle) < SPARE_DECODERS:
            decoder.reset()
            idle.append(decoder)

    def _threads(self, at_once: int) -> int:
        """Frames wait for one another, so a decoder needs about four threads to fill a core. Decoders don't wait."""
        cores = self.decoders.cores
        return 1 if 2 * at_once > cores else min(MAX_THREADS, 4 * cores // at_once)

    def _at_once(self, parts: Iterable[SmallFrames]) -> Generator[Background[SmallFrame], None, None]:
        def in_turn(number: int, frames: SmallFrames) -> SmallFrames:
            with closing(frames):
                while True:
                    with self.decoders.core(self.place, number):
                        frame = next(frames, None)
                    if frame is None:
                        return
                    yield frame

        ahead = LARGE_AHEAD if is_large(self.sizes) else FRAMES_AHEAD
        return started_ahead(lambda part: Background(in_turn(*part), ahead), enumerate(parts), self.lanes)


def _joined_at_seams(parts: Iterable[Iterator[SmallFrame]]) -> Iterator[SmallFrame]:
    """Each piece begins with the frame that ends the one before. They differ if it lacks an earlier header."""
    last = None
    for frames in parts:
        if last is not None and not _same(last, next(frames, None)):
            raise MediaError("two pieces disagree at their seam")
        last = None
        for frame in frames:
            if last is not None:
                yield last
            last = frame
        if last is None:
            raise MediaError("a piece gave no frame")
    if last is not None:
        yield last


def _same(one: SmallFrame | None, other: SmallFrame | None) -> bool:
    if one is None or other is None:
        return False
    return one.time == other.time and all(map(np.array_equal, one.pictures, other.pictures))


def _suits_gpu(sources: Sequence[VideoSource], sizes: Sizes, decoders: Decoders) -> bool:
    """Whether the GPU takes these files, and gives to the bit the first frame that the cores give."""
    fitting = (source.codec in GPU_CODECS and source.height * source.width >= GPU_MIN_PIXELS for source in sources)
    if decoders.gpu is None or not sources or not all(fitting):
        return False
    first = sources[0]
    start = first.offset + first.start
    expected = next(_shown(first, sizes, start, threads=1), None)
    try:
        got = next(_shown(first, sizes, start, threads=1, engine=decoders.engine()), None)
        if not _same(got, expected):
            raise MediaError(f"{first.path}: its first frame comes out otherwise")
    except GPU_ERRORS as error:
        decoders.note_failure(error)
        return False
    decoders.frames_from_gpu = True
    return True


def _from_gpu(source: VideoSource, sizes: Sizes, since: Fraction, threads: int, decoders: Decoders) -> SmallFrames:
    """Decode on the GPU. If it fails, perhaps for lack of memory, the CPU goes on and decides if the file is bad."""
    last = None
    try:
        for last in _shown(source, sizes, since, 1, decoders.engine()):
            yield last
    except GPU_ERRORS as error:
        rest = _shown(source, sizes, last.time if last else since, threads)
        yield from (frame for frame in rest if last is None or frame.time > last.time)
        decoders.note_failure(error)


def _shown(
    source: VideoSource, sizes: Sizes, since: Fraction, threads: int, engine: HWAccel | None = None
) -> SmallFrames:
    shrink = _shrinker(source, sizes, engine is not None)
    yield from map(shrink, _frames_in_use(decode_wanted(source, since, threads, engine), since))


def _frames_in_use(frames: Iterable[TimedFrame], since: Fraction) -> Iterator[TimedFrame]:
    """The frames that some slot shows."""
    for _, rivals in itertools.groupby(frames, lambda rival: plan.first_slot_showing(rival[0])):
        time, frame = max(rivals, key=lambda rival: rival[0])
        if time >= since:
            yield time, frame


def _shrinker(source: VideoSource, sizes: Sizes, from_gpu: bool) -> Callable[[TimedFrame], SmallFrame]:
    to_planes = VideoReformatter()
    display = Display(source.look, source.path)

    def shrink(decoded: TimedFrame) -> SmallFrame:
        time, frame = decoded
        if from_gpu:
            # The GPU interleaves the colour planes, and FFmpeg converts that layout with other rounding.
            frame = to_planes.reformat(frame, format="yuv420p", threads=1)
        picture = display(frame)[:, source.banner :]
        return SmallFrame(time, [resize(picture, size) for size in sizes])

    return shrink


def resize(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Antialiased bicubic on bytes, as Qwen's processor does it."""
    if picture.shape[:2] == size:
        return picture.copy()
    import torch  # only here, so that `view` doesn't wait for it

    planes = torch.from_numpy(picture.copy()).unsqueeze(0).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, size, mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
