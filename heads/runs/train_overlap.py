"""Says whether the recordings that a run scores overlap with those that it learnt from."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from egocache import Stream
from heads.batches.leaks import Identity, Overlap, Side, files_of, is_published
from heads.labels.castings import recording_of
from heads.runs.record import OtherData, Record
from heads.runs.run import Run


class Seen(NamedTuple):
    recordings: list[str]  # those that the run has met, or whose media or group it has
    shared_groups: set[str]  # those that a published split has cut, and the run has met a part of


def leaks_of(run: Run) -> list[Overlap]:
    """What the run has on both sides. Only an earlier release could write such a run."""
    return [overlap for overlap in run.record.overlaps() if not run.record.excuses(overlap)]


def is_held_out(run: Run) -> bool:
    """False if any scored recording is known to be tied to one that the run learnt from."""
    evaluation = run.record.evaluation
    if evaluation and evaluation.seen.trained_on:
        return False
    return not leaks_of(run)


def seen_in_training(record: Record, recordings: Side, dataset: str) -> Seen:
    """Which of a dataset's `recordings` are tied to any that a run's heads learnt from, in any cache or run."""
    return seen_in([record, *record.learnt_from], recordings, dataset)


def seen_in(sources: Iterable[Record | OtherData], recordings: Side, dataset: str) -> Seen:
    found = [seen_among(source, source.trained_on, recordings, dataset) for source in sources]
    names = {name for seen in found for name in seen.recordings}
    groups = {group for seen in found for group in seen.shared_groups}
    return Seen(sorted(names), groups)


def seen_among(record: Record | OtherData, used: Sequence[str], recordings: Side, dataset: str) -> Seen:
    """Which of a dataset's `recordings` are tied to those that a run `used`, such as `calibrated_on`."""
    if not record.recordings:  # the run knows them only by name
        return Seen([name for name in recordings if recording_of(name) in used], set())
    met: Side = {name: record.recordings[name] for name in used}
    files = set().union(*map(files_of, met.values()))
    labels = {(recording_of(name), identity["labels"]) for name, identity in met.items()}
    groups = {identity["group"] for identity in met.values()}
    named_groups = {identity["group"] for name, identity in met.items() if _has_named_group(name, identity)}
    splits = {identity["split"] for identity in met.values()}
    has_published_split = dataset == record.dataset and is_published(dataset)

    seen = Seen([], set())
    for name, identity in recordings.items():
        group = identity["group"]
        shares_group = group in (groups if _has_named_group(name, identity) else named_groups)
        shares_file = bool(files & files_of(identity))
        shares_labels = (recording_of(name), identity["labels"]) in labels  # one cache may lack the media
        if shares_group and has_published_split and identity["split"] not in splits:
            seen.shared_groups.add(group)
        elif shares_group or shares_file or shares_labels:
            seen.recordings.append(name)
    return seen


def _has_named_group(name: str, identity: Identity) -> bool:
    """A recording without a group has its id as one, and two manifests may share an id by chance."""
    return bool(identity["group"] != recording_of(name))


def adapter_saw(stream: Stream | None, identity: Identity) -> bool:
    """Whether a LoRA adapter behind this `global` stream was trained on the recording's media."""
    return stream is not None and any(map(stream.adapter_saw, files_of(identity)))


def has_unlisted_adapter(run: Run) -> bool:
    """Whether its features were made with an adapter that doesn't say what it was trained on."""
    settings = run.record.stream_settings.get("global", {})
    return settings.get("adapter_saw", ()) is None
