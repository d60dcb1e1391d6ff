"""Settings that decide a run, apart from those that only decide where it is computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from egocache import EgocacheError
from heads.fusions import FAMILY_ARRAYS, FUSIONS, Fusion

LABEL_RULES = ("half", "any")
RESAMPLES = 1000
MAX_SEEDS, MAX_FOLDS, MAX_COUNT, MAX_LR = 32, 100, 100_000, 1000
MAX_SECONDS, MAX_PEOPLE_HISTORY, MAX_ASD_WEIGHT = 600, 30, 1000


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
    audio_delay: float = 0  # seconds by which the local audio lags
    history: float | None = None  # seconds, for the person ladder and EgoSpeak's models; default: the fusion's
    modality: str = "both"  # or "audio" or "visual", for EgoSpeak's models
    adapter: bool = False  # add local evidence to the global state through a gate that starts at zero
    loss: str = "ce"  # EgoSpeak's cross-entropy, or "bce" for class-balanced binary
    asd_weight: float = 0  # of the active-speaker loss

    def __post_init__(self) -> None:
        choices = {"fusion": FUSIONS, "label_rule": LABEL_RULES, "eval": ("test", "dev")}
        choices |= {"modality": ("both", "audio", "visual"), "loss": ("ce", "bce")}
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
        self._check_options()
        if self.folds is not None:
            if not 2 <= self.folds <= MAX_FOLDS:
                raise EgocacheError(f"--folds {self.folds}: give 2 to {MAX_FOLDS}")
            if self.calibrate:
                raise EgocacheError("--folds trains on dev too, so it can't go with --calibrate; try --eval dev")
            object.__setattr__(self, "eval", "dev")

    def _check_options(self) -> None:
        fusion = FUSIONS[self.fusion]
        applies = {
            "audio_delay": "audio" in arrays_of(self),
            "history": fusion.history is not None,
            "modality": fusion.family == "egospeak",
            "adapter": "global" in fusion.vectors and self.fusion != "global",
            "loss": fusion.family != "rule",
            "asd_weight": fusion.family == "people" and self.fusion != "temporal",
        }
        for name in (name for name in applies if not applies[name] and getattr(self, name) != getattr(Settings, name)):
            raise EgocacheError(f"{_flag(name)} has nothing to act on in {self.fusion}")
        require_multiple("audio_delay", self.audio_delay, 0.2)
        if not 0 <= self.asd_weight <= MAX_ASD_WEIGHT:
            raise EgocacheError(f"--asd-weight {self.asd_weight}: give a number from 0 to {MAX_ASD_WEIGHT}")
        longest = MAX_PEOPLE_HISTORY if fusion.family == "people" else MAX_SECONDS
        if self.history is None:
            object.__setattr__(self, "history", fusion.history)
        elif not 0.2 <= self.history <= longest:
            raise EgocacheError(f"--history {self.history}: give 0.2 to {longest} seconds")


def require_multiple(name: str, seconds: float, step: float, lowest: float = 0) -> None:
    if not lowest <= seconds <= MAX_SECONDS or abs(seconds / step - round(seconds / step)) > 1e-7:
        raise EgocacheError(f"{_flag(name)} {seconds}: give a multiple of {step} s, from {lowest} to {MAX_SECONDS}")


def fusion_of(settings: Settings) -> Fusion:
    return FUSIONS[settings.fusion]


def arrays_of(settings: Settings) -> tuple[str, ...]:
    """Those of a cache that it reads."""
    fusion = fusion_of(settings)
    added = FAMILY_ARRAYS.get(fusion.family, ())
    return (*fusion.vectors, *(added if settings.modality == "both" else [settings.modality]))


def splits_of(settings: Settings) -> Splits:
    if settings.folds:
        return Splits(("train", "dev"), (), ("train", "dev"))
    training = ("train",) if settings.calibrate or settings.eval == "dev" else ("train", "dev")
    return Splits(training, ("dev",) * settings.calibrate, (settings.eval,))


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """How to train an adapter. The batch, the loss and the targets are the frozen run's."""

    rank: int = 16
    alpha: float = 32  # a change is scaled by alpha / rank
    upper: int | None = None  # adapt only the last so many layers; default: all
    fixed_head: bool = False
    epochs: int = 1
    lr: float = 1e-4
    seed: int | None = None  # which of the frozen run's heads to start from; default: its first
    calibrate: bool = False  # a calibrated run's tuning is calibrated anyway

    def __post_init__(self) -> None:
        Settings(fusion="global", epochs=self.epochs, lr=self.lr)


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where to train."""

    device: str | None = None  # "cpu", "cuda", "cuda:N" or "mps"; default: a GPU if there is one
    memory: float = 8  # GB. Features that fit neither in it nor on the GPU are streamed, in another random order.
    progress: bool = True
    plain: bool = False  # run the backbone without the fused kernels and the GPU's video engines
    audit: bool = True  # before extracting, hold the backbone to stock transformers

    def __post_init__(self) -> None:
        if not 0 < self.memory < math.inf:
            raise EgocacheError(f"--memory {self.memory}: give a positive number of GB")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
