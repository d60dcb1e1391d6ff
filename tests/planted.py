"""Caches whose arrays and labels are given outright, with no media or model behind them."""

import json
import os
import shutil
from contextlib import contextmanager
from fractions import Fraction

import numpy as np

from egocache import plan
from egocache.recordings import Annotations, Recording, Speech, VideoSource
from egocache.store import format
from egocache.store.format import STREAMS, Stream
from egocache.store.records import Index
from egocache.store.sources import glance_at
from egocache.store.writer import RecordingWriter


def noise(random, cutoffs, width=16, grid=(1, 2)):
    slots = plan.count_slots(cutoffs)
    shapes = {"global": (cutoffs, 4), "audio": (cutoffs,), "pooled": (cutoffs,), "visual": (slots, *grid)}
    rows = {name: random.standard_normal((*shape, width), np.float32) for name, shape in shapes.items()}
    masks = {f"{name}_valid": np.ones(cutoffs, bool) for name in ("global", "audio", "pooled")}
    return rows | masks | {"frame_valid": np.ones(slots, bool)}


def speech_in_bins(speaking):
    """`speaking[b]` is 0 for nobody, 1 for the wearer and 2 for another person."""
    return tuple(Speech(int(who) - 1, 200_000 * b, 200_000 * (b + 1)) for b, who in enumerate(speaking) if who)


@contextmanager
def forged(path):
    """Edit one of a cache's two JSON files, and give it a matching checksum."""
    content = json.loads(path.read_bytes())
    del content["checksum"]
    yield content
    path.unlink()
    path.write_bytes(format.encode_json(content))


def write_cache(root, recordings, links=()):
    """`recordings` maps an id to (split, rows, speech). `links` are (id, split, original id), sharing files."""
    (media := root.with_suffix(".media")).write_bytes(b"stand-in")
    width = next(iter(recordings.values()))[1]["audio"].shape[1]
    streams = {name: Stream(name, name, {"layers": 4}, width, "tiny", "a seed", True, None) for name in STREAMS}
    inputs = {}
    for name, (split, rows, speech) in recordings.items():
        cutoffs = len(rows["audio"])
        video = VideoSource(media, 0, Fraction(0), Fraction(cutoffs, 5), Fraction(0), 9, 16, 0, "")
        annotations = Annotations(speech, None if speech is None else 0)
        recording = Recording(name, split, name, video.end, (), (video,), None, annotations)
        grid = rows["visual"].shape[1:3] if "visual" in rows else None
        layouts = {stream: format.array_layouts(stream, width, cutoffs, 4, grid, 0) for stream in STREAMS}
        writer = RecordingWriter(root, recording, streams, layouts, STREAMS)
        inputs[name] = glance_at(recording)["inputs_id"]
        for shard in range(format.count_shards(cutoffs)):
            sizes = {array: 120 if array in ("visual", "frame_valid") else 300 for array in rows}
            part = {array: rows[array][shard * size : (shard + 1) * size] for array, size in sizes.items()}
            writer.write_shard(shard, part, STREAMS, None)
    for name, split, original in links:
        folder = shutil.copytree(root / "recordings" / original, root / "recordings" / name, copy_function=os.link)
        with forged(folder / "recording.json") as record:
            record |= {"id": name, "split": split, "group": name}
    inputs |= {name: inputs[original] for name, _, original in links}
    (root / "cache.json").write_bytes(Index("manifest", True, None, streams, inputs).encode())
    return root
