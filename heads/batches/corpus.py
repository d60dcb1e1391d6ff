"""The labelled recordings that a run reads, joined across caches and checked before anything is trained."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from egocache import Cache, CachedRecording, EgocacheError, Speech, Stream, counted, open_cache
from egocache.constants import SPLITS, STREAM_OF, UNKNOWN_PERSON
from egocache.errors import blaming
from heads.batches.inputs import RunInputs, describe_inputs
from heads.batches.leaks import OF_SPEECH, Identity, Side, in_splits, require_apart
from heads.batches.vectors import Shapes
from heads.fusions import BOX_ARRAYS, VISION_ARRAYS, split_added, stream_of
from heads.labels import targets
from heads.labels.castings import castings
from heads.labels.timelines import Conversation, Timeline
from heads.notices import log
from heads.settings import Settings, Splits

READ_WITH = {  # the masks and indices that are read with each array
    "global": ("global_valid",),
    "audio": ("audio_valid",),
    "pooled": ("pooled_valid",),
    "visual": ("frame_valid", "slots"),
    "person": ("person_valid", "slots"),
    "person_valid": ("slots",),
}
BRANCHES = ("audio", "visual", "pooled")  # the array of each local stream that `--with` adds
MAX_ADDED = 16
SOURCE_DIGITS = 32  # of the hash of each media file, as a run stores it
TELLING_UTTERANCES = 4  # the times of fewer may be alike by chance
NO_FACES = "no face was found in any recording, so nobody is ever in view of the head"


class CachePaths(NamedTuple):
    """The main cache gives the labels, and every stream that doesn't come from one of the others."""

    main: str | Path
    audio: str | Path | None = None
    visual: str | Path | None = None
    added: Sequence[str | Path] = ()

    @classmethod
    def given(cls, main: str | Path, audio: Any, visual: Any, added: str | Path | Iterable[str | Path]) -> "CachePaths":
        return cls(main, audio, visual, (added,) if isinstance(added, str | Path) else tuple(added))

    def holding(self, array: str) -> str | Path:
        if suffix := split_added(array)[1]:
            return self.added[int(suffix[1:]) - 2]
        return {"global": None, "audio": self.audio}.get(array, self.visual) or self.main


def added_arrays(paths: CachePaths) -> tuple[str, ...]:
    return tuple(_open_added(paths))


def _open_added(paths: CachePaths) -> dict[str, Cache]:
    """One array for each local stream of each `--with` cache, with the cache that holds it."""
    if len(paths.added) > MAX_ADDED:
        raise EgocacheError(f"--with: give at most {MAX_ADDED} caches")
    caches: dict[str, Cache] = {}
    for number, cache in enumerate(map(_open_local, paths.added), 2):
        if not (own := [f"{array}_{number}" for array in BRANCHES if STREAM_OF[array] in cache.streams]):
            raise EgocacheError(f"--with {cache.path}: has no audio, visual or people stream to add")
        caches |= dict.fromkeys(own, cache)
    return caches


@dataclass(frozen=True, eq=False)
class JoinedRecording:
    """One recording with one wearer: its targets, and the cache that each of its arrays comes from."""

    id: str  # with `--wearer each` it is the casting's, and `main.id` is the recording's
    main: CachedRecording  # the recording in the cache that gives the labels
    targets: np.ndarray  # [cutoffs, horizons, classes] of bool
    sources: Mapping[str, CachedRecording]  # by array. One that needs video or boxes is left out if there are none.
    conversation: Conversation | None = None  # these two are None only for a forecast on unlabelled media
    wearer: int | None = None

    @property
    def cutoffs(self) -> int:
        return len(self.targets)

    @cached_property
    def timeline(self) -> Timeline:
        assert self.conversation and self.wearer is not None
        return self.conversation.timeline(self.id, self.wearer)


@dataclass(frozen=True)
class Corpus:
    training: list[JoinedRecording]
    calibration: list[JoinedRecording]
    scored: list[JoinedRecording]
    shapes: Shapes
    streams: Mapping[str, Stream]
    dataset: str
    synthetic: bool
    labels_digest: str  # a hash of the speech, the wearers and the splits
    media_digest: str  # a hash of the media, the channels and the boxes
    identities: Side  # for each recording, what two runs must agree on to be compared, and its source files
    inputs: RunInputs
    labels_by: Sequence[str] = ()  # what made the speech labels, where a machine did
    boxes_by: Sequence[str] = ()  # what detected the tracks that the head reads, where anything did
    no_faces: bool = False  # the head reads detected tracks, and there is not one
    shared_groups: Sequence[str] = ()  # those that a published split has put on both sides


