"""The labelled recordings that a run reads, joined across caches and checked before anything is trained."""

import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from egocache import Cache, CachedRecording, EgocacheError, Speech, Stream, open_cache
from heads.fusions import SIGHT, STREAM_OF
from heads.labels import targets
from heads.labels.events import UNKNOWN_PERSON
from heads.settings import Settings, Splits, arrays_of, fusion_of

BESIDE = {  # the small arrays that are read with each
    "global": ("global_valid",),
    "audio": ("audio_valid",),
    "pooled": ("pooled_valid",),
    "visual": ("frame_valid", "slots"),
    "person": ("person_valid", "slots"),
    "person_valid": ("slots",),
}

log = logging.getLogger("heads")


class Features(NamedTuple):
    """The cache that gives the labels, and those that lend it streams."""

    main: str | Path
    audio: str | Path | None = None
    visual: str | Path | None = None

    def holding(self, array: str) -> str | Path:
        return {"global": None, "audio": self.audio}.get(array, self.visual) or self.main


@dataclass(frozen=True, eq=False)
class Example:
    """One recording."""

    recording: CachedRecording  # in the cache that gives the labels
    targets: np.ndarray  # [cutoffs, horizons, classes] bool
    sources: Mapping[str, CachedRecording]  # by array; without those that it lacks, for want of video or boxes

    @property
    def id(self) -> str:
        return self.recording.id


@dataclass(frozen=True)
class Corpus:
    training: list[Example]
    calibration: list[Example]
    scored: list[Example]
    shapes: Mapping[str, tuple[int, ...]]  # of one cutoff's row, or of one visual token
    streams: Mapping[str, Stream]
    dataset: str
    synthetic: bool
    labels_digest: str  # of speech, wearers and split
    media_digest: str  # of media, channels and boxes
    recordings: Mapping[str, Mapping[str, str]]  # by id: what two runs must agree on to be compared

    @property
    def examples(self) -> list[Example]:
        return list(dict.fromkeys([*self.training, *self.calibration, *self.scored]))


def open_corpus(features: Features, settings: Settings, splits: Splits, also: Sequence[str] = ()) -> Corpus:
    """`also` names arrays besides those of the fusion."""
    if urls := [path for path in features if re.match(r"\w\w+:/", str(path))]:
        raise EgocacheError(f"{urls[0]}: heads read a cache many times, so `egocache copy` it to a folder first")
    main, arrays = open_cache(features.main), tuple(dict.fromkeys([*arrays_of(settings), *also]))
    caches = dict.fromkeys(arrays, main)
    for flag, served in (("audio", {"audio"}), ("visual", SIGHT)):
        if (path := getattr(features, flag)) is not None:
            if not served & set(arrays):
                raise EgocacheError(f"--{flag}-from: the fusion {settings.fusion} reads no {flag} stream")
            caches |= dict.fromkeys(served & set(arrays), open_cache(path))
    for array, cache in caches.items():
        _require_finished(cache, STREAM_OF[array], main)
    _require_finished(main, None, main)

    by_splits = {names: _labelled(main, names) if names else [] for names in dict.fromkeys(splits)}
    distinct = {recording.id: recording for members in by_splits.values() for recording in members}
    used = [distinct[name] for name in sorted(distinct)]
    speech = {recording.id: recording.speech() for recording in used}

    def example(recording: CachedRecording) -> Example:
        assert recording.wearer is not None
        active = targets.activity(speech[recording.id], recording.wearer, recording.cutoffs, settings.label_rule)
        sources = {array: _joined(recording, main, cache) for array, cache in caches.items()}
        present = {array: source for array, source in sources.items() if array in source.arrays}
        return Example(recording, targets.forecasts(active), present)

    if SIGHT & set(arrays) and (blind := sum(recording.pooling is None for recording in used)):
        log.warning(f"{blind} of {len(used)} recordings have no video, so their vision is masked")
    streams = {STREAM_OF[array]: cache.streams[STREAM_OF[array]] for array, cache in caches.items()}
    shapes: dict[str, tuple[int, ...]] = {array: (streams[STREAM_OF[array]].width,) for array in arrays}
    if "global" in arrays:
        stored = streams["global"].settings["layers"]
        if (settings.layers or stored) > stored:
            raise EgocacheError(f"--layers {settings.layers}: {features.main} holds only the last {stored}")
        shapes["global"] = (settings.layers or stored, *shapes["global"])
    labels = [
        (r.id, r.split, r.group, r.wearer, [(said.person, said.start_us, said.end_us) for said in speech[r.id]])
        for r in used
    ]
    examples = {name: example(recording) for name, recording in distinct.items()}
    if boxed := next((array for array in ("person", "person_valid") if array in arrays), None):
        _check_boxes(list(examples.values()), boxed, settings, caches[boxed])
    media = [
        (name, [(source.media_id, source.channel, source.boxes_id) for source in each.sources.values()])
        for name, each in examples.items()
    ]
    training, calibration, scored = ([examples[recording.id] for recording in by_splits[names]] for names in splits)
    recordings = {
        r.id: {"media": r.media_id, "labels": _labels_id(speech[r.id], r.wearer), "split": r.split, "group": r.group}
        for r in used
    }
    digests = _digest(labels), _digest(media)
    return Corpus(training, calibration, scored, shapes, streams, main.dataset, main.synthetic, *digests, recordings)


def _check_boxes(examples: Sequence[Example], array: str, settings: Settings, cache: Cache) -> None:
    boxed = [example for example in examples if array in example.sources]
    if not boxed:
        raise EgocacheError(f"{cache.path}: no recording has boxes, and this needs them; add a boxes column")
    if len(boxed) < len(examples):
        log.warning(f"{len(examples) - len(boxed)} of {len(examples)} recordings have no boxes, so nobody is in view")
    if settings.asd_weight or fusion_of(settings).reads_labels:
        # People are numbered by their boxes.
        for example in (each for each in boxed if each.sources[array].boxes_id != each.recording.boxes_id):
            raise EgocacheError(
                f"{cache.path}: has other boxes for {example.id} than the cache that gives the labels, so its people "
                "can't be matched to their speech"
            )


def _labels_id(speech: Sequence[Speech], wearer: int | None) -> str:
    """The same however people are numbered, which follows from a cache's boxes."""
    spans = defaultdict(list)
    for said in speech:
        spans[said.person].append((said.start_us, said.end_us))
    return _digest(sorted((person == wearer, person == UNKNOWN_PERSON, sorted(own)) for person, own in spans.items()))


def verify(corpus: Corpus) -> None:
    """Hash every file that will be read, so that damage is found now and not after the training."""
    with ThreadPoolExecutor(16) as pool:
        checks = [
            pool.submit(source.verify, [array, *BESIDE[array]])
            for example in sorted(corpus.examples, key=lambda example: -len(example.targets))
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
