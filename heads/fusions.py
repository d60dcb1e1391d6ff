"""The table of fusions. A fusion is one system that `--fusion` names: which features it reads, and with which head.

To add one, write its reader and its head, and add a row here. No other code looks at a fusion's name. A user's own
head gets a row from `own_row`, and that row travels with its name, as a `CustomFusion`.

`--help` and the commands that read a run use this table, and must not import PyTorch. So a row names its head with
`lazy`. It names its reader in the same way, because the readers import this file.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from egocache import Code, EgocacheError
from egocache.constants import STEPS_PER_SECOND, STREAM_OF

CUTOFF_ARRAYS = ("global", "audio", "pooled", "signals")  # the arrays that hold one vector for each cutoff
VISION_ARRAYS = frozenset({"visual", "pooled", "person", "person_valid"})
BOX_ARRAYS = frozenset({"person", "person_valid"})  # the arrays that only a recording with boxes has
READABLE = (*CUTOFF_ARRAYS, "visual", "person")  # the arrays that a user's head may read
MAX_OTHERS = 16  # those who first speak after so many others share the last track
TIMING_WIDTHS = {"timing": 2, "timing_per_person": MAX_OTHERS}  # what it may read of the past speech labels
MAX_SECONDS = 600
MAX_PEOPLE_SECONDS = 30
SPAN_SECONDS = 60
# An array of a `--with` cache has that cache's number after its name. The main cache is the first.
ADDED = re.compile(r"(audio|visual|pooled|people|signals)(_[1-9]\d?)")


def split_added(name: str) -> tuple[str, str]:
    """The name of an array or stream in its own cache, and its suffix: "audio_2" gives "audio" and "_2"."""
    match = ADDED.fullmatch(name)
    return (match[1], match[2]) if match else (name, "")


def stream_of(array: str) -> str:
    stored, suffix = split_added(array)
    return STREAM_OF[stored] + suffix


def has_own_units(stream_settings: Mapping[str, Any]) -> bool:
    """Whether a user's function or table made a stream, so that each entry may be in another unit."""
    return "code" in stream_settings or "columns" in stream_settings


def vector_arrays(arrays: Sequence[str]) -> list[str]:
    """Those that a head gets as one vector for each cutoff."""
    return [array for array in arrays if array in CUTOFF_ARRAYS or ADDED.fullmatch(array)]


def lazy(name: str, **options: Any) -> Callable[..., Any]:
    """Stand in for `module:NAME` with these options. It is imported when it is called."""
    return partial(_import_and_call, name, **options)


def _import_and_call(name: str, *arguments: Any, **options: Any) -> Any:
    return resolve_name(name)(*arguments, **options)


READ_VECTORS = lazy("heads.batches.readers:read_vectors")
CONCAT_HEAD = lazy("heads.models.fused:ConcatHead")


@dataclass(frozen=True)
class Fusion:
    summary: str
    arrays: tuple[str, ...]  # the arrays of a cache that it reads
    reader: Callable[..., Any] = READ_VECTORS  # takes a `RecordingView`, gives `HeadInputs`
    model: Callable[..., Any] = CONCAT_HEAD  # takes the settings and the shapes, gives a `FusionHead`

    # The settings that it takes besides those of every fusion. `hold`, `layers` and `audio_delay` go with the arrays.
    options: tuple[str, ...] = ("loss",)
    history: float | None = None  # the default of `--history`, in seconds; None if it doesn't take that option
    max_history: float = MAX_SECONDS
    span: float | None = SPAN_SECONDS  # the default of `--span`; None if it can't be `--recurrent`
    recurs_over_history: bool = False  # its network is recurrent already, so `--recurrent` takes its history's place

    # What a live session, a run and a report must know about it.
    lookback: int = 1  # how many times its history the reader looks back, and so a live session must keep
    averages_frames: bool = False  # it reads only the mean of a frame's tokens, so a live session keeps only that
    has_attention: bool = False  # its runs store the attention over visual tokens
    reads_labels: bool = False  # it is given past speech labels, so it can't be deployed
    can_hear: bool = False  # the voices stream can stand in for those labels
    reads_who_speaks: bool = False  # it is told which person in view spoke, so a box must be a speaker's
    reads_grid: bool = False  # its visual tokens keep their rows and columns

    # These are set for one run, and never in the table.
    added: tuple[str, ...] = ()  # the arrays of `--with` caches, such as "audio_2"
    standardised: tuple[str, ...] = ()  # the arrays from a function or a table, whose entries have units of their own
    timing: tuple[str, ...] = ()  # those of `TIMING_WIDTHS` that a user's head reads
    hears_voices: bool = False  # its timing comes from the voices stream, and not from labels
    source: str | None = None  # for a user's head, the hash of its code
    code: Code | None = None  # that code, once the user has named it
    outside: bool = False  # its predictions were made outside egocache, so they may have used the future

    def hearing(self, has_voices: bool) -> "Fusion":
        """The row for features that have the voices stream, or lack it."""
        if not self.can_hear:
            return self
        return replace(self, hears_voices=has_voices, reads_labels=not has_voices)

    @property
    def is_probe(self) -> bool:
        """Whether it is a built-in head that is given labels. A user's head gets only their timing."""
        return self.reads_labels and not self.timing

    @property
    def has_own_loss(self) -> bool:
        """Whether a user's class, or one of its bases, replaces the `loss` that `Head` defines."""
        classes = self.code.value.__mro__ if self.code else ()
        return sum("loss" in vars(kind) for kind in classes) > 1


