"""Says which media and labels a run was made from. Runs store these hashes, so their definitions must never change."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from egocache import Cache, CachedRecording
from egocache.channels import Channel
from egocache.constants import SIGNALS, SPLITS, UNKNOWN_PERSON
from egocache.files.hashes import hash_bytes
from heads.batches.joining import JoinedRecording
from heads.batches.leaks import OF_SPEECH, Identity, Side, in_splits, require_apart
from heads.fusions import split_added

DIGITS = 32  # of each hash, as a run stores it
ROUND_MICROSECONDS = 100_000
TELLING_TIMES = 8
TELLING_UTTERANCES = 50

MediaRead = tuple[str, Channel, str | None]  # the media, the channel, and an array's boxes or table


def origin_of(recording: CachedRecording, by_speech: bool = True) -> Identity:
    """Where a recording comes from. Its speech times count as a source, since they outlast any new encoding."""
    sources = [source[:DIGITS] for source in recording.sources]
    times = sorted((said.start_us, said.end_us) for said in recording.speech()) if by_speech else []
    if times and (not sources or _are_telling(times)):
        sources.append(OF_SPEECH + _short_hash(times))
    return {
        "media": recording.media_id,
        "sources": sources,
        "split": recording.split,
        "group": recording.group,
    }


def _are_telling(times: Sequence[tuple[int, int]]) -> bool:
    """Whether no other conversation could have these times. A few round ones may be a script that several follow."""
    measured = {time for span in times for time in span if time % ROUND_MICROSECONDS}
    return len(measured) >= TELLING_TIMES or len(times) >= TELLING_UTTERANCES


def origins_in(cache: Cache, unread: str | None = None) -> Side:
    """Where each of the cache's labelled recordings comes from. The speech of the split `unread` is not opened."""
    return {
        recording.id: origin_of(recording, by_speech=recording.split != unread)
        for recording in cache.recordings.values()
        if recording.is_finished() and recording.labelled
    }


def require_held_out(cache: Cache, split: str) -> list[str]:
    """`require_apart` for a split that another program uses, since that may have learnt from any of the others."""
    origins = origins_in(cache)
    used = in_splits(origins, [split])
    others = in_splits(origins, set(SPLITS) - {split})
    sides = [used, others] if split == "train" else [others, used]
    return require_apart(sides, cache.dataset, cache.path)


def identities_of(recordings: Iterable[JoinedRecording], origins: Side) -> Side:
    """Each recording's origin, together with a hash of its labels."""
    return {
        recording.id: {**origins[recording.main.id], "labels": _labels_id(recording)}
        for recording in _by_id(recordings)
    }


def labels_digest(recordings: Iterable[JoinedRecording], labels_by: Sequence[str]) -> str:
    """A hash of the speech, the wearers and the splits.

    It covers what made the labels, so a run that was fitted before they were marked doesn't pass for finished.
    """
    labels = []
    for recording in _by_id(recordings):
        assert recording.conversation
        main = recording.main
        speech = [(said.person, said.start_us, said.end_us) for said in recording.conversation.speech]
        labels.append((recording.id, main.split, main.group, recording.wearer, speech))
    return _short_hash([*labels, *labels_by])


def media_read_by(recording: JoinedRecording) -> list[MediaRead]:
    read = []
    for array, source in recording.sources.items():
        is_tabled = split_added(array)[0] == SIGNALS
        read.append((source.media_id, source.channel, source.signals_id if is_tabled else source.boxes_id))
    return read


def media_digest(read: Mapping[str, Sequence[MediaRead]], boxes_by: Sequence[str]) -> str:
    """A hash of the media, the channel and the boxes behind each array of each recording."""
    return _short_hash([*read.items(), *boxes_by])


def _labels_id(recording: JoinedRecording) -> str:
    """A hash of the speech that doesn't depend on how people are numbered, which differs between caches."""
    assert recording.conversation
    spans_by_person = defaultdict(list)
    for said in recording.conversation.speech:
        spans_by_person[said.person].append((said.start_us, said.end_us))
    speakers = [
        (person == recording.wearer, person == UNKNOWN_PERSON, sorted(spans))
        for person, spans in spans_by_person.items()
    ]
    return _short_hash(sorted(speakers))


def _by_id(recordings: Iterable[JoinedRecording]) -> list[JoinedRecording]:
    return sorted(recordings, key=lambda recording: recording.id)


def _short_hash(value: object) -> str:
    """Runs store this hash of JSON with spaces, so `hashes.digest`, which leaves them out, can't stand in."""
    return hash_bytes(json.dumps(value).encode())[:DIGITS]
