"""Caches whose arrays and labels are given outright, with no media or model behind them."""

import json
import os
import shutil
from contextlib import contextmanager
from fractions import Fraction

import numpy as np

from egocache import plan
from egocache.recordings import BOX_FIELDS, Annotations, Look, Recording, Speech, VideoSource
from egocache.sample.conversation import GUESTS, invent_turns
from egocache.store import format
from egocache.store.format import STREAMS, Stream
from egocache.store.metadata import Index
from egocache.store.sources import glance_at
from egocache.store.writer import RecordingWriter


def build_head(settings, shapes):
    return settings.row.model(settings, shapes)


def noise(random, cutoffs, width=16, grid=(1, 2)):
    slots = plan.count_slots(cutoffs)
    shapes = {"global": (cutoffs, 4), "audio": (cutoffs,), "pooled": (cutoffs,), "visual": (slots, *grid)}
    rows = {name: random.standard_normal((*shape, width), np.float32) for name, shape in shapes.items()}
    masks = {f"{name}_valid": np.ones(cutoffs, bool) for name in ("global", "audio", "pooled")}
    return rows | masks | {"frame_valid": np.ones(slots, bool)}


def speech_in_bins(speaking):
    """`speaking[b]` is 0 for nobody, 1 for the wearer and 2 for another person."""
    return tuple(Speech(int(who) - 1, 200_000 * b, 200_000 * (b + 1)) for b, who in enumerate(speaking) if who)


def conversation(random, cutoffs):
    """The sample's turns. The guests are people 0 to 2, and the wearer is 3."""
    number = {guest: person for person, guest in enumerate(GUESTS)}
    return tuple(
        Speech(number.get(turn.speaker, 3), 50_000 * turn.start, 50_000 * turn.stop, (number.get(turn.addressee, 3),))
        for turn in invent_turns(random, 4 * cutoffs)
    )


def talking(seed, cutoffs):
    """A conversation with its guests in view. `audio` hints at the wearer's next second; `global` is noise."""
    random = np.random.default_rng(seed)
    rows, speech = noise(random, cutoffs), conversation(random, cutoffs)
    for said in (said for said in speech if said.person == 3):
        rows["audio"][max(0, said.start_us // 200_000 - 5) : max(0, said.end_us // 200_000 - 3), ::2] += 1.5
    visible = random.random((len(rows["frame_valid"]), 3)) < 0.7
    person = random.standard_normal((*visible.shape, 16), np.float32) * visible[..., None]
    return rows | {"person": person, "person_valid": visible}, speech


def _annotations(rows, speech):
    """With `person` rows, the tracks stand side by side and the wearer is the person after them."""
    if "person" not in rows:
        return Annotations(speech, None if speech is None else 0)
    tracks = rows["person"].shape[1]
    boxes = [
        (500_000 * j, k, 16 * k / tracks, 0, 16 * (k + 1) / tracks, 9) for j, k in np.argwhere(rows["person_valid"])
    ]
    return Annotations(speech, tracks, np.array(boxes, BOX_FIELDS), tracks)


@contextmanager
def forged(path):
    """Edit one of a cache's two JSON files, and give it a matching checksum."""
    content = json.loads(path.read_bytes())
    del content["checksum"]
    yield content
    path.unlink()
    path.write_bytes(format.encode_json(content))


def write_cache(root, recordings, links=(), copies=None):
    """`recordings` maps an id to (split, rows, speech). An id's part before any "/" is its group.

    `links` are (id, split, original id), which share their arrays' files and pass for other media. `copies` maps an id
    to the id whose media file it has a copy of.
    """
    width = next(iter(recordings.values()))[1]["audio"].shape[1]
    streams = {name: Stream(name, name, {"layers": 4}, width, "tiny", "a seed", True, None) for name in STREAMS}
    inputs = {}
    for name, (split, rows, speech) in recordings.items():
        (media := root.with_suffix(f".{len(inputs)}.media")).write_bytes((copies or {}).get(name, name).encode())
        cutoffs = len(rows["audio"])
        video = VideoSource(media, 0, Fraction(0), Fraction(cutoffs, 5), Fraction(0), 9, 16, Look(), "")
        annotations = _annotations(rows, speech)
        recording = Recording(name, split, name.partition("/")[0], video.end, (), (video,), None, annotations)
        grid = rows["visual"].shape[1:3] if "visual" in rows else None
        layouts = {
            stream: format.array_layouts(stream, width, cutoffs, 4, grid, annotations.tracks) for stream in STREAMS
        }
        writer = RecordingWriter(root, recording, streams, layouts, STREAMS)
        inputs[name] = glance_at(recording)["inputs_id"]
        for shard in range(format.count_shards(cutoffs)):
            sizes = {array: 120 if array.startswith(("visual", "frame", "person")) else 300 for array in rows}
            part = {array: rows[array][shard * size : (shard + 1) * size] for array, size in sizes.items()}
            writer.write_shard(shard, part, STREAMS, None)
    for name, split, original in links:
        folder = shutil.copytree(root / "recordings" / original, root / "recordings" / name, copy_function=os.link)
        with forged(folder / "recording.json") as record:
            record |= {"id": name, "split": split, "group": name, "media_id": name, "sources": [{"sha256": name}]}
    inputs |= {name: inputs[original] for name, _, original in links}
    (root / "cache.json").write_bytes(Index("manifest", True, None, streams, inputs).encode())
    return root
