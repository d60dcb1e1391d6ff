"""`Settings` and `Tuning` decide what a run's numbers are. `Execution` only decides where they are computed."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import egocache
from egocache import EgocacheError, names_code
from egocache.constants import STEPS_PER_SECOND
from egocache.terminal.wording import flag
from heads.fusions import FUSION_CHOICES, MAX_SECONDS, CustomFusion, Fusion, has_row, row_of, split_added
from heads.losses import LOSSES

Callback = Callable[[dict[str, Any]], object]  # is given each entry of a learning curve
CHOICES: dict[str, Collection[str]] = {
    "label_rule": ("half", "any"),
    "eval": ("test", "dev"),
    "modality": ("both", "audio", "visual"),
    "loss": LOSSES,
    "schedule": ("cosine", "constant"),
    "wearer": ("labelled", "each"),
}
STEP_SECONDS = 1 / STEPS_PER_SECOND
RESAMPLES = 1000
MAX_SEEDS = 32
MAX_FOLDS = 100
MAX_COUNT = 100_000
MAX_LR = 1000
MAX_ASD_WEIGHT = 1000
MIN_HOURS = 0.001
MAX_HOURS = 1_000_000


class Splits(NamedTuple):
    """Which splits a run reads for each purpose."""

    training: tuple[str, ...]
    calibration: tuple[str, ...]
    scored: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What to train and how to score it."""

    fusion: Any  # a built-in name, or your own `Head`: as FILE:NAME, as module:NAME, or the class
    seeds: Sequence[int] = (0, 1, 2)  # one head is trained for each
    epochs: int = 4
    lr: float = 3e-4  # the peak learning rate, reached after the warm-up
    schedule: str = "cosine"  # a warm-up and then half a cosine, or "constant"
    batch_size: int = 128
    layers: int | None = None  # use only this many of the last stored layers of `global`; default: all
    hold: bool = False  # read `global` at the latest block boundary, and not at the cutoff
    label_rule: str = "half"  # a speaker is active if they speak in "half" of a bin, or in "any" of it
    eval: str = "test"  # the split to score; with "dev", test is never read
    calibrate: bool = False  # keep dev out of the training, and choose the event thresholds on it
    folds: int | None = None  # cross-validate over the groups of train and dev
    audio_delay: float = 0  # read the local audio from this many seconds earlier
    history: float | None = None  # seconds of the past to read, where the fusion takes it; default: the fusion's
    modality: str = "both"  # or "audio" or "visual", for EgoSpeak's models
    gated: bool = False  # add local features to the global state through a gate that starts at zero
    loss: str = "ce"  # a row of `LOSSES` in heads/losses.py
    asd_weight: float = 0  # the weight of the active-speaker loss
    wearer: str = "labelled"  # or "each", to cast every speaker as the wearer in turn
    recurrent: bool = False  # carry a state through each recording, so that the head can remember its whole past
    span: float | None = None  # the seconds of each stretch that a recurrent head trains on; default: the fusion's
    hours: float | None = None  # train on only so many recorded hours; fewer are always a part of more
    detector_errors: bool = False  # give a timing head's labels a detector's lag and mistakes, except on test

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_numbers()
        self._settle_seeds()
        if self.is_loaded:
            self._check_fusion_options()
            self._settle_span()
            self._settle_history()
        self._settle_folds()

    def _check_choices(self) -> None:
        if not (self.is_loaded or names_code(self.fusion)):
            raise EgocacheError(f"--fusion {self.fusion}: choose from {', '.join(FUSION_CHOICES)}")
        for name, allowed in CHOICES.items():
            value = getattr(self, name)
            if not (isinstance(value, str) and value in allowed):
                raise EgocacheError(f"{flag(name)} {value}: choose from {', '.join(allowed)}")

    def _check_numbers(self) -> None:
        for name in ("epochs", "batch_size", "layers"):
            value = getattr(self, name)
            if value is not None and not 1 <= value <= MAX_COUNT:
                raise EgocacheError(f"{flag(name)} {value}: give at least 1 and at most {MAX_COUNT:,}")
        if not 0 < self.lr <= MAX_LR:
            raise EgocacheError(f"--lr {self.lr}: give a positive number up to {MAX_LR}")
        if self.hours is not None and not MIN_HOURS <= self.hours <= MAX_HOURS:
            raise EgocacheError(f"--hours {self.hours}: give a number from {MIN_HOURS} to {MAX_HOURS:,}")

    def _settle_seeds(self) -> None:
        self._set("seeds", tuple(self.seeds))
        in_range = all(0 <= seed < 2**32 for seed in self.seeds)
        distinct = len(set(self.seeds)) == len(self.seeds)
        if not (in_range and distinct and 1 <= len(self.seeds) <= MAX_SEEDS):
            raise EgocacheError(f"--seeds: give 1 to {MAX_SEEDS} different whole numbers below 2^32, such as 0,1,2")

    def _check_fusion_options(self) -> None:
        """Refuse an option that this fusion would ignore."""
        row = self.row
        if "global" not in row.arrays and (self.hold or self.layers):
            raise EgocacheError(f"--hold and --layers act on the global stream, which {self.fusion} doesn't read")
        applies = {
            "audio_delay": any(split_added(array)[0] == "audio" for array in self.arrays),
            "history": self._takes_history,
            "recurrent": row.span is not None,
            "detector_errors": row.can_hear,
        }
        for name in ("modality", "gated", "loss", "asd_weight"):
            applies[name] = name in row.options
        for name in applies:
            is_given = getattr(self, name) != getattr(Settings, name)
            if is_given and not applies[name]:
                advice = " with --recurrent; give --span" if name == "history" and row.history else ""
                raise EgocacheError(f"{flag(name)} has nothing to act on in {self.fusion}{advice}")
        require_multiple("audio_delay", self.audio_delay, STEP_SECONDS)
        if not 0 <= self.asd_weight <= MAX_ASD_WEIGHT:
            raise EgocacheError(f"--asd-weight {self.asd_weight}: give a number from 0 to {MAX_ASD_WEIGHT}")

    def _settle_span(self) -> None:
        if self.recurrent:
            if self.span is None:
                self._set("span", self.row.span)
            require_multiple("span", self.span or 0, STEP_SECONDS, lowest=1)
        elif self.span is not None:
            raise EgocacheError(f"--span {self.span}: goes with --recurrent")

    def _settle_history(self) -> None:
        if self.history is None:
            if self._takes_history:
                self._set("history", self.row.history)
        elif not STEP_SECONDS <= self.history <= self.row.max_history:
            raise EgocacheError(f"--history {self.history}: give {STEP_SECONDS} to {self.row.max_history} seconds")

    def _settle_folds(self) -> None:
        if self.folds is None:
            return
        if not 2 <= self.folds <= MAX_FOLDS:
            raise EgocacheError(f"--folds {self.folds}: give 2 to {MAX_FOLDS}")
        if self.calibrate:
            raise EgocacheError("--folds trains on dev too, so it can't go with --calibrate; try --eval dev")
        self._set("eval", "dev")

    def _set(self, name: str, value: object) -> None:
        """Settle a field of this frozen class while it is being made."""
        object.__setattr__(self, name, value)

    @property
    def _takes_history(self) -> bool:
        replaced_by_span = self.recurrent and self.row.recurs_over_history
        return self.row.history is not None and not replaced_by_span

    # The properties below are for use inside the package, and are not part of the public API.
    @property
    def is_loaded(self) -> bool:
        """False while `fusion` only names a user's code. Making a `Settings` never imports that."""
        return has_row(self.fusion)

    @property
    def row(self) -> Fusion:
        return row_of(self.fusion)

    @property
    def arrays(self) -> tuple[str, ...]:
        """The arrays that the head reads."""
        chosen = [array for array in self.row.arrays if self.modality in ("both", array)]
        return (*chosen, *self.row.added)

    @property
    def sources(self) -> tuple[str, ...]:
        """The arrays that its inputs are made from: those above, and `audio` if its timing is that of voices."""
        voices = ["audio"] if self.row.hears_voices else []
        return tuple(dict.fromkeys([*self.arrays, *voices]))

    def hearing(self, has_voices: bool) -> "Settings":
        return replace(self, fusion=CustomFusion.of(self.fusion, self.row.hearing(has_voices)))

    def with_row(self, **changes: Any) -> "Settings":
        return replace(self, fusion=CustomFusion.of(self.fusion, replace(self.row, **changes)))

    @property
    def splits(self) -> Splits:
        if self.folds:
            return Splits(training=("train", "dev"), calibration=(), scored=("train", "dev"))
        holds_dev_out = self.calibrate or self.eval == "dev"
        return Splits(
            training=("train",) if holds_dev_out else ("train", "dev"),
            calibration=("dev",) if self.calibrate else (),
            scored=(self.eval,),
        )


