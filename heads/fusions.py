"""The table of fusions. A fusion is one system that `--fusion` names: which features it reads, and with which head.

To add one, write its reader and its head, and add a row here. No other code looks at a fusion's name. A user's own
head gets a row from `own_row`, and that row travels with its name, as a `CustomFusion`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from egocache import Code, EgocacheError
from egocache.constants import STEPS_PER_SECOND, STREAM_OF

CUTOFF_ARRAYS = ("global", "audio", "pooled")  # the arrays that hold one vector for each cutoff
VISION_ARRAYS = frozenset({"visual", "pooled", "person", "person_valid"})
BOX_ARRAYS = frozenset({"person", "person_valid"})  # the arrays that only a recording with boxes has
READABLE = (*CUTOFF_ARRAYS, "visual", "person")  # what a user's head may read
MAX_SECONDS, MAX_PEOPLE_SECONDS = 600, 30
SPAN_SECONDS = 60
# An array of a `--with` cache has that cache's number after its name. The main cache is the first.
ADDED = re.compile(r"(audio|visual|pooled|people)(_[1-9]\d?)")


def split_added(name: str) -> tuple[str, str]:
    """The name of an array or stream in its own cache, and its suffix: "audio_2" gives "audio" and "_2"."""
    return (found[1], found[2]) if (found := ADDED.fullmatch(name)) else (name, "")


def stream_of(array: str) -> str:
    stored, suffix = split_added(array)
    return STREAM_OF[stored] + suffix


def vector_arrays(arrays: Sequence[str]) -> list[str]:
    """Those that a head gets as one vector for each cutoff."""
    return [array for array in arrays if array in CUTOFF_ARRAYS or ADDED.fullmatch(array)]


def lazy(name: str, **options: Any) -> Callable[..., Any]:
    """Stand in for `heads.MODULE:NAME` with these options. It is imported when called, so the table needs no torch."""
    return partial(_call, name, **options)


def _call(name: str, *arguments: Any, **options: Any) -> Any:
    return resolve_name(f"heads.{name}")(*arguments, **options)


READ_VECTORS, FUSED_HEAD = lazy("batches.readers:read_vectors"), lazy("models.fused:FusedHead")


@dataclass(frozen=True)
class Fusion:
    summary: str
    arrays: tuple[str, ...]  # the arrays of a cache that it reads
    reader: Callable[..., Any] = READ_VECTORS  # takes a `RecordingView`, gives `HeadInputs`
    model: Callable[..., Any] = FUSED_HEAD  # takes the settings and the shapes, gives a `FusionHead`
    # The settings that it takes besides those of every fusion. `hold`, `layers` and `audio_delay` go with the arrays.
    options: tuple[str, ...] = ("loss",)
    history: float | None = None  # the default of `--history`, in seconds; None if it doesn't take that option
    max_history: float = MAX_SECONDS
    span: float | None = SPAN_SECONDS  # the default of `--span`; None if it can't be `--recurrent`
    recurs_over_history: bool = False  # its network is recurrent already, so `--recurrent` takes its history's place
    lookback: int = 1  # how many times its history the reader looks back, and so a live session must keep
    averages_frames: bool = False  # it reads only the mean of a frame's tokens, so a live session keeps only that
    # For a study's estimate of disk: about how many weights it has at any width, and for each number of a local vector.
    body: float = 1.2e6
    fan_out: int = 256
    timed_as: str = "vectors"  # for a study's estimate of time: the kind of head whose measured rate it shares
    has_attention: bool = False  # its runs store the attention over visual tokens
    reads_labels: bool = False  # it is given past speech labels, so it can't be deployed
    reads_who_speaks: bool = False  # it is told which person in view spoke, so a box must be a speaker's
    reads_grid: bool = False  # its visual tokens keep their rows and columns
    added: tuple[str, ...] = ()  # the arrays of `--with` caches, such as "audio_2"
    standardised: tuple[str, ...] = ()  # the arrays that a user's function made, whose entries have units of their own
    source: str | None = None  # for a user's head, the hash of its code
    code: Code | None = None  # that code, once the user has named it
    outside: bool = False  # its predictions were made outside egocache, so they may have used the future


class CustomFusion(str):
    """A fusion's name together with a row that is not in the table."""

    row: Fusion

    @classmethod
    def of(cls, name: str, row: Fusion) -> str:
        if FUSIONS.get(name) == row:
            return str(name)
        (named := cls(name)).row = row
        return named

    def __deepcopy__(self, memo: object) -> "CustomFusion":
        return self


