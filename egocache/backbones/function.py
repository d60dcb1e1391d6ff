"""The user's own function as an encoder. It is handed one window or frame at a time, so it can't see the future."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egocache.backbones.custom import CustomEncoder, OutputError, noise_for
from egocache.backbones.interface import NO_PAST, Past, Reference
from egocache.errors import EgocacheError
from egocache.settings import Settings
from egocache.user_code import Code, load_code, running

REPEATS_WITHIN = 1e-3  # of a result's length, which allows for a GPU's rounding


class Function(CustomEncoder):
    reference_name = "the code"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._code = load_code(settings.audio_encoder or settings.visual_encoder)
        if isinstance(self._code.value, type):
            raise EgocacheError(f"{self._code.name}: is a class, and an encoder must be a function")

    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        return {stream: {"code": self._code.sha256} for stream in streams}

    def origin(self, settings: Settings) -> tuple[str | None, str | None]:
        return "a function", None

    def _encode(self, inputs: Sequence[np.ndarray], device: torch.device) -> Sequence[np.ndarray]:
        return [_call(self._code, each) for each in inputs]

    def _reference(self, device: torch.device) -> Reference:
        return _DirectCall(self._code)

    def require_repeatable(self) -> None:
        """Its short audit. Rows that depend on earlier calls would change with the batch, a resume or live use."""
        picture = next(iter(self._shapes))
        first, _, again = (_call(self._code, noise_for(picture, seed)) for seed in (0, 1, 0))
        first, again = np.nan_to_num(first, posinf=0, neginf=0), np.nan_to_num(again, posinf=0, neginf=0)
        if first.shape != again.shape or np.linalg.norm(first - again) > REPEATS_WITHIN * np.linalg.norm(first):
            raise EgocacheError(
                f"{self.name} gave two different results for the same input, so its features could not be made again. "
                "It must use no randomness, such as dropout, and remember nothing between calls. "
                "With --no-audit, the command goes on without this check"
            )


class _DirectCall(Reference):
    def __init__(self, code: Code) -> None:
        self._code = code

    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        return torch.from_numpy(_call(self._code, samples)).float()

    def visual(self, frame: np.ndarray) -> Tensor:
        return torch.from_numpy(_call(self._code, frame)).float()


def _call(code: Code, given: np.ndarray) -> np.ndarray:
    """Both the input and the result are copied, since the function may alter the one and reuse the other."""
    with running(code), torch.inference_mode(False):
        try:
            result = code.value(given.copy())
        except torch.OutOfMemoryError as error:  # or it would be taken for too large a batch
            raise RuntimeError("the function ran out of GPU memory") from error
    if isinstance(result, Tensor) and not result.is_complex():
        result = result.detach().cpu().double().numpy()
    try:
        values = np.asarray(result)
    except (ValueError, TypeError, RuntimeError):  # parts of unequal length, or tensors that NumPy can't read
        values = np.array(None)
    if values.dtype.kind not in "biuf":
        found = f"an array of {result.dtype}" if hasattr(result, "dtype") else f"{result!r:.60}"
        raise OutputError(f"{code.name} returned {found}, and must return an array of real numbers")
    return values.astype(np.float64)