def require_multiple(name: str, seconds: float, step: float, lowest: float = 0, highest: float = MAX_SECONDS) -> None:
    steps = seconds / step
    if not lowest <= seconds <= highest or abs(steps - round(steps)) > 1e-7:
        raise EgocacheError(f"{flag(name)} {seconds}: give a multiple of {step} s, from {lowest} to {highest}")


def require_tunable(settings: Settings) -> None:
    if settings.row.source or settings.row.added:
        raise EgocacheError("tuning needs a built-in head that was fitted without --with")
    if "global" not in settings.arrays or settings.hold or settings.folds:
        raise EgocacheError("tuning needs a run that reads global at every cutoff, with no --hold or --folds")
    if settings.recurrent:
        raise EgocacheError("tuning shuffles blocks of 2 s, so it can't start from a --recurrent run")


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """How to train a LoRA adapter. The batch size, the loss and the targets come from the run that is tuned."""

    rank: int = 16
    alpha: float = 32  # the adapter's output is scaled by alpha / rank
    upper: int | None = None  # adapt only this many of the last layers; default: all
    fixed_head: bool = False  # train the adapter alone
    epochs: int = 1
    lr: float = 1e-4
    seed: int | None = None  # which of the run's heads to start from; default: its first
    calibrate: bool = False  # keep dev out of the tuning; this is always done if the run was calibrated

    def __post_init__(self) -> None:
        Settings(fusion="global", epochs=self.epochs, lr=self.lr)  # the same limits hold


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where to train."""

    device: str | None = None  # "cpu", "cuda", "cuda:N" or "mps"; default: a GPU if there is one
    memory: float = 8  # in GB. Features that fit neither in it nor on the GPU are streamed, in another random order.
    progress: bool = True
    plain: bool = False  # run the backbone without the fused kernels and the GPU's video decoders
    audit: bool = True  # before extracting, check the backbone against stock transformers

    def __post_init__(self) -> None:
        if not 0 < self.memory < math.inf:
            raise EgocacheError(f"--memory {self.memory}: give a positive number of GB")


def with_device(execution: Execution | None) -> Execution:
    """Choose and try the device, so that a command does this once and before any work."""
    execution = execution or Execution()
    return replace(execution, device=str(egocache.choose_device(execution.device)))


def for_the_backbone(execution: Execution) -> egocache.Execution:
    devices = [execution.device] if execution.device else []
    return egocache.Execution(
        devices=devices, plain=execution.plain, audit=execution.audit, progress=execution.progress
    )