def has_row(fusion: object) -> bool:
    return isinstance(fusion, CustomFusion) or fusion in FUSIONS


def row_of(fusion: str) -> Fusion:
    return fusion.row if isinstance(fusion, CustomFusion) else FUSIONS[fusion]


def own_row(reads: Any, history: Any, source: str | None = None, code: Code | None = None) -> Fusion:
    """The row of a user's head, from its `reads` and `history`."""
    arrays = (reads,) if isinstance(reads, str) else tuple(reads) if isinstance(reads, Sequence) else ()
    if not arrays or any(array not in READABLE for array in arrays):
        raise EgocacheError(f"reads is {reads!r:.80}; name one or more of {', '.join(READABLE)}")
    most = MAX_PEOPLE_SECONDS if "person" in arrays else MAX_SECONDS
    if history is not None and not (isinstance(history, int | float) and 1 / STEPS_PER_SECOND <= history <= most):
        raise EgocacheError(f"history is {history!r:.80}; give 0.2 to {most} seconds, or None for the latest row alone")
    arrays = tuple(dict.fromkeys(arrays))
    reader, model = lazy("batches.readers:read_rows"), lazy("models.own:OwnHead")
    row = Fusion(f"A user's own head, which reads {', '.join(arrays)}.", arrays, reader, model, history=history)
    return replace(row, max_history=most, span=None, reads_grid=True, source=source, code=code, timed_as="own")


def outside_row(reads_labels: bool) -> Fusion:
    return Fusion("It was made by another program.", (), options=(), span=None, reads_labels=reads_labels, outside=True)


GLOBAL_AND_AUDIO = ("global", "audio")
GATED = ("loss", "gated")


def _with_branch(branch: str, **options: Any) -> Callable[..., Any]:
    return lazy("models.fused:FusedHead", branch=lazy(f"models.{branch}", **options))


def _visual(summary: str, slots: int, timed_as: str) -> Fusion:
    reader, model = lazy("batches.readers:read_tokens", slots=slots), _with_branch("parts:VisualBranch", slots=slots)
    arrays = (*GLOBAL_AND_AUDIO, "visual")
    return Fusion(summary, arrays, reader, model, GATED, body=2.2e6, timed_as=timed_as, has_attention=True)


def _people(summary: str, merge: str | None = None, each_hears: bool = False) -> Fusion:
    return Fusion(
        summary,
        (*GLOBAL_AND_AUDIO, "person"),
        lazy("batches.readers:read_people", tracked=merge is None),
        _with_branch("people:PeopleBranch", merge=merge, each_hears=each_hears),
        GATED if merge == "first" else (*GATED, "asd_weight"),
        history=8,
        body=3e6,
        timed_as="people",
        max_history=MAX_PEOPLE_SECONDS,
        lookback=2,  # a track's age at the start of the history reaches as far back again
    )


def _egospeak(summary: str, network: str, history: float, body: float, long_memory: bool = False) -> Fusion:
    reader = lazy("batches.readers:read_history", long_memory=long_memory)
    model = lazy("models.egospeak:EgoSpeakHead", network=lazy(f"models.egospeak:{network}"))
    row = Fusion(summary, ("audio", "visual"), reader, model, ("loss", "modality"), history, averages_frames=True)
    span = None if long_memory else history
    return replace(row, span=span, recurs_over_history=not long_memory, body=body, fan_out=2048, timed_as=network)


