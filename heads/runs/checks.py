"""What run.json must hold. It is checked once, as it is read, and trusted after that."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from egocache import EgocacheError
from egocache.errors import blaming
from heads.batches.inputs import RunInputs, hears, reads_boxes
from heads.fusions import ADDED, FUSIONS, CustomFusion, outside_row, own_row
from heads.labels.controls import CONTROLS
from heads.labels.events import PROTOCOL
from heads.models.responses import Behaviour
from heads.settings import Settings

Scores = dict[str, float | None]
Size = Annotated[int, Meta(ge=1, le=2**20)]
InnerPath = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,99}(/\w[\w.-]{0,99}){0,3}$")]  # it can't lead out of the run
OneLine = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,300}\Z")]


class StreamModel(TypedDict):
    width: Size
    backbone: str
    source: str
    random_weights: bool
    licence: str | None
    behaviour: NotRequired[dict[str, Any] | None]  # egocache checks it when it compares two streams


class RecordingIdentity(TypedDict):
    media: str
    labels: str
    split: str
    group: str
    sources: NotRequired[list[str]]


class Calibration(TypedDict):
    thresholds: dict[str, Scores]


class StoredCounterfactual(TypedDict):
    kind: str
    amount: float | None


class StoredEvaluation(TypedDict):
    heads: str
    split: str
    seen: dict[str, int]
    unverified_code: NotRequired[bool]
    counterfactual: NotRequired[StoredCounterfactual | None]


class Provenance(TypedDict, total=False):
    command: str | None
    created: str
    device: str
    egocache: str


class OwnCode(TypedDict):
    sha256: str
    reads: list[str]
    history: float | None


class OutsidePredictions(TypedDict):
    sha256: str
    fixed: NotRequired[bool]


class Epoch(TypedDict):
    seed: int
    fold: int | None
    epoch: int
    loss: float | None
    dev_mean_map: float | None


class RecordOfFormat1(TypedDict):
    settings: dict[str, Any]
    streams: dict[str, str]
    shapes: dict[str, Annotated[list[Size], Meta(min_length=1, max_length=2)]]
    dataset: str
    labels_digest: str
    trained_on: list[str]
    scored_on: Annotated[list[str], Meta(min_length=1)]
    parameters: int
    random_weights: bool
    synthetic: bool
    stream_settings: NotRequired[dict[str, dict[str, Any]]]
    models: NotRequired[dict[str, StreamModel]]
    heads: NotRequired[dict[InnerPath, str]]
    files: NotRequired[dict[InnerPath, str]]
    calibration: NotRequired[Calibration | None]
    evaluation: NotRequired[StoredEvaluation | None]
    tuning: NotRequired[dict[str, Any] | None]
    adapted_cache: NotRequired[str]
    provenance: NotRequired[Provenance]
    code: NotRequired[OwnCode | None]
    behaviour: NotRequired[Behaviour]
    added: NotRequired[list[Annotated[str, Meta(pattern=rf"^(?!people){ADDED.pattern}\Z")]]]
    standardised: NotRequired[list[str]]
    predictions: NotRequired[OutsidePredictions | None]
    learning_curve: NotRequired[list[Epoch]]
    labels_by: NotRequired[list[str]]
    boxes_by: NotRequired[list[str]]
    no_faces: NotRequired[bool]
    folds: NotRequired[list[list[str]]]
    shared_groups: NotRequired[list[str]]
    inputs: NotRequired[RunInputs]
    trained_inputs: NotRequired[RunInputs]  # of an evaluation: the `inputs` of the run whose heads it scores


class Record(RecordOfFormat1):
    recordings: dict[str, RecordingIdentity]
    calibrated_on: list[str]


def damaged(path: Path, cause: object) -> EgocacheError:
    return EgocacheError(f"{path}: is not as `heads fit` writes it: {cause}")


def typed(path: Path, content: Any, kind: Any, strict: bool = True) -> Any:
    try:
        return msgspec.convert(content, kind, strict=strict)
    except (msgspec.ValidationError, EgocacheError) as error:
        raise damaged(path, error) from None


def require_keys(path: Path, where: str, found: Iterable[str], needed: Iterable[object]) -> None:
    if missing := sorted(set(map(str, needed)) - set(found)):
        raise damaged(path, f"{where} has no {missing[0]!r}")


def check_record(path: Path, record: Mapping[str, Any]) -> Settings:
    """Check run.json, and give the settings in it."""
    typed(path, record, RecordOfFormat1 if record["format_version"] == 1 and "recordings" not in record else Record)
    if record["format_version"] >= 3:
        require_keys(path, "files", record.get("files", ()), ["metrics.json"])
    given = record["settings"]
    if unknown := given.keys() - {field.name for field in fields(Settings)}:
        raise damaged(path, f"this egocache has no setting {min(unknown)!r}; it may need an upgrade")
    settings = settings_in(path, record)
    require_keys(path, "shapes", record["shapes"], settings.arrays)
    require_keys(path, "shapes", record["shapes"], ["grid"] * (settings.row.reads_grid and "visual" in settings.arrays))
    require_keys(path, "its fusion", settings.arrays, settings.row.standardised)
    if "models" in record:
        for key in ("models", "stream_settings"):
            require_keys(path, key, record.get(key, ()), record["streams"])
    if "inputs" in record:
        for key, applies in (("heard", hears), ("boxes", reads_boxes)):
            if record["inputs"][key].keys() != set(filter(applies, record["streams"])):
                raise damaged(path, f"inputs.{key} is not of its streams")
    if "recordings" in record:
        used = (*record["trained_on"], *record.get("calibrated_on", ()), *record["scored_on"])
        in_folds = (name for fold in record.get("folds", ()) for name in fold)
        require_keys(path, "recordings", record["recordings"], (*used, *in_folds))
    if "behaviour" in record and not settings.folds:
        require_keys(path, "behaviour", record["behaviour"]["trained"], settings.seeds)
    if record.get("heads") and not settings.folds:
        require_keys(path, "heads", record["heads"], settings.seeds)
    if record.get("calibration"):
        thresholds = record["calibration"]["thresholds"]
        require_keys(path, "thresholds", thresholds, [*settings.seeds, *CONTROLS])
        for name, own in thresholds.items():
            require_keys(
                path, f"thresholds.{name}", own, ["yield", *(f"entry_{recall}" for recall in PROTOCOL.recalls)]
            )
    return settings


def settings_in(path: Path, record: Mapping[str, Any]) -> Settings:
    """A run's settings. A user's head gets the row that the run describes, and its code is not imported."""
    name = typed(path, record["settings"].get("fusion"), OneLine)
    if code := record.get("code"):
        with blaming(f"{path}: is not as `heads fit` writes it"):
            row = own_row(code["reads"], code["history"], code["sha256"] or "?")
    elif record.get("predictions"):
        row = outside_row(not record.get("deployable"))
    elif name in FUSIONS:
        row = FUSIONS[name]
    else:
        raise damaged(path, f"this egocache has no fusion {name!r}; it may need an upgrade")
    row = replace(row, added=tuple(record.get("added", ())), standardised=tuple(record.get("standardised", ())))
    return typed(path, record["settings"] | {"fusion": CustomFusion.of(name, row)}, Settings, strict=False)