GLOBAL_AND_AUDIO = ("global", "audio")
GATED = ("loss", "gated")


def _fused_with(branch: str, **options: Any) -> Callable[..., Any]:
    """The main head with one more branch."""
    return partial(CONCAT_HEAD, branch=lazy(branch, **options))


def _visual(summary: str, *, slots: int) -> Fusion:
    return Fusion(
        summary,
        arrays=(*GLOBAL_AND_AUDIO, "visual"),
        reader=lazy("heads.batches.readers:read_tokens", slots=slots),
        model=_fused_with("heads.models.parts:VisualBranch", slots=slots),
        options=GATED,
        has_attention=True,
    )


def _people(summary: str, *, merge: str | None = None, each_hears: bool = False) -> Fusion:
    return Fusion(
        summary,
        arrays=(*GLOBAL_AND_AUDIO, "person"),
        reader=lazy("heads.batches.readers:read_people", tracked=merge is None),
        model=_fused_with("heads.models.people:PeopleBranch", merge=merge, each_hears=each_hears),
        options=GATED if merge == "first" else (*GATED, "asd_weight"),
        history=8,
        max_history=MAX_PEOPLE_SECONDS,
        lookback=2,  # a track's age at the start of the history reaches as far back again
    )


def _egospeak(summary: str, *, network: str, history: float, long_memory: bool = False) -> Fusion:
    return Fusion(
        summary,
        arrays=("audio", "visual"),
        reader=lazy("heads.batches.readers:read_history", long_memory=long_memory),
        model=lazy("heads.models.egospeak:EgoSpeakHead", network=lazy(network)),
        options=("loss", "modality"),
        history=history,
        span=None if long_memory else history,
        recurs_over_history=not long_memory,
        averages_frames=True,
    )


def _rule(summary: str, *, reader: str) -> Fusion:
    return Fusion(
        summary,
        arrays=(),
        reader=lazy(reader),
        model=lazy("heads.models.rules:Rule"),
        options=(),
        span=None,
        reads_labels=True,
    )


def _timing(summary: str, *, per_person: bool) -> Fusion:
    return Fusion(
        summary,
        arrays=(),
        reader=lazy("heads.batches.timing:read_timing", per_person=per_person),
        model=lazy("heads.models.timing:TimingHead", per_person=per_person),
        history=1,
        max_history=MAX_PEOPLE_SECONDS,
        reads_labels=True,
        can_hear=not per_person,
    )


def _privileged(summary: str, *, speech: bool = True, **options: bool) -> Fusion:
    return Fusion(
        summary,
        arrays=(*GLOBAL_AND_AUDIO, "person_valid"),
        reader=lazy("heads.batches.privileged:read_activity", speech=speech, **options),
        model=_fused_with("heads.models.people:ActivityBranch"),
        options=GATED,
        reads_labels=True,
        reads_who_speaks=speech,
    )


