"""What a user's head returns for made-up inputs. A run stores that, since source text can't tell what code does."""

from typing import NotRequired, TypedDict

import numpy as np

Response = list[list[float | None]]  # each row's logits. None stands for one that is not finite.
# As a share of a row's largest logit, or of 1. A head may compute in half precision, which devices round differently.
ROUNDING = 1e-3
ACROSS_DEVICES = 2e-2


class Behaviour(TypedDict):
    device: str
    scoring: Response  # of an untrained head whose weights were all moved by fixed noise
    training: Response  # of the same head in training mode
    trained: dict[str, Response]  # by seed
    loss: NotRequired[Response]  # of the untrained head for made-up labels, if it has a loss of its own


def as_response(logits: np.ndarray) -> Response:
    rows = logits.reshape(len(logits), -1)
    return [[float(f"{value:.6g}") if np.isfinite(value) else None for value in row] for row in rows]


def agree(then: Response, now: Response, same_device: bool = True) -> bool:
    if list(map(len, then)) != list(map(len, now)):
        return False
    old = np.array(then, float)
    new = np.array(now, float)
    scale = np.abs(np.nan_to_num(old)).max(1, keepdims=True, initial=1)
    tolerance = ROUNDING if same_device else ACROSS_DEVICES
    return bool(np.allclose(new / scale, old / scale, rtol=0, atol=tolerance, equal_nan=True))


def train_alike(then: Behaviour, now: Behaviour) -> bool:
    """Whether two heads start out the same. Dropout draws other numbers on another device, so it isn't compared."""
    same_device = then["device"] == now["device"]
    if same_device and not agree(then["training"], now["training"]):
        return False
    no_loss: Response = [[]]
    if same_device and not agree(then.get("loss", no_loss), now.get("loss", no_loss)):
        return False
    return agree(then["scoring"], now["scoring"], same_device)
