"""What decodes a worker's video: its cores, shared in the order that frames are needed, and its GPU's video engines."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from av.codec.hwaccel import HWAccel

from egocache.errors import log

# These standards fix every decoded bit, so it doesn't matter what decodes them.
GPU_CODECS = ("h264 yuv420p", "hevc yuv420p", "vp9 yuv420p")
GPU_MIN_PIXELS = 1280 * 720  # the cores keep up with smaller pictures


class Decoders:
    def __init__(self, cores: int = 1, gpu: int | None = None) -> None:
        self.cores = cores
        self.gpu = gpu
        self.frames_from_gpu = False
        self._warned = False
        self._free = cores
        self._waiting: set[tuple[int, int]] = set()
        self._changed = threading.Condition()
        self._places = itertools.count()

    def next_in_line(self) -> int:
        return next(self._places)

    @contextmanager
    def core(self, place: int, file: int) -> Iterator[None]:
        """Files far ahead use only the cores that nearer ones leave idle."""
        with self._changed:
            self._waiting.add((place, file))
            self._changed.wait_for(lambda: self._free and min(self._waiting) == (place, file))
            self._waiting.remove((place, file))
            self._free -= 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += 1
                self._changed.notify_all()

    def engine(self) -> HWAccel:
        """A GPU decoder for this thread. It shares PyTorch's CUDA context, as a second would cost time and memory."""
        import torch

        torch.cuda.set_device(self.gpu)
        torch.zeros(1, device="cuda")  # makes the context current here
        options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
        return HWAccel("cuda", str(self.gpu), allow_software_fallback=False, options=options, is_hw_owned=True)

    def note_failure(self, cause: object) -> None:
        if not self._warned:
            self._warned = True
            log.warning(f"the GPU can't decode a video ({cause}); the cores do it, with the same result")