FUSIONS = {
    # One vector of each array.
    "global": Fusion("The language model's state alone.", arrays=("global",)),
    "audio": Fusion("The last second of audio alone.", arrays=("audio",)),
    "global+audio": Fusion(
        "The language model's state and the last second of audio.",
        arrays=GLOBAL_AND_AUDIO,
        options=GATED,
    ),
    "pooled": Fusion(
        "Adds the mean of the people in view.",
        arrays=(*GLOBAL_AND_AUDIO, "pooled"),
        options=GATED,
    ),
    # Visual tokens.
    "sva": _visual("Adds attention over the latest frame's tokens.", slots=1),
    "tsva": _visual("Adds attention over the tokens of the last two frames, joined by a GRU.", slots=2),
    # The people in view.
    "temporal": _people("Adds a GRU over the mean of each frame's people.", merge="first"),
    "person-set": _people("Adds a GRU over each frame's people, averaged after an MLP.", merge="after the MLP"),
    "tracks": _people("Adds a GRU along each person's track."),
    "person-audio": _people("Adds a GRU along each person's track, which attends to the audio.", each_hears=True),
    # Baselines.
    "egospeak-gru": _egospeak(
        "EgoSpeak's GRU baseline.",
        network="heads.models.egospeak:Gru",
        history=25.6,
    ),
    "egospeak-mamba": _egospeak(
        "EgoSpeak's Mamba baseline.",
        network="heads.models.egospeak:Mamba",
        history=25.6,
    ),
    "egospeak-transformer": _egospeak(
        "EgoSpeak's Transformer baseline.",
        network="heads.models.egospeak:Lstr",
        history=520,
        long_memory=True,
    ),
    # Controls.
    "global-matched": Fusion(
        "The language model's state alone, with as many parameters as global+audio.",
        arrays=("global",),
        model=_fused_with("heads.models.fused:MatchedBranch"),
        options=GATED,
    ),
    "prior": Fusion(
        "Always forecasts each class's share of the training data.",
        arrays=(),
        reader=lazy("heads.batches.readers:read_nothing"),
        model=lazy("heads.models.rules:Prior"),
        options=(),
        span=None,
    ),
    # Controls that read past speech labels.
    "persistence": _rule(
        "Forecasts that whoever is speaking now goes on.",
        reader="heads.batches.privileged:read_persistence",
    ),
    "silence-timeout": _rule(
        "Scores the wearer higher the longer the others have been silent.",
        reader="heads.batches.privileged:read_silence",
    ),
    "timing": _timing("Reads only when the wearer spoke, and when anyone else did.", per_person=False),
    "timing-per-person": _timing("Reads only when the wearer spoke, and when each other person did.", per_person=True),
    "privileged-visibility": _privileged("Adds who was in view in the last second.", speech=False),
    "privileged-delayed": _privileged("Adds which people in view spoke, one second earlier.", delayed=True),
    "privileged-shuffled": _privileged("Adds which people in view spoke, with their ids shuffled.", shuffled=True),
    "privileged-per-person": _privileged("Adds which people in view spoke in the last second."),
    "privileged-aggregate": _privileged("Adds whether anyone in view spoke in the last second.", merged=True),
}
FUSION_CHOICES = (*FUSIONS, "FILE.py:NAME", "module:NAME")


class CustomFusion(str):
    """A fusion's name together with a row that is not in the table."""

    row: Fusion

    @classmethod
    def of(cls, name: str, row: Fusion) -> str:
        if FUSIONS.get(name) == row:
            return str(name)
        fusion = cls(name)
        fusion.row = row
        return fusion

    def __deepcopy__(self, memo: object) -> "CustomFusion":
        return self


def has_row(fusion: object) -> bool:
    return isinstance(fusion, CustomFusion) or fusion in FUSIONS


def row_of(fusion: str) -> Fusion:
    return fusion.row if isinstance(fusion, CustomFusion) else FUSIONS[fusion]


def own_row(reads: Any, history: Any, source: str | None = None, code: Code | None = None) -> Fusion:
    """The row of a user's head, from its `reads` and `history`."""
    names = (reads,) if isinstance(reads, str) else reads
    choices = (*READABLE, *TIMING_WIDTHS)
    if not (isinstance(names, Sequence) and names and all(name in choices for name in names)):
        raise EgocacheError(f"reads is {reads!r:.80}; name one or more of {', '.join(choices)}")
    names = tuple(dict.fromkeys(names))
    arrays = tuple(name for name in names if name in READABLE)
    timing = tuple(name for name in names if name in TIMING_WIDTHS)

    longest = MAX_PEOPLE_SECONDS if "person" in arrays else MAX_SECONDS
    in_range = isinstance(history, int | float) and 1 / STEPS_PER_SECOND <= history <= longest
    if history is not None and not in_range:
        raise EgocacheError(
            f"history is {history!r:.80}; give 0.2 to {longest} seconds, or None for the latest row alone"
        )
    return Fusion(
        f"A user's own head, which reads {', '.join(arrays + timing)}.",
        arrays=arrays,
        reader=lazy("heads.batches.readers:read_for_own_head"),
        model=lazy("heads.models.own:OwnHead"),
        history=history,
        max_history=longest,
        reads_labels=bool(timing),
        can_hear=bool(timing) and "timing_per_person" not in timing,
        reads_grid=True,
        timing=timing,
        source=source,
        code=code,
    )


def outside_row(reads_labels: bool) -> Fusion:
    return Fusion(
        "It was made by another program.",
        arrays=(),
        options=(),
        span=None,
        reads_labels=reads_labels,
        outside=True,
    )