def is_url(path: object) -> bool:
    return bool(re.match(r"\w\w+:/", str(path)))


def open_corpus(paths: CachePaths, settings: Settings, splits: Splits, also: Sequence[str] = ()) -> Corpus:
    """`also` names arrays to read besides those of the fusion."""
    arrays = tuple(dict.fromkeys([*settings.arrays, *also]))
    require_castable(settings)
    main, caches = _open_caches(paths, arrays, settings)
    by_splits = {names: _labelled(main, names) if names else [] for names in dict.fromkeys(splits)}
    used = {recording.id: recording for members in by_splits.values() for recording in members}
    cast = {name: _cast(recording, main, caches, settings) for name, recording in used.items()}
    joined = {each.id: each for own in cast.values() for each in own}
    training, calibration, scored = ([each for one in by_splits[names] for each in cast[one.id]] for names in splits)
    for names, found in zip(splits, (training, calibration, scored), strict=True):
        if names and not found:
            raise EgocacheError(f"{main.path}: no {' or '.join(names)} recording has a named speaker to be the wearer")
    origins = {name: _origin(recording) for name, recording in used.items()}
    shared_groups = require_apart([in_splits(origins, names) for names in by_splits], main.dataset, main.path)
    if nobody := [name for name in cast if not cast[name]]:
        log.warning(f"leaving out {counted(len(nobody), 'recording')} with no named speaker, such as {nobody[0]}")

    if VISION_ARRAYS & {split_added(array)[0] for array in arrays} and (
        blind := sum(recording.pooling is None for recording in used.values())
    ):
        log.warning(f"{blind} of {len(used)} recordings have no video, so their vision is masked")
    if boxed := next((array for array in arrays if array in BOX_ARRAYS), None):
        _check_boxes([own[0] for own in cast.values() if own], boxed, settings, splits, caches[boxed])
    peopled = [caches[array] for array in arrays if STREAM_OF[split_added(array)[0]] == "people"]
    seen = [cache.recordings[name] for cache in peopled for name in used if cache.recordings[name].pooling]
    labels_by, boxes_by = _makers(each.labels_by for each in used.values()), _makers(each.boxes_by for each in seen)
    if no_faces := bool(seen) and all(each.boxes_by and "person" not in each.arrays for each in seen):
        log.warning(f"{peopled[0].path}: {NO_FACES}")
    streams = {stream_of(array): cache.streams[STREAM_OF[split_added(array)[0]]] for array, cache in caches.items()}
    shapes: dict[str, tuple[int, ...]] = {array: (streams[stream_of(array)].width,) for array in arrays}
    if settings.row.reads_grid and "visual" in arrays:
        shapes["grid"] = widest_grid(each.sources["visual"] for each in joined.values() if "visual" in each.sources)
    if "global" in arrays:
        stored = streams["global"].settings["layers"]
        if (settings.layers or stored) > stored:
            raise EgocacheError(f"--layers {settings.layers}: {paths.main} holds only the last {stored}")
        shapes["global"] = (settings.layers or stored, *shapes["global"])

    labels, identities = [], {}
    for name, one in sorted(joined.items()):
        assert one.conversation
        split, group, wearer, said = one.main.split, one.main.group, one.wearer, one.conversation.speech
        labels.append((name, split, group, wearer, [(each.person, each.start_us, each.end_us) for each in said]))
        identities[name] = {**origins[one.main.id], "labels": _labels_id(said, wearer)}
    media = {
        name: [(source.media_id, source.channel, source.boxes_id) for source in recording.sources.values()]
        for name, recording in joined.items()
    }
    return Corpus(
        training=training,
        calibration=calibration,
        scored=scored,
        shapes=shapes,
        streams=streams,
        dataset=main.dataset,
        synthetic=main.synthetic,
        # With the makers in these, a run that was fitted before its labels were marked doesn't pass for finished.
        labels_digest=_digest([*labels, *labels_by]),
        media_digest=media_digest(media, boxes_by),
        identities=identities,
        inputs=describe_inputs(main, {stream_of(array): cache for array, cache in caches.items()}, used),
        labels_by=labels_by,
        boxes_by=boxes_by,
        no_faces=no_faces,
        shared_groups=shared_groups,
    )


