"""What a user's function returned for a few fixed inputs. Two functions count as one only if these results agree.

A hash of the results would change with the machine's rounding, so they are stored, and compared to a tolerance.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta

KEPT = 128  # the most numbers that are stored of one result
MAX_PICTURE_SIDE = 16_384
# Of the length of all the results. It is about the precision of a cache's float16, and far above float32's rounding.
TOLERANCE = 1e-3
# One large feature could hide a change in a small one, so each is also held to its own size, or to the typical one's.
FEATURE_TOLERANCE = 1e-2
TYPICAL_FEATURE_TOLERANCE = 3e-3
LARGEST = 1e30  # stands for infinity, which JSON can't hold

_Side = Annotated[int, Meta(ge=1, le=MAX_PICTURE_SIDE)]
_Numbers = Annotated[list[Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]], Meta(max_length=KEPT)]


class Behaviour(TypedDict):
    picture: Annotated[list[_Side], Meta(min_length=2, max_length=2)] | None  # the test frames' size; None for sound
    results: Annotated[dict[str, _Numbers], Meta(min_length=1, max_length=64)]  # by input; empty where it raised


def condense(result: np.ndarray) -> list[float]:
    """At most `KEPT` numbers. A longer result is added up in groups with fixed random signs, which keeps distances."""
    values = np.where(np.isfinite(result), result, 0).ravel()
    if len(values) > KEPT:
        signs = np.frombuffer(hashlib.shake_128(b"egocache").digest(len(values)), np.uint8) % 2 * 2.0 - 1
        values = np.bincount(np.arange(len(values)) % KEPT, signs * values)
    return [float(f"{value:.6g}") for value in values.clip(-LARGEST, LARGEST)]


def disagreement(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """How two records differ by more than rounding, as in "its results for a sweep differ by 12%"."""
    if then["picture"] != now["picture"]:
        return "it takes pictures of another size"
    return results_disagreement(then["results"], now["results"])


def results_disagreement(then: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> str | None:
    for name in {**then, **now}:
        if len(then.get(name, ())) != len(now.get(name, ())):
            return f"it gives another number of values for {name}"
    names = list(then)
    before = _as_table([then[name] for name in names])
    after = _as_table([now.get(name, []) for name in names])
    errors = after - before
    sizes = np.maximum(abs(before), abs(after))
    features = np.linalg.norm(sizes, axis=0)
    if not features.any():
        return None
    floor = TYPICAL_FEATURE_TOLERANCE * np.quantile(features[features > 0], 0.5, method="lower")
    results = np.linalg.norm(sizes, axis=1)
    # A result near zero, as for silence, is mostly rounding, so it is judged by the typical result's length.
    limits = TOLERANCE * np.maximum(results, np.median(results))
    whole = np.linalg.norm(errors, axis=1) > limits
    single = np.linalg.norm(errors, axis=0) > FEATURE_TOLERANCE * features + floor
    if not (whole.any() or single.any()):
        return None
    judged = slice(None) if whole.any() else single
    distances = np.linalg.norm(errors[:, judged], axis=1)
    worst = int(distances.argmax())
    share = distances[worst] / np.linalg.norm(sizes[worst, judged])
    return f"its results for {names[worst]} differ by {100 * share:.3g}%"


def _as_table(results: list[list[float]]) -> np.ndarray:
    return np.array([np.pad(np.array(result, float), (0, KEPT - len(result))) for result in results])
