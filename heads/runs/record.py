"""A run's record: the content of its run.json, which looks the same whatever its format was."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from msgspec import Meta, Struct, field, structs

from egocache import Stream
from heads.batches.inputs import RunInputs
from heads.batches.leaks import Overlap, Side, independent_sets, is_published, overlaps
from heads.fusions import ADDED, split_added
from heads.models.responses import Behaviour

FORMAT_VERSION = 4

Scores = dict[str, float | None]
Size = Annotated[int, Meta(ge=1, le=2**20)]
Shape = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=2)]
AddedArray = Annotated[str, Meta(pattern=rf"^(?!people){ADDED.pattern}\Z")]
# Such a path can't lead out of the run's folder.
InnerPath = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,3}$")]


class RecordingIdentity(TypedDict):
    """It is a mapping, so that `batches/leaks.py` treats a run's recordings and a cache's alike."""

    media: str
    labels: str
    split: str
    group: str
    sources: NotRequired[list[str]]


class StreamModel(Struct, frozen=True):
    """What made a stream."""

    width: Size
    backbone: str
    source: str
    random_weights: bool
    licence: str | None
    behaviour: dict[str, Any] | None = None  # egocache checks it when it compares two streams


class OwnCode(Struct, frozen=True):
    """A user's head."""

    sha256: str
    reads: list[str]
    history: float | None


class OutsidePredictions(Struct, frozen=True):
    """The scores that `heads score` was given."""

    sha256: str
    fixed: bool = False  # no seed would change them


class Calibration(Struct, frozen=True, kw_only=True):
    counts: dict[str, Any] = {}  # the events of dev
    thresholds: dict[str, Scores]  # by seed (as text) or control


class StoredCounterfactual(Struct, frozen=True):
    kind: str
    amount: float | None


class SeenCounts(Struct, frozen=True):
    """How many of the scored recordings the fitted run had already met."""

    trained_on: int = 0
    calibrated_on: int = 0


class Evaluation(Struct, frozen=True):
    heads: str  # a hash of the heads that were scored
    split: str
    seen: SeenCounts
    counterfactual: StoredCounterfactual | None = None
    unverified_code: bool = False


class OtherData(Struct, frozen=True, kw_only=True):
    """Recordings outside a run's own cache that its heads learnt from."""

    option: str  # "also" for another cache, or "init" for a run whose heads it started from
    name: str  # of that folder
    digest: str  # a hash of the cache's labels and media, or of the heads
    dataset: str
    trained_on: list[str]
    recordings: dict[str, RecordingIdentity]  # empty if only their names are known


class Epoch(Struct, frozen=True):
    seed: int
    fold: int | None
    epoch: int
    loss: float | None
    dev_mean_map: float | None


class Provenance(Struct, frozen=True):
    command: str | None = None
    created: str | None = None
    device: str | None = None
    streamed_within_gb: float | None = None
    egocache: str | None = None
    torch: str | None = None
    scipy: str | None = None


class FolderHolds(Struct, frozen=True):
    """What the run's folder has. It follows from the format, and is not stored."""

    timelines: bool = True
    every_hash: bool = True
    event_scores: bool = True  # by today's rules


