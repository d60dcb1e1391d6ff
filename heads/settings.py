"""Settings that decide a run, apart from those that only decide where it is computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from egocache import EgocacheError


@dataclass(frozen=True)
class Fusion:
    vectors: tuple[str, ...]  # arrays with a row a cutoff
    slots: int = 0  # how many of the latest slots' tokens are attended to

    @property
    def arrays(self) -> tuple[str, ...]:
        return (*self.vectors, "visual") if self.slots else self.vectors


FUSIONS = {
    "global": Fusion(("global",)),
    "audio": Fusion(("audio",)),
    "global+audio": Fusion(("global", "audio")),
    "pooled": Fusion(("global", "audio", "pooled")),
    "sva": Fusion(("global", "audio"), slots=1),
    "tsva": Fusion(("global", "audio"), slots=2),
}
LABEL_RULES = ("half", "any")
RESAMPLES = 1000
MAX_SEEDS, MAX_FOLDS, MAX_COUNT, MAX_LR = 32, 100, 100_000, 1000


class Splits(NamedTuple):
    """Which splits are read, and what for."""

    training: tuple[str, ...]
    calibration: tuple[str, ...]
    scored: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to train and how to judge it."""

    fusion: str
    seeds: Sequence[int] = (0,)
    epochs: int = 4
    lr: float = 3e-4  # the peak, after warm-up
    batch_size: int = 128
    layers: int | None = None  # the last so many of the stored layers; default: all
    hold: bool = False  # read `global` at the latest block boundary
    label_rule: str = "half"  # or "any"
    eval: str = "test"  # or "dev", which never reads test
    calibrate: bool = False  # keep dev out of the training, and freeze the event thresholds on it
    folds: int | None = None  # cross-validate over the groups of train and dev

    def __post_init__(self) -> None:
        choices = {"fusion": FUSIONS, "label_rule": LABEL_RULES, "eval": ("test", "dev")}
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise EgocacheError(f"{_flag(name)} {getattr(self, name)}: choose from {', '.join(allowed)}")
        for name in ("epochs", "batch_size", "layers"):
            if (value := getattr(self, name)) is not None and not 1 <= value <= MAX_COUNT:
                raise EgocacheError(f"{_flag(name)} {value}: give at least 1 and at most {MAX_COUNT:,}")
        if not 0 < self.lr <= MAX_LR:
            raise EgocacheError(f"--lr {self.lr}: give a positive number up to {MAX_LR}")
        object.__setattr__(self, "seeds", tuple(self.seeds))
        distinct = {seed for seed in self.seeds if 0 <= seed < 2**32}
        if not 1 <= len(self.seeds) == len(distinct) <= MAX_SEEDS:
            raise EgocacheError(f"--seeds: give 1 to {MAX_SEEDS} different whole numbers below 2^32, such as 0,1,2")
        if "global" not in FUSIONS[self.fusion].vectors and (self.hold or self.layers):
            raise EgocacheError(f"--hold and --layers act on the global stream, which {self.fusion} doesn't read")
        if self.folds is not None:
            if not 2 <= self.folds <= MAX_FOLDS:
                raise EgocacheError(f"--folds {self.folds}: give 2 to {MAX_FOLDS}")
            if self.calibrate:
                raise EgocacheError("--folds trains on dev too, so it can't go with --calibrate; try --eval dev")
            object.__setattr__(self, "eval", "dev")


def splits_of(settings: Settings) -> Splits:
    if settings.folds:
        return Splits(("train", "dev"), (), ("train", "dev"))
    training = ("train",) if settings.calibrate or settings.eval == "dev" else ("train", "dev")
    return Splits(training, ("dev",) * settings.calibrate, (settings.eval,))


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where to train."""

    device: str | None = None  # "cpu", "cuda" or "cuda:N"; default: a GPU if there is one
    memory: float = 8  # GB. Features that fit neither in it nor on the GPU are streamed, in another random order.
    progress: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.memory < math.inf:
            raise EgocacheError(f"--memory {self.memory}: give a positive number of GB")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