def media_digest(read: Mapping[str, Sequence[tuple[str, int | None, str | None]]], boxes_by: Sequence[str]) -> str:
    """A hash of the media, the channel and the boxes behind each array of each recording."""
    return _digest([*read.items(), *boxes_by])


def _origin(recording: CachedRecording) -> Identity:
    """Where a recording comes from. Its speech times count as a source, since they outlast any new encoding."""
    sources = [source[:SOURCE_DIGITS] for source in recording.sources]
    times = sorted((said.start_us, said.end_us) for said in recording.speech())
    if len(times) >= (TELLING_UTTERANCES if sources else 1):
        sources.append(OF_SPEECH + _digest(times))
    return {"media": recording.media_id, "sources": sources, "split": recording.split, "group": recording.group}


def origins_in(cache: Cache) -> Side:
    """Where each of the cache's labelled recordings comes from."""
    finished = (recording for recording in cache.recordings.values() if recording.is_finished())
    return {recording.id: _origin(recording) for recording in finished if recording.labelled}


def require_held_out(cache: Cache, split: str) -> list[str]:
    """`require_apart` for a split that another program uses, since that may have learnt from any of the others."""
    origins = origins_in(cache)
    others = set(SPLITS) - {split}
    sides = [in_splits(origins, others), in_splits(origins, [split])]
    return require_apart(sides[::-1] if split == "train" else sides, cache.dataset, cache.path)


def _makers(named: Iterable[str | None]) -> list[str]:
    return sorted({each for each in named if each})


def require_castable(settings: Settings) -> None:
    if settings.wearer == "each" and BOX_ARRAYS & set(settings.arrays) and _ties_boxes_to_speech(settings):
        raise EgocacheError(
            f"--wearer each can't go with {'--asd-weight' if settings.asd_weight else settings.fusion}, which takes "
            "the people in view for the others. A speaker who is cast as the wearer may be in view too"
        )


def _ties_boxes_to_speech(settings: Settings) -> bool:
    return bool(settings.asd_weight or settings.row.reads_labels)


def _needs_speakers_boxes(settings: Settings, splits: Splits) -> bool:
    """The active-speaker loss is used only in training, so such a head can be scored on any tracks."""
    return settings.row.reads_who_speaks or bool(settings.asd_weight and splits.training)


def require_tied(settings: Settings, splits: Splits, makers: Mapping[str, str | None], cache: object) -> None:
    """Refuse detected tracks where a box must be a speaker's. `makers` has each recording's `boxes_by`."""
    if _needs_speakers_boxes(settings, splits) and (name := next(filter(makers.get, makers), None)):
        raise EgocacheError(
            f"{cache}: the boxes of {name} are detected tracks, which are not tied to speakers, and "
            f"{'--asd-weight' if settings.asd_weight else settings.fusion} must know which person in view is speaking. "
            "Leave that out, or give boxes that carry the speakers' names"
        )


def _cast(
    recording: CachedRecording, main: Cache, caches: Mapping[str, Cache], settings: Settings
) -> list[JoinedRecording]:
    """The recording with each wearer that the settings give it."""
    sources = {array: _counterpart(recording, main, cache) for array, cache in caches.items()}
    present = {array: source for array, source in sources.items() if split_added(array)[0] in source.arrays}
    conversation, cast = Conversation(recording), []
    with blaming(main.path):
        wearers = castings(recording.id, conversation.speech, recording.cutoffs, recording.wearer, settings.wearer)
    for name, wearer in wearers.items():
        active = targets.activity(conversation.speech, wearer, recording.cutoffs, settings.label_rule)
        cast.append(JoinedRecording(name, recording, targets.forecasts(active), present, conversation, wearer))
    return cast


def widest_grid(recordings: Iterable[CachedRecording]) -> tuple[int, ...]:
    """The rows and columns of the smallest grid that holds each of these recordings' grids."""
    return tuple(np.max([(1, 1), *(each.shape("visual")[1:3] for each in recordings)], 0).tolist())


def verify(corpus: Corpus) -> None:
    """Hash every file that will be read, so that damage is found now and not after the training."""
    recordings = dict.fromkeys([*corpus.training, *corpus.calibration, *corpus.scored])
    longest_first = sorted(recordings, key=lambda recording: -recording.cutoffs)
    arrays = [(source, split_added(array)[0]) for each in longest_first for array, source in each.sources.items()]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda job: job[0].verify([job[1], *READ_WITH[job[1]]]), dict.fromkeys(arrays)))


