"""The user's own function as an encoder. It is handed one window or frame at a time, so it can't see the future.

It could still remember earlier calls, and so carry one recording into another. Inputs are therefore given to it again.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import ModelSettings
from egocache.backbones.custom import USUAL_PICTURE, CustomEncoder, OutputError
from egocache.backbones.fixed_inputs import STRONG_NOISE, fixed_inputs, fixed_inputs_in_a_row
from egocache.backbones.interface import NO_PAST, Model, Past, Reference
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.ops import Ops
from egocache.devices import without_cudnn
from egocache.errors import EgocacheError
from egocache.own_code.loading import Code, load_code, running
from egocache.store.behaviour import condense, disagreement, results_disagreement

RECENT_CALLS = 3  # on real media that are made again before rows are stored, besides the very first
GLANCE = 97  # every so-manyth value is enough to tell a lively input from a blank one


class _Call(NamedTuple):
    given: np.ndarray
    result: list[float]


class Function(CustomEncoder):
    reference_name = "the code"
    behaviour: Mapping[str, Any]

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._code = load_code(settings.audio_encoder or settings.visual_encoder)
        if isinstance(self._code.value, type) and not self.hears:
            raise EgocacheError(f"{self._code.name}: is a class, and a visual encoder must be a function")
        self._first_call: _Call | None = None
        self._recent_calls: deque[_Call] = deque(maxlen=RECENT_CALLS)

    def measure(self, pictures: Collection[Picture | None]) -> None:
        """The fixed inputs come before any other call, so that they find the function as it was loaded."""
        try:
            self.behaviour = self._behaviour_for(None if self.hears else USUAL_PICTURE)
        except Exception:
            if self.hears or not any(pictures):
                raise
            # It may be written for the size of the user's own frames. If it fails on that too, the error is shown.
            self.behaviour = self._behaviour_for(min(filter(None, pictures)))
        super().measure(pictures)
        self._require_no_leak()

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        self._require_same_behaviour()  # a worker imports the function afresh, without what a script has changed
        self._first_call = None
        self._recent_calls.clear()
        return super().load(ops, streams, video, query)

    def require_unchanged(self) -> None:
        """Some state shows only on real media, or after many calls."""
        for call in filter(None, [self._first_call, *self._recent_calls]):
            again = condense(_call(self._code, call.given))
            self._refuse(results_disagreement({"real media": call.result}, {"real media": again}))
        self._require_same_behaviour()

    def _behaviour_for(self, picture: Sequence[int] | None) -> dict[str, Any]:
        return behaviour_of(self._code, picture, self._channels, self._window)

    def _require_same_behaviour(self) -> None:
        self._refuse(disagreement(self.behaviour, self._behaviour_for(self.behaviour["picture"])))

    def _require_no_leak(self) -> None:
        """It is given the fixed inputs again, in the opposite order."""
        inputs = fixed_inputs(self.behaviour["picture"], self._channels, self._window)
        results = results_for(self.call, dict(reversed(inputs.items())))
        self._refuse(results_disagreement(self.behaviour["results"], results))

    def _refuse(self, cause: str | None) -> None:
        if cause:
            raise EgocacheError(
                f"{self.name} gave two different results for the same input ({cause}), so one recording could leak "
                "into another's features. It must use no randomness, such as dropout, and remember nothing between "
                "calls. Nothing that it reads may change while it runs, or differ between processes. To remember "
                "sound, write a class"
            )

    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        return {stream: {"code": self._code.sha256} for stream in streams}

    def origin(self, settings: ModelSettings) -> tuple[str | None, str | None]:
        return "a function", None

    def call(self, given: np.ndarray) -> np.ndarray:
        return _call(self._code, given)

    def rows_for(self, samples: np.ndarray, first_step: int, cutoffs: range) -> np.ndarray:
        """The rows of `audio`, from samples that begin at `first_step` and hold all that the cutoffs hear."""
        sounds = (plan.recent_sound(cutoff, self._window) for cutoff in cutoffs)
        return np.stack([self.call(plan.samples_of(sound, samples, first_step)) for sound in sounds])

    def _encode(self, inputs: Sequence[np.ndarray], device: torch.device) -> Sequence[np.ndarray]:
        results = [_call(self._code, given) for given in inputs]
        liveliest = int(np.argmax([given.ravel()[::GLANCE].std() for given in inputs]))
        call = _Call(inputs[liveliest].copy(), condense(results[liveliest]))
        if self._first_call is None:
            self._first_call = call
        else:
            self._recent_calls.append(call)
        return results

    def _reference(self, device: torch.device) -> Reference:
        return _DirectCall(self._code)


class Instance:
    """A new instance of the user's class. Gradients are off, or its state would keep every step's graph alive."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._steps = 0
        with running(code), torch.inference_mode(False):
            self._instance = torch.no_grad()(code.value().__call__)

    @property
    def seconds(self) -> float:
        """How much it has heard."""
        return self._steps / plan.STEPS_PER_SECOND

    def __call__(self, step: np.ndarray) -> np.ndarray:
        self._steps += 1
        return _call(self._code, step, self._instance)

    def hear(self, samples: np.ndarray) -> np.ndarray:
        """Give it whole steps one by one, and join all its results end to end."""
        return np.concatenate([self(step).ravel() for step in split_into_steps(samples)])


def split_into_steps(samples: np.ndarray) -> list[np.ndarray]:
    return np.split(samples, len(samples) // plan.STEP_SAMPLES)


def behaviour_of(code: Code, picture: Sequence[int] | None, channels: int = 1, window: float = 1) -> dict[str, Any]:
    """What a function or class returns for the fixed frames of that size, or else for the fixed sounds."""
    if isinstance(code.value, type):
        results = results_for(Instance(code).hear, fixed_inputs_in_a_row(channels))
    else:
        inputs = fixed_inputs((picture[0], picture[1]) if picture else None, channels, window)
        results = results_for(partial(_call, code), inputs)
    return {"picture": list(picture) if picture else None, "results": results}


def results_for(encode: Callable[[np.ndarray], np.ndarray], inputs: Mapping[str, np.ndarray]) -> dict[str, list[float]]:
    results = {}
    for name, given in inputs.items():
        try:
            with np.errstate(all="ignore"):
                result = encode(given)
        except Exception:
            if name == STRONG_NOISE:
                raise
            result = np.zeros(0)  # a function may refuse what its media never holds, such as digital silence
        results[name] = condense(result)
    return results


class _DirectCall(Reference):
    def __init__(self, code: Code) -> None:
        self._code = code

    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        return torch.from_numpy(_call(self._code, samples)).float()

    def visual(self, frame: np.ndarray) -> Tensor:
        return torch.from_numpy(_call(self._code, frame)).float()


def _call(code: Code, given: np.ndarray, instance: Callable[..., Any] | None = None) -> np.ndarray:
    """Both the input and the result are copied, since the function may alter the one and reuse the other.

    cuDNN's rounding would make a model's features on a GPU differ from those on a CPU.
    """
    with running(code), torch.inference_mode(False), without_cudnn():
        try:
            result = (instance or code.value)(given.copy())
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
