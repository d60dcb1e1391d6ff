"""Checks that the entries of a run's record agree with each other. After that, they are trusted."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from egocache import EgocacheError
from egocache.files.validation import Malformed, refusing, typed
from heads.batches.inputs import hears, reads_boxes
from heads.fusions import FUSIONS, CustomFusion, Fusion, outside_row, own_row
from heads.labels.controls import CONTROLS
from heads.labels.events import PROTOCOL
from heads.runs.record import Calibration, Record
from heads.settings import Settings

NOT_AS_WRITTEN = "is not as `heads fit` writes it"
OneLine = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,300}\Z")]


def damaged(path: Path, cause: object) -> EgocacheError:
    return EgocacheError(f"{path}: {NOT_AS_WRITTEN}: {cause}")


def checking(path: Path) -> AbstractContextManager[None]:
    """Report a `Malformed` from the block as damage to this file."""
    return refusing(f"{path}: {NOT_AS_WRITTEN}")


def require_keys(where: str, found: Iterable[str], needed: Iterable[object]) -> None:
    missing = set(map(str, needed)) - set(found)
    if missing:
        raise Malformed(f"{where} has no {min(missing)!r}")


def settings_in(record: Record) -> Settings:
    """A run's settings. A user's head gets the row that the run describes, and is not imported."""
    unknown = record.settings.keys() - {field.name for field in fields(Settings)}
    if unknown:
        raise Malformed(f"this egocache has no setting {min(unknown)!r}; it may need an upgrade")
    name = typed(record.settings.get("fusion"), OneLine)
    try:
        row = _row_of(record, name)
        row = replace(row, added=tuple(record.added), standardised=tuple(record.standardised))
        row = row.hearing("sides" in record.stream_settings.get("audio", {}))
        stored = record.settings | {"fusion": CustomFusion.of(name, row)}
        return typed(stored, Settings, strict=False)
    except EgocacheError as error:
        raise Malformed(error) from None


def _row_of(record: Record, name: str) -> Fusion:
    if record.code:
        return own_row(record.code.reads, record.code.history, record.code.sha256 or "?")
    if record.predictions:
        return outside_row(reads_labels=not record.deployable)
    if name not in FUSIONS:
        raise Malformed(f"this egocache has no fusion {name!r}; it may need an upgrade")
    return FUSIONS[name]


def check_record(record: Record, settings: Settings) -> None:
    require_keys("shapes", record.shapes, settings.sources)
    if settings.row.reads_grid and "visual" in settings.arrays:
        require_keys("shapes", record.shapes, ["grid"])
    require_keys("its fusion", settings.arrays, settings.row.standardised)
    if record.models is not None:
        require_keys("models", record.models, record.streams)
        require_keys("stream_settings", record.stream_settings, record.streams)
    if record.recordings or record.holds.timelines:
        for names in (record.trained_on, record.calibrated_on, record.scored_on, *record.folds):
            require_keys("recordings", record.recordings, names)
    for other in record.learnt_from:
        if other.recordings:
            require_keys("learnt_from", other.recordings, other.trained_on)
    if record.behaviour and not settings.folds:
        require_keys("behaviour", record.behaviour["trained"], settings.seeds)
    if record.calibration:
        _check_calibration(record.calibration, settings)


def check_inputs(record: Record) -> None:
    if record.inputs["heard"].keys() != set(filter(hears, record.streams)):
        raise Malformed("inputs.heard is not of its streams")
    if record.inputs["boxes"].keys() != set(filter(reads_boxes, record.streams)):
        raise Malformed("inputs.boxes is not of its streams")


def _check_calibration(calibration: Calibration, settings: Settings) -> None:
    require_keys("thresholds", calibration.thresholds, [*settings.seeds, *CONTROLS])
    needed = ["yield", *(f"entry_{recall}" for recall in PROTOCOL.recalls)]
    for name, thresholds in calibration.thresholds.items():
        require_keys(f"thresholds.{name}", thresholds, needed)
