"""What the user's functions and `hf:` models share: each window or frame goes in alone, and each result is checked."""

from abc import abstractmethod
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import ModelSettings, model_of, release_of
from egocache.backbones.fixed_inputs import with_channels
from egocache.backbones.interface import Model, Weights
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.ops import Ops
from egocache.errors import EgocacheError, log
from egocache.files import remembered
from egocache.plan import FramePair, Sound
from egocache.store.format import SHARD_ROWS
from egocache.store.metadata import MAX_FILE_BYTES, MAX_GRID_TOKENS, MAX_WIDTH

USUAL_PICTURE = 360, 640  # tried where no recording has video
FLOAT16 = np.finfo(np.float16)
Shape = tuple[int, ...]


class OutputError(EgocacheError):
    """An encoder gave something that can't be stored. Whoever knows the recording adds its name."""


def noise_for(picture: Picture | None, seed: int = 0) -> np.ndarray:
    """A frame of that size, or else a second of sound."""
    random = np.random.default_rng(seed)
    if picture:
        return random.integers(0, 256, (*picture, 3), np.uint8)
    return random.uniform(-0.5, 0.5, plan.SAMPLE_RATE).astype(np.float32)


class CustomEncoder(Weights):
    """No table knows its width or its grid, so they are found by trying it on noise."""

    def __init__(self, settings: ModelSettings) -> None:
        self.name = model_of(settings)
        self.hears = "audio" in settings.streams
        self._channels = settings.channels if release_of(settings).architecture.takes_channels else 1  # in one input
        self._window = settings.audio_window
        self._shapes: dict[Picture | None, Shape] = {}  # of one result, by the size of the picture
        self._warned = False

    @abstractmethod
    def _encode(self, inputs: Sequence[np.ndarray], device: torch.device) -> Sequence[np.ndarray]:
        """Each window of samples to [width], or each frame to [rows, columns, width]."""

    def measure(self, pictures: Collection[Picture | None]) -> None:
        seen = sorted(set(filter(None, pictures))) or [USUAL_PICTURE]
        tried: Sequence[Picture | None] = [None] if self.hears else seen
        conditions = self._conditions()
        known = remembered.recall("shapes", [conditions, tried]) if conditions else None
        if known:
            self._shapes = dict(zip(tried, map(tuple, known), strict=True))
            self.width = known[0][-1]
            return
        self._try_on(tried)
        if conditions:
            remembered.remember("shapes", [conditions, tried], [self._shapes[picture] for picture in tried])

    def _conditions(self) -> object:
        """All that the trial's outcome depends on, where that is known. A passed trial is remembered under it."""
        return None

    def _try_on(self, pictures: Sequence[Picture | None]) -> None:
        for picture in pictures:
            what = f"a test frame of {picture[1]} x {picture[0]} pixels" if picture else "a test second of noise"
            given = noise_for(picture) if picture else with_channels(noise_for(None), self._channels)
            (result,) = self._encode([given], torch.device("cpu"))
            self._require_storable(result.shape, what)
            if self._shapes and result.shape[-1] != self.width:
                raise OutputError(
                    f"{self.name} gave vectors of {result.shape[-1]} numbers for {what}, and of {self.width} for a "
                    "picture of another size. The grid may follow the picture's size, but the width must not"
                )
            self._shapes[picture] = result.shape
            self.width = result.shape[-1]
        if self.hears:
            self._try_window(plan.STEP_SAMPLES, "a test window of 0.2 s, which is how a recording starts")
        if self._window > 1:
            self._try_window(round(self._window * plan.SAMPLE_RATE), f"a test window of {self._window} s")

    def _try_window(self, length: int, what: str) -> None:
        sound = with_channels(np.resize(noise_for(None), length), self._channels)
        (result,) = self._encode([sound], torch.device("cpu"))
        self._require_shape(result, None, what)

    def grid(self, picture: Picture) -> tuple[int, int] | None:
        if self.hears:
            return None
        rows, columns, _ = self._shapes[picture]
        return rows, columns

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        def run(inputs: list[np.ndarray], picture: Picture | None, places: list[str]) -> Tensor:
            results = self._encode(inputs, ops.device)
            for given, result, place in zip(inputs, results, places, strict=True):
                self._require_usable(result, given, picture, place)
            return ops.upload(np.stack(results).astype(np.float32))

        def hear(samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Sequence[Tensor]:
            windows = [plan.samples_of(sound, samples, first_step) for sound in sounds]
            places = [f"the sound before {sound.stop / plan.STEPS_PER_SECOND:g} s" for sound in sounds]
            return run(windows, None, places).split(1)

        def see(frames: np.ndarray, first_slot: int, pairs: Sequence[FramePair]) -> Tensor:
            places = [f"the frame at {pair.first / plan.SLOTS_PER_SECOND:g} s" for pair in pairs]
            return run([frames[pair.first - first_slot] for pair in pairs], frames.shape[1:3], places)

        model = Model()
        model.ops = ops
        model.hear = hear
        model.see = see
        return model

    def _require_storable(self, shape: Shape, what: str) -> None:
        gave = f"{self.name} gave the shape {list(shape)} for {what}"
        if len(shape) != (1 if self.hears else 3) or not all(shape):
            vector = "one vector, [width]. A single number x is [x]"
            grid = "a grid, [rows, columns, width]. One vector v for the whole frame is v[None, None]"
            raise OutputError(f"{gave}, and must give {vector if self.hears else grid}")
        most = MAX_FILE_BYTES // (FLOAT16.dtype.itemsize * SHARD_ROWS["frame_time"]) - 100  # leaves room for checksums
        if shape[-1] > MAX_WIDTH or np.prod(shape[:-1]) > MAX_GRID_TOKENS or np.prod(shape) > most:
            raise OutputError(
                f"{gave}. A cache holds at most {MAX_WIDTH:,} numbers in a vector, {MAX_GRID_TOKENS:,} vectors in a "
                f"grid and {most:,} numbers for a frame"
            )

    def _require_usable(self, result: np.ndarray, given: np.ndarray, picture: Picture | None, place: str) -> None:
        self._require_shape(result, picture, place)
        self._require_finite(result, given, place)

    def _require_shape(self, result: np.ndarray, picture: Picture | None, place: str) -> None:
        expected = self._shapes[picture]
        if result.shape != expected:
            raise OutputError(
                f"{self.name} gave the shape {list(result.shape)} for {place}, and {list(expected)} for "
                f"{'a test frame of the same size' if picture else 'a test second of noise'}. Its shape must not change"
            )

    def _require_finite(self, result: np.ndarray, given: np.ndarray, place: str) -> None:
        if not np.isfinite(result).all():
            blank = f", which is {'digital silence' if self.hears else 'black'}, as a hole in the media also is"
            raise OutputError(f"{self.name} gave NaN or infinity for {place}{'' if given.any() else blank}")
        largest = np.abs(result).max()
        if largest > FLOAT16.max:
            raise OutputError(
                f"{self.name} gave {largest:g} for {place}, and a cache's float16 holds at most {FLOAT16.max:,.0f}. "
                "Scale the values down, or take their logarithm"
            )
        if 0 < largest < FLOAT16.smallest_normal and not self._warned:
            self._warned = True
            log.warning(
                f"{self.name} gave nothing above {largest:.2g} for {place}, and a cache's float16 keeps few digits of "
                "such small values. Scale them up, or take their logarithm"
            )
