"""Log-mel spectra as OpenBMB's streaming processor gives them: their floor follows the loudest of the recent past."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.minicpm.sizes import BUFFER_SECONDS
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.whisper import FFT_SIZE, STEP_FRAMES, Spectra
from egocache.plan import STEP_SAMPLES, STEPS_PER_SECOND, Sound

FULL_STEPS, DROPPED_STEPS = BUFFER_SECONDS * STEPS_PER_SECOND, 10 * STEPS_PER_SECOND
FOLLOWS_FROM = 5 * STEPS_PER_SECOND  # until then the only floor is that of the logarithm
SPAN = 8  # powers of ten from the maximum down to the floor
REACH = FFT_SIZE // 2  # samples on each side of a frame's centre


def buffer_start(stop: int) -> int:
    """The oldest step still buffered once `stop` steps have come. A full buffer drops its first ten seconds."""
    return max(0, (stop - FULL_STEPS) // DROPPED_STEPS + 1) * DROPPED_STEPS


class StreamingMels:
    def __init__(self, ops: Ops, count: int) -> None:
        self._ops, self._spectra = ops, Spectra(ops, count)

    def __call__(self, samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> list[Tensor]:
        """Each sound's [frames, mels], from nothing after its end. `samples` reach back past its buffer's start."""
        ops, device = self._ops, self._ops.device
        steps = np.array([(buffer_start(s.start), buffer_start(s.stop), s.start, s.stop) for s in sounds]) - first_step
        oldest_at_start, oldest, start, stop = ops.upload(steps.T.copy())[..., None]
        longest = max(each.stop - each.start for each in sounds)
        size = longest * STEP_SAMPLES + FFT_SIZE
        padded = functional.pad(ops.upload(samples), (REACH, size))

        clips = padded.unfold(0, size, STEP_SAMPLES)[start[:, 0]]
        clips = torch.where(torch.arange(size, device=device) < REACH + (stop - start) * STEP_SAMPLES, clips, 0.0)
        logs = self._spectra(clips, centred=False)
        inside = torch.arange(longest * STEP_FRAMES, device=device) < (stop - start) * STEP_FRAMES
        own_peak = torch.where(inside, logs.amax(1), -torch.inf).amax(1)

        # A frame before the sound looks at most 40 samples into it.
        by_step = self._spectra(padded[: len(samples) + FFT_SIZE], centred=False).amax(0).view(-1, STEP_FRAMES).amax(1)
        step = torch.arange(len(by_step), device=device)

        def earlier_peak(since: Tensor) -> Tensor:
            return torch.where((since <= step) & (step < start), by_step, -torch.inf).amax(1)

        def floor(peak: Tensor, at: Tensor) -> Tensor:
            return torch.where(at + first_step >= FOLLOWS_FROM, peak[:, None] - SPAN, -torch.inf)

        # The unit before reads this one's first frame, so that frame must not change as the tail grows.
        first = floor(earlier_peak(oldest_at_start), start)
        others = floor(torch.maximum(own_peak, earlier_peak(oldest)), stop).expand(-1, logs.shape[-1] - 1)
        mels = ((torch.maximum(logs, torch.cat([first, others], 1)[:, None]) + 4) / 4).mT
        return [own[: (each.stop - each.start) * STEP_FRAMES] for own, each in zip(mels, sounds, strict=True)]
