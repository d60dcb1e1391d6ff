"""The labelled recordings that a run reads, joined across caches and checked before anything is trained."""

import hashlib
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from egocache import Cache, CachedRecording, EgocacheError, Stream, open_cache
from heads import targets
from heads.settings import FUSIONS, TRAINING_SPLITS, Settings

STREAM_OF = {"global": "global", "audio": "audio", "pooled": "people", "visual": "visual"}
BESIDE = {  # the small arrays that are read with each
    "global": ("global_valid",),
    "audio": ("audio_valid",),
    "pooled": ("pooled_valid",),
    "visual": ("frame_valid", "slots"),
}

log = logging.getLogger("heads")


@dataclass(frozen=True, eq=False)
class Example:
    """One recording."""

    id: str
    targets: np.ndarray  # [cutoffs, horizons, classes] bool
    sources: Mapping[str, CachedRecording]  # by array; without `visual` where there is no video


@dataclass(frozen=True)
class Corpus:
    training: list[Example]
    scored: list[Example]
    shapes: Mapping[str, tuple[int, ...]]  # of one cutoff's row, or of one visual token
    streams: Mapping[str, Stream]
    dataset: str
    synthetic: bool
    labels_digest: str  # of speech, wearers and split
    media_digest: str  # of media, channels and boxes


def open_corpus(features: Path, audio_from: Path | None, visual_from: Path | None, settings: Settings) -> Corpus:
    main, arrays = open_cache(features), FUSIONS[settings.fusion].arrays
    caches = dict.fromkeys(arrays, main)
    for flag, path, served in (("audio", audio_from, {"audio"}), ("visual", visual_from, {"pooled", "visual"})):
        if path is not None:
            if not served & set(arrays):
                raise EgocacheError(f"--{flag}-from: the fusion {settings.fusion} reads no {flag} stream")
            caches |= dict.fromkeys(served & set(arrays), open_cache(path))
    for array, cache in caches.items():
        _require_finished(cache, STREAM_OF[array], main)
    _require_finished(main, None, main)

    training = _labelled(main, TRAINING_SPLITS[settings.eval])
    scored = _labelled(main, (settings.eval,))
    used = sorted([*training, *scored], key=lambda recording: recording.id)
    speech = {recording.id: recording.speech() for recording in used}

    def example(recording: CachedRecording) -> Example:
        assert recording.wearer is not None
        active = targets.activity(speech[recording.id], recording.wearer, recording.cutoffs, settings.label_rule)
        sources = {array: _joined(recording, main, cache) for array, cache in caches.items()}
        present = {array: source for array, source in sources.items() if array != "visual" or array in source.arrays}
        return Example(recording.id, targets.forecasts(active), present)

    if {"pooled", "visual"} & set(arrays) and (blind := sum(recording.pooling is None for recording in used)):
        log.warning(f"{blind} of {len(used)} recordings have no video, so their vision is masked")
    streams = {STREAM_OF[array]: cache.streams[STREAM_OF[array]] for array, cache in caches.items()}
    shapes: dict[str, tuple[int, ...]] = {array: (streams[STREAM_OF[array]].width,) for array in arrays}
    if "global" in arrays:
        stored = streams["global"].settings["layers"]
        if (settings.layers or stored) > stored:
            raise EgocacheError(f"--layers {settings.layers}: {features} holds only the last {stored}")
        shapes["global"] = (settings.layers or stored, *shapes["global"])
    labels = [
        (r.id, r.split, r.group, r.wearer, [(said.person, said.start_us, said.end_us) for said in speech[r.id]])
        for r in used
    ]
    examples = list(map(example, training)), list(map(example, scored))
    media = [
        (each.id, [(source.media_id, source.channel, source.boxes_id) for source in each.sources.values()])
        for each in (*examples[0], *examples[1])
    ]
    return Corpus(*examples, shapes, streams, main.dataset, main.synthetic, _digest(labels), _digest(media))


def verify(corpus: Corpus) -> None:
    """Hash every file that will be read, so that damage is found now and not after the training."""
    with ThreadPoolExecutor(16) as pool:
        checks = [
            pool.submit(source.verify, [array, *BESIDE[array]])
            for example in sorted([*corpus.training, *corpus.scored], key=lambda example: -len(example.targets))
            for array, source in example.sources.items()
        ]
        try:
            for check in checks:
                check.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _require_finished(cache: Cache, stream: str | None, main: Cache) -> None:
    if stream is not None and stream not in cache.streams:
        raise EgocacheError(
            f"{cache.path}: has no {stream} stream, only {', '.join(cache.streams)}; `egocache extract` can add it"
        )
    if unfinished := [name for name in cache.unfinished([stream] if stream else []) if name in main.expected]:
        raise EgocacheError(
            f"{cache.path}: is unfinished or out of date in {len(unfinished)} recording(s), first "
            f"{unfinished[0]}. Run the same `egocache extract` again,"
            " after mending or taking out any recording that it can't read"
        )


def _labelled(cache: Cache, splits: tuple[str, ...]) -> list[CachedRecording]:
    members = [recording for recording in cache.recordings.values() if recording.split in splits]
    names = " or ".join(splits)
    if not members:
        present = ", ".join(sorted({recording.split for recording in cache.recordings.values()}))
        raise EgocacheError(
            f"{cache.path}: has no {names} recording, only {present}. Set the manifest's split column, "
            "or add the missing sessions, and run `egocache extract` again"
        )
    labelled = [recording for recording in members if recording.wearer is not None]
    if not any(recording.cutoffs > 1 for recording in labelled):
        raise EgocacheError(f"{cache.path}: no {names} recording has speech labels and lasts at least 0.4 s")
    if unlabelled := [recording.id for recording in members if recording.wearer is None]:
        log.warning(f"{len(unlabelled)} {names} recording(s) have no labels and are left out, first {unlabelled[0]}")
    return labelled


def _joined(recording: CachedRecording, main: Cache, cache: Cache) -> CachedRecording:
    other = cache.recordings.get(recording.id)
    if other is None or other.media_id != recording.media_id:
        cause = "is not there" if other is None else "was made from other media"
        raise EgocacheError(f"{cache.path}: can't be joined to {main.path}: {recording.id} {cause}")
    return other


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