def _open_local(path: str | Path) -> Cache:
    if is_url(path):
        raise EgocacheError(f"{path}: heads read a cache many times, so `egocache copy` it to a folder first")
    return open_cache(path)


def _open_caches(paths: CachePaths, arrays: Sequence[str], settings: Settings) -> tuple[Cache, dict[str, Cache]]:
    """The main cache, and the cache of each array."""
    main = _open_local(paths.main)
    if tuple(added := _open_added(paths)) != settings.row.added:
        then, now = (", ".join(each) or "nothing" for each in (settings.row.added, added))
        raise EgocacheError(f"--with added {then} to this run, and now adds {now}; give such caches in the same order")
    caches = dict.fromkeys(arrays, main) | added
    for sense, path, served in (("audio", paths.audio, {"audio"}), ("visual", paths.visual, VISION_ARRAYS)):
        if path is not None:
            if not served & set(arrays):
                raise EgocacheError(f"--{sense}-from: the fusion {settings.fusion} reads no {sense} stream")
            caches |= dict.fromkeys(served & set(arrays), _open_local(path))
    for array, cache in caches.items():
        if (stream := STREAM_OF[split_added(array)[0]]) not in cache.streams:
            raise EgocacheError(
                f"{cache.path}: has no {stream} stream, only {', '.join(cache.streams) or 'labels'}; "
                "`egocache extract` can add it"
            )
        _require_finished(cache, [stream], main)
    _require_finished(main, [], main)
    return main, caches


def _require_finished(cache: Cache, streams: Sequence[str], main: Cache) -> None:
    if unfinished := [name for name in cache.unfinished(streams) if name in main.expected]:
        raise EgocacheError(
            f"{cache.path}: is unfinished or out of date in {counted(len(unfinished), 'recording')}, such as "
            f"{unfinished[0]}. Fix or remove any that can't be read, and run the same `egocache extract` again"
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
    labelled = [recording for recording in members if recording.labelled]
    if not any(recording.cutoffs > 1 for recording in labelled):
        raise EgocacheError(f"{cache.path}: no {names} recording has speech labels and lasts at least 0.4 s")
    if left := [recording.id for recording in members if not recording.labelled]:
        log.warning(f"leaving out {counted(len(left), f'{names} recording')} with no labels, such as {left[0]}")
    return labelled


def _counterpart(recording: CachedRecording, main: Cache, cache: Cache) -> CachedRecording:
    other = cache.recordings.get(recording.id)
    if other is None or other.media_id != recording.media_id:
        cause = "is not there" if other is None else "was made from other media"
        raise EgocacheError(f"{cache.path}: can't be joined to {main.path}: {recording.id} {cause}")
    return other


def _check_boxes(
    recordings: Sequence[JoinedRecording], array: str, settings: Settings, splits: Splits, cache: Cache
) -> None:
    makers = {each.main.id: cache.recordings[each.main.id].boxes_by for each in recordings}
    require_tied(settings, splits, makers, cache.path)
    boxed = [each for each in recordings if array in each.sources]
    if not boxed and not any(makers.values()):  # a detector that finds nobody is a result, and no mistake
        raise EgocacheError(f"{cache.path}: no recording has boxes, and this needs them; add a boxes column")
    if boxed and (without := len(recordings) - len(boxed)):
        log.warning(f"{without} of {len(recordings)} recordings have no boxes, so nobody is in view in them")
    # A cache numbers its people by their boxes, so speech labels only fit a cache with the same boxes.
    renumbered = [each.id for each in boxed if each.sources[array].boxes_id != each.main.boxes_id or each.main.boxes_by]
    if renumbered and _needs_speakers_boxes(settings, splits):
        raise EgocacheError(
            f"{cache.path}: has other boxes for {renumbered[0]} than the cache that gives the labels, so its people "
            "can't be matched to their speech"
        )


def _labels_id(speech: Sequence[Speech], wearer: int | None) -> str:
    """A hash of the speech that doesn't depend on how people are numbered, which differs between caches."""
    spans = defaultdict(list)
    for said in speech:
        spans[said.person].append((said.start_us, said.end_us))
    return _digest(sorted((person == wearer, person == UNKNOWN_PERSON, sorted(own)) for person, own in spans.items()))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
