"""Says from a run's record whether what it scores is held out from what it learnt."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from egocache import Stream
from heads.batches.leaks import Identity, Overlap, Side, files_of, is_published, overlaps
from heads.labels.castings import recording_of
from heads.runs.folder import record_of
from heads.runs.run import Run


class Seen(NamedTuple):
    recordings: list[str]  # those that the run has met, or whose media or group it has
    shared_groups: set[str]  # where a published split has cut a group, whose other recordings the run has met


def _identities(record: Mapping[str, Any], names: list[str]) -> Side:
    return {name: record["recordings"][name] for name in names}


def _overlaps_in(record: Mapping[str, Any]) -> list[Overlap]:
    if "recordings" not in record:  # format 1 names no media and no groups
        return []
    sides = record.get("folds") or [record[use] for use in ("trained_on", "calibrated_on", "scored_on")]
    distinct = dict.fromkeys(map(tuple, sides))  # a run may be scored on the dev that it is calibrated on
    return list(overlaps([_identities(record, list(side)) for side in distinct]))


def _is_kept(record: Mapping[str, Any], overlap: Overlap) -> bool:
    """Folds are always ours, so no published split excuses them."""
    return overlap.group is not None and is_published(record["dataset"]) and not record.get("folds")


def leaks_of(run: Run) -> list[Overlap]:
    """What the run has on both sides. Only an earlier release could write such a run."""
    record = record_of(run)
    return [overlap for overlap in _overlaps_in(record) if not _is_kept(record, overlap)]


def shared_groups_of(run: Run) -> set[str]:
    """The groups that a published split has put on both sides."""
    record = record_of(run)
    if "shared_groups" in record:
        return set(record["shared_groups"])
    return {overlap.group for overlap in _overlaps_in(record) if overlap.group and _is_kept(record, overlap)}


def is_held_out(run: Run) -> bool:
    """False if any scored recording is known to be tied to one that the run learnt from."""
    seen = (record_of(run).get("evaluation") or {}).get("seen", {})
    return not (seen.get("trained_on") or leaks_of(run))


def seen_by(run: Run, use: str, recordings: Side, dataset: str) -> Seen:
    """Which of a dataset's recordings the run was "trained_on" or "calibrated_on". Format 1 knows them only by name."""
    record = record_of(run)
    if "recordings" not in record:
        return Seen([name for name in recordings if name in record.get(use, ())], set())
    met = _identities(record, record[use])
    files = set().union(*map(files_of, met.values()))
    labels = {(name, identity["labels"]) for name, identity in met.items()}  # one cache may lack the media
    groups = {identity["group"] for identity in met.values()}
    named_groups = {identity["group"] for name, identity in met.items() if _has_named_group(name, identity)}
    splits = {identity["split"] for identity in met.values()}
    seen = Seen([], set())
    for name, identity in recordings.items():
        group = identity["group"]
        in_group = group in (groups if _has_named_group(name, identity) else named_groups)
        if in_group and dataset == record["dataset"] and is_published(dataset) and identity["split"] not in splits:
            seen.shared_groups.add(group)
        elif in_group or files & files_of(identity) or (name, identity["labels"]) in labels:
            seen.recordings.append(name)
    return seen


def _has_named_group(name: str, identity: Identity) -> bool:
    """A recording without a group is given its own id as one, and two manifests may use an id by chance."""
    return bool(identity["group"] != recording_of(name))


def adapter_saw(stream: Stream | None, identity: Identity) -> bool:
    """Whether a LoRA adapter behind this `global` stream is known to have been trained on the recording's media."""
    return stream is not None and any(map(stream.adapter_saw, files_of(identity)))


def has_unlisted_adapter(run: Run) -> bool:
    """Whether its features were made with an adapter that doesn't say what it was trained on."""
    return record_of(run).get("stream_settings", {}).get("global", {}).get("adapter_saw", ()) is None