def _rule(summary: str, reader: str) -> Fusion:
    read, model = lazy(f"batches.privileged:{reader}"), lazy("models.rules:Rule")
    return Fusion(summary, (), read, model, (), span=None, body=0, timed_as="rule", reads_labels=True)


def _timing(summary: str, per_person: bool) -> Fusion:
    read = lazy("batches.timing:read_timing", per_person=per_person)
    model = lazy("models.timing:TimingHead", per_person=per_person)
    row = Fusion(summary, (), read, model, history=1, max_history=MAX_PEOPLE_SECONDS, reads_labels=True)
    return replace(row, body=0.05e6, timed_as="timing")


def _privileged(summary: str, **options: bool) -> Fusion:
    reader, model = lazy("batches.privileged:read_activity", **options), _with_branch("people:ActivityBranch")
    row = Fusion(summary, (*GLOBAL_AND_AUDIO, "person_valid"), reader, model, GATED, timed_as="activity")
    return replace(row, reads_labels=True, reads_who_speaks=options.get("speech", True))


FUSIONS = {
    "global": Fusion("The language model's state alone.", ("global",)),
    "audio": Fusion("The last second of audio alone.", ("audio",), body=0.15e6),
    "global+audio": Fusion("The language model's state and the last second of audio.", GLOBAL_AND_AUDIO, options=GATED),
    "pooled": Fusion("Adds the mean of the people in view.", (*GLOBAL_AND_AUDIO, "pooled"), options=GATED),
    "sva": _visual("Adds attention over the latest frame's tokens.", slots=1, timed_as="one frame"),
    "tsva": _visual(
        "Adds attention over the tokens of the last two frames, joined by a GRU.", slots=2, timed_as="two frames"
    ),
    "temporal": _people("Adds a GRU over the mean of each frame's people.", merge="first"),
    "person-set": _people("Adds a GRU over each frame's people, averaged after an MLP.", merge="after the MLP"),
    "tracks": _people("Adds a GRU along each person's track."),
    "person-audio": _people("Adds a GRU along each person's track, which attends to the audio.", each_hears=True),
    "egospeak-gru": _egospeak("EgoSpeak's GRU baseline.", "Gru", history=25.6, body=20e6),
    "egospeak-mamba": _egospeak("EgoSpeak's Mamba baseline.", "Mamba", history=25.6, body=68e6),
    "egospeak-transformer": _egospeak(
        "EgoSpeak's Transformer baseline.", "Lstr", history=520, body=53e6, long_memory=True
    ),
    "global-matched": Fusion(
        "The language model's state alone, with as many parameters as global+audio.",
        ("global",),
        model=_with_branch("fused:MatchedBranch"),
        options=GATED,
    ),
    "prior": Fusion(
        "Always forecasts each class's share of the training data.",
        (),
        lazy("batches.readers:read_nothing"),
        lazy("models.rules:Prior"),
        options=(),
        span=None,
        body=0,
        timed_as="rule",
    ),
    "persistence": _rule("Forecasts that whoever is speaking now goes on.", "read_persistence"),
    "silence-timeout": _rule("Scores the wearer higher the longer the others have been silent.", "read_silence"),
    "timing": _timing("Reads only when the wearer spoke, and when anyone else did.", per_person=False),
    "timing-per-person": _timing("Reads only when the wearer spoke, and when each other person did.", per_person=True),
    "privileged-visibility": _privileged("Adds who was in view in the last second.", speech=False),
    "privileged-delayed": _privileged("Adds which people in view spoke, one second earlier.", delayed=True),
    "privileged-shuffled": _privileged("Adds which people in view spoke, with their ids shuffled.", shuffled=True),
    "privileged-per-person": _privileged("Adds which people in view spoke in the last second."),
    "privileged-aggregate": _privileged("Adds whether anyone in view spoke in the last second.", merged=True),
}
FUSION_CHOICES = (*FUSIONS, "FILE.py:NAME", "module:NAME")
