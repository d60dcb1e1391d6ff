"""Checks that a user's function is the one that a cache was begun with, before anything is reused or added.

The fixed inputs can miss a change that shows only on real sound or faces, so a few stored rows are made again too.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from egocache import plan
from egocache.backbones.choice import release_of
from egocache.backbones.function import Function
from egocache.errors import log
from egocache.features.identity import identify_streams
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.recordings import Dataset, MediaError, Recording
from egocache.settings import Settings, earshot_of, frame_size_of
from egocache.store import format
from egocache.store.destination import (
    other_code,
    require_same_code,
    same_sense,
    stored_record,
    streams_at,
    unrecorded_notice,
)
from egocache.store.folders import DamageError, LocalFolder
from egocache.store.format import Stream
from egocache.store.metadata import recording_folder
from egocache.store.pooling import pool_people
from egocache.store.reader import CachedRecording
from egocache.terminal.cores import usable_cores

RECORDINGS = 3  # that each have one block made again
# Of the rows' length. It allows for float16, and for an earlier release's rows, which cuDNN may have rounded.
ROW_TOLERANCE = 5e-3
SMALLEST = float(np.finfo(np.float16).smallest_subnormal)
RowPair = tuple[np.ndarray, np.ndarray]  # as stored, and as made again


def require_same_function(
    root: Path, dataset: Dataset, settings: Settings, function: Function, outdated: Collection[str]
) -> None:
    """`settings` name the function alone. The `outdated` recordings have other media now, so they prove nothing."""
    stored = streams_at(root)
    streams = identify_streams(settings, dataset, function)
    require_same_code(root, stored, streams)
    now = streams[settings.streams[0]]
    stream = _stream_to_check(stored, streams)
    recordings = [recording for recording in dataset.recordings if recording.id not in outdated]
    compared = _compared_rows(root, recordings, stream, settings, function)
    for name, (then, again) in islice(compared, RECORDINGS):
        if then.shape != again.shape or not _agree(then, again):
            raise other_code(root, stream, f"{now.backbone} now gives other rows for {name} than those that it holds")
    if stream.behaviour is None and "code" in stream.settings:
        log.warning(f"{root}: {unrecorded_notice(stream, now.backbone)}")


def _stream_to_check(stored: Mapping[str, Stream], streams: Mapping[str, Stream]) -> Stream:
    """The cache's stream that this function goes on with. It may be adding `people` to its own `visual`."""
    first = next(iter(streams.values()))
    for name, stream in stored.items():
        if name in streams or (same_sense(name, first.name) and stream.backbone == first.backbone):
            return stream
    return first  # if cache.json is lost, the recordings may still hold its rows


def _agree(stored: np.ndarray, again: np.ndarray) -> bool:
    stored = stored.astype(float)
    limit = ROW_TOLERANCE * np.linalg.norm(stored) + SMALLEST * np.sqrt(stored.size)
    return bool(np.linalg.norm(again - stored) <= limit)


def _compared_rows(
    root: Path, recordings: list[Recording], stream: Stream, settings: Settings, function: Function
) -> Iterator[tuple[str, RowPair]]:
    """One block of each recording that has stored rows. The recordings are taken from all over the dataset."""
    for number in np.random.default_rng(0).permutation(len(recordings)):
        recording = recordings[number]
        record = stored_record(root, recording)
        entry = record["streams"].get(stream.name) if record else None
        if not record or not entry or entry["id"] != stream.id:
            continue
        if stream.name != "audio" and (not recording.picture or recording.annotations.awaits_tracks):
            continue
        first_shards = (format.shard_file(array, 0, rank) for array, rank in entry["arrays"].items())
        if not all(file in record["files"] for file in first_shards):
            continue
        folder = recording_folder(LocalFolder(root), recording.id)
        stored = CachedRecording(folder, record, {stream.name: stream})
        try:
            pair = _make_again(recording, stored, stream.name, settings, function)
        except (DamageError, MediaError):
            continue  # the extraction mends the one, and reports the other
        yield recording.id, pair


def _make_again(
    recording: Recording, stored: CachedRecording, stream: str, settings: Settings, function: Function
) -> RowPair:
    blocks = min(plan.count_blocks(recording.cutoffs), format.SHARD_BLOCKS)
    number = blocks // 2
    if stream == "audio":
        # The block in which the stored rows change most is the likeliest to hold speech.
        rows = stored.read("audio", 0, blocks * plan.BLOCK_STEPS).astype(float)
        changes = np.linalg.norm(np.diff(rows, axis=0, prepend=rows[:1]), axis=1)
        number = int(np.bincount(np.arange(len(rows)) // plan.BLOCK_STEPS, changes).argmax())
    size = frame_size_of(settings, recording.picture)
    decoders = Decoders(usable_cores())
    earshot = number if release_of(settings).architecture.has_state else earshot_of(settings)
    decoded = read_blocks(recording, range(number, number + 1), size, decoders, sound=not size, earshot=earshot)
    with closing(decoded):
        block = next(decoded)
    if stream == "audio":
        return _audio_rows(block, stored, function)
    return _visual_rows(block, recording, stored, stream, function)


def _audio_rows(block: Block, stored: CachedRecording, function: Function) -> RowPair:
    first = block.index * plan.BLOCK_STEPS
    samples = block.samples if block.earlier is None else np.concatenate([block.earlier, block.samples])
    skipped = first - (len(samples) - len(block.samples)) // plan.STEP_SAMPLES
    again = function.rows_for(samples, skipped, range(first + 1, block.stop + 1))
    valid = stored.read("audio_valid", first, block.stop)
    return stored.read("audio", first, block.stop)[valid], again[valid]


def _visual_rows(
    block: Block, recording: Recording, stored: CachedRecording, stream: str, function: Function
) -> RowPair:
    """The two slots that the block's last cutoff sees."""
    assert block.frames is not None
    slots = np.array(plan.recent_slots(block.stop))
    in_block = slots - block.index * plan.BLOCK_SLOTS
    valid = block.frame_valid[in_block] & (in_block >= 0)
    tokens = np.stack([function.call(block.frames[max(0, slot)]) for slot in in_block])
    if stream == "visual":
        return stored.read("visual", slots[1], slots[1] + 1)[valid[1:]], tokens[1:][valid[1:]]
    last_cutoff = range(block.stop, block.stop + 1)
    pooled = pool_people(recording, last_cutoff, tokens.astype(np.float16), valid, function.width)
    return stored.read("pooled", block.stop - 1, block.stop), pooled["pooled"]