class Record(Struct, frozen=True, kw_only=True):
    """docs/formats.md describes each entry."""

    # What was fitted.
    settings: dict[str, Any]  # as stored; `Run.settings` is made from it
    code: OwnCode | None = None
    added: list[AddedArray] = []
    standardised: list[str] = []

    # What it read.
    streams: dict[str, str]
    stream_settings: dict[str, dict[str, Any]] = {}
    models: dict[str, StreamModel] | None = None  # None if the run holds only its streams' ids
    shapes: dict[str, Shape]
    dataset: str
    labels_digest: str
    media_digest: str | None = None
    recordings: dict[str, RecordingIdentity]  # empty if the run holds only their names
    trained_on: list[str]
    calibrated_on: list[str]
    scored_on: Annotated[list[str], Meta(min_length=1)]
    inputs: RunInputs
    shared_groups: list[str] = []

    # What its scores must be shown with.
    random_weights: bool
    synthetic: bool
    labels_by: list[str] = []
    boxes_by: list[str] = []
    no_faces: bool = False
    deployable: bool = False
    causality_checked: bool = True

    # What only some commands set.
    predictions: OutsidePredictions | None = None
    calibration: Calibration | None = None
    evaluation: Evaluation | None = None
    tuning: dict[str, Any] | None = None  # the fields of a `Tuning`, and under "from" its start
    folds: list[list[str]] = []
    trained_hours: float | None = None  # what `--hours` kept, which is less if the cache has no more
    learnt_from: list[OtherData] = []  # with all that an `--init` run had learnt from in its turn
    behaviour: Behaviour | None = None
    learning_curve: list[Epoch] = []
    trained_inputs: RunInputs | None = None  # the `inputs` of the run that is evaluated
    tuning_losses: list[float] | None = None
    adapted_cache: str | None = None

    # What is known only at the end.
    parameters: int
    provenance: Provenance = field(default_factory=Provenance)
    attention: bool = False
    files: dict[InnerPath, str] = {}
    holds: FolderHolds = field(default_factory=FolderHolds)

    @property
    def seeds(self) -> list[int]:
        return self.settings["seeds"]

    @property
    def is_trained(self) -> bool:
        """Whether another seed would give other forecasts."""
        if self.predictions:
            return not self.predictions.fixed
        return self.parameters > 0

    @property
    def frozen_thresholds(self) -> dict[str, Scores] | None:
        """The thresholds of its calibration, unless a recording that chose them is also scored."""
        if self.calibration is None or set(self.calibrated_on) & set(self.scored_on):
            return None
        if self.evaluation and self.evaluation.seen.calibrated_on:
            return None
        return self.calibration.thresholds

    @property
    def tuning_options(self) -> dict[str, Any]:
        """The fields of its `Tuning`. It is empty if the run was not tuned."""
        return {name: value for name, value in (self.tuning or {}).items() if name != "from"}

    def stream(self, name: str) -> Stream | None:
        """None if the run has no such stream, or holds only its id."""
        if name not in self.streams or self.models is None:
            return None
        kind, _ = split_added(name)
        model = structs.asdict(self.models[name])
        return Stream(kind, self.streams[name], self.stream_settings[name], **model)

    def stream_differences(self, name: str, now: Stream) -> dict[str, str]:
        """How a stream differs from the run's, as `Stream.differences` says it."""
        then = self.stream(name)
        if then:
            return then.differences(now)
        return {} if self.streams.get(name) == now.id else {"id": "id differs"}

    def identities(self, names: Sequence[str]) -> Side:
        return {name: self.recordings[name] for name in names}

    def conversations(self) -> dict[str, str]:
        """The conversation of each scored recording: its group, and any that shares a file."""
        return independent_sets(self.identities(self.scored_on))

    def overlaps(self) -> list[Overlap]:
        """The recordings on different sides that share a group or a file."""
        if not self.recordings:
            return []
        sides: list[list[str]] = []
        for side in self.folds or [self.trained_on, self.calibrated_on, self.scored_on]:
            if side not in sides:  # a run may be scored on the dev that it is calibrated on
                sides.append(side)
        return list(overlaps([self.identities(side) for side in sides]))

    def excuses(self, overlap: Overlap) -> bool:
        """Whether a published split made the overlap. Folds are always ours."""
        return overlap.group is not None and is_published(self.dataset) and not self.folds


def stored_form(record: Record) -> dict[str, Any]:
    """The entries of run.json, without the hashes. Some are stored only where they apply."""
    content = {"format_version": FORMAT_VERSION, **as_json(record)}
    del content["files"], content["holds"]
    for name in ("behaviour", "trained_inputs", "tuning_losses", "adapted_cache", "trained_hours"):
        if content[name] is None:
            del content[name]
    if not record.learnt_from:
        del content["learnt_from"]
    if record.evaluation or record.predictions:
        del content["folds"], content["learning_curve"]
    if record.evaluation and not record.evaluation.unverified_code:
        del content["evaluation"]["unverified_code"]
    if record.predictions and not record.predictions.fixed:
        del content["predictions"]["fixed"]
    return content


def as_json(value: Any) -> Any:
    """The value in JSON's own types, so that it equals what is read back from a file."""
    if isinstance(value, Struct):
        return as_json(structs.asdict(value))
    if isinstance(value, Mapping):
        return {str(key): as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(entry) for entry in value]
    if isinstance(value, str):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value
