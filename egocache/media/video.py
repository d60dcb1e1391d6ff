"""A recording's picture as one small upright frame a slot."""

import itertools
from collections.abc import Generator, Sequence
from contextlib import closing
from fractions import Fraction

import numpy as np
import torch
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter

from egocache import plan
from egocache.background import Background, started_ahead
from egocache.media.decoders import GPU_CODECS, GPU_MIN_PIXELS, Decoders
from egocache.media.packets import decode_wanted
from egocache.recordings import MediaError, VideoSource

FRAMES_AHEAD = 128  # a little over a one-minute file, so that several can decode at once
MAX_FILES_AT_ONCE, MAX_THREADS, GPU_FILES_AT_ONCE = 16, 16, 6
GPU_ERRORS = (MediaError, RuntimeError)  # FFmpeg's; PyAV's and PyTorch's

Shown = tuple[Fraction, np.ndarray]  # a frame's time in the recording, and its small upright picture


def read_slots(
    sources: Sequence[VideoSource], size: tuple[int, int], first_slot: int, decoders: Decoders, place: int = 0
) -> Generator[np.ndarray | None, None, None]:
    """Yield without end each slot's frame [height, width, 3], or None where the slot is invalid."""
    since = Fraction(first_slot, plan.SLOTS_PER_SECOND) - plan.MAX_FRAME_AGE
    sources = [source for source in sources if source.offset + source.end >= since]
    on_gpu, cores = _suits_gpu(sources, size, decoders), decoders.cores
    # Frames wait for one another, so a file needs about four threads to fill a core. Separate files don't wait.
    at_once = max(1, min(len(sources), cores, GPU_FILES_AT_ONCE if on_gpu else MAX_FILES_AT_ONCE))
    threads = 1 if 2 * at_once > cores else min(MAX_THREADS, 4 * cores // at_once)

    def decode(file: int) -> Generator[Shown, None, None]:
        source = sources[file]
        frames = _from_gpu(source, size, since, threads, decoders) if on_gpu else _shown(source, size, since, threads)
        with closing(frames):
            while True:
                with decoders.core(place, file):
                    frame = next(frames, None)
                if frame is None:
                    return
                yield frame

    running = started_ahead(lambda file: Background(decode(file), FRAMES_AHEAD), range(len(sources)), at_once)
    with closing(running) as files:
        frames = itertools.chain.from_iterable(files)
        latest, upcoming = None, next(frames, None)
        for slot in itertools.count(first_slot):
            while upcoming is not None and plan.first_slot_showing(upcoming[0]) <= slot:
                latest, upcoming = upcoming, next(frames, None)
            yield latest[1] if latest is not None and plan.is_fresh(latest[0], slot) else None


def _suits_gpu(sources: Sequence[VideoSource], size: tuple[int, int], decoders: Decoders) -> bool:
    """Whether the GPU takes these files, and gives to the bit the first frame that the cores give."""
    fitting = (source.codec in GPU_CODECS and source.height * source.width >= GPU_MIN_PIXELS for source in sources)
    if decoders.gpu is None or not sources or not all(fitting):
        return False
    first = sources[0]
    expected = next(_shown(first, size, first.offset + first.start, 1), None)
    try:
        got = next(_shown(first, size, first.offset + first.start, 1, decoders.engine()), None)
        if got is None or expected is None or got[0] != expected[0] or not np.array_equal(got[1], expected[1]):
            raise MediaError(f"{first.path}: its first frame comes out otherwise")
    except GPU_ERRORS as error:
        decoders.note_failure(error)
        return False
    decoders.frames_from_gpu = True
    return True


def _from_gpu(
    source: VideoSource, size: tuple[int, int], since: Fraction, threads: int, decoders: Decoders
) -> Generator[Shown, None, None]:
    """Where the GPU gives up, perhaps for want of memory, the cores go on. They also judge whether the file is bad."""
    last = None
    try:
        for last in _shown(source, size, since, 1, decoders.engine()):
            yield last
    except GPU_ERRORS as error:
        rest = _shown(source, size, last[0] if last else since, threads)
        yield from (frame for frame in rest if last is None or frame[0] > last[0])
        decoders.note_failure(error)


def _shown(
    source: VideoSource, size: tuple[int, int], since: Fraction, threads: int, engine: HWAccel | None = None
) -> Generator[Shown, None, None]:
    """The frames that some slot shows."""
    to_planes, to_rgb = VideoReformatter(), VideoReformatter()
    decoded = decode_wanted(source, since, threads, engine)
    for _, rivals in itertools.groupby(decoded, lambda rival: plan.first_slot_showing(rival[0])):
        time, frame = max(rivals, key=lambda rival: rival[0])
        if time >= since:
            # The GPU interleaves the colour planes, and FFmpeg converts that layout with other rounding.
            frame = to_planes.reformat(frame, format="yuv420p", threads=1) if engine else frame
            rgb = to_rgb.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield time, resize(np.rot90(rgb, source.turns)[:, source.banner :], size)


def resize(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Antialiased bicubic on bytes, as Qwen's processor does it."""
    planes = torch.from_numpy(picture.copy()).unsqueeze(0).permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
