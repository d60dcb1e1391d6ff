"""The labelled recordings that a run reads, joined across caches and checked before anything is trained."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from egocache import Cache, CachedRecording, EgocacheError, Stream, counted
from heads.batches.hours import first_hours
from heads.batches.identities import identities_of, labels_digest, media_digest, media_read_by, origin_of
from heads.batches.inputs import RunInputs, describe_inputs
from heads.batches.joining import JoinedRecording, join_recording, widest_grid
from heads.batches.leaks import Side, in_splits, require_apart
from heads.batches.paths import CachePaths, open_caches, stored_stream
from heads.batches.requirements import (
    Boxes,
    needs_speakers_boxes,
    require_boxes,
    require_castable,
    require_labelled,
    require_wearers,
)
from heads.batches.shared import shared_reads
from heads.batches.vectors import Shapes
from heads.fusions import BOX_ARRAYS, VISION_ARRAYS, split_added, stream_of
from heads.notices import log
from heads.settings import Settings, Splits

READ_WITH = {  # the masks and indices that are read with each array
    "global": ("global_valid",),
    "audio": ("audio_valid",),
    "pooled": ("pooled_valid",),
    "signals": ("signals_valid",),
    "visual": ("frame_valid", "slots"),
    "person": ("person_valid", "slots"),
    "person_valid": ("slots",),
}
HASHING_THREADS = 16
NO_FACES = "no face was found in any recording, so nobody is ever in view of the head"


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


class _Selection(NamedTuple):
    """The recordings that a run reads."""

    used: dict[str, CachedRecording]  # as the main cache has them, by id
    castings: dict[str, list[JoinedRecording]]  # each of those with each of its wearers, by the same id
    training: list[JoinedRecording]
    calibration: list[JoinedRecording]
    scored: list[JoinedRecording]

    @property
    def joined(self) -> list[JoinedRecording]:
        return [casting for castings in self.castings.values() for casting in castings]


def open_corpus(paths: CachePaths, settings: Settings, splits: Splits, also: Sequence[str] = ()) -> Corpus:
    """`also` names arrays to read besides those of the fusion."""
    arrays = tuple(dict.fromkeys([*settings.sources, *also]))
    require_castable(settings)
    main, caches = open_caches(paths, arrays, settings)
    selection = _select(main, caches, settings, splits)

    origins = {name: origin_of(recording) for name, recording in selection.used.items()}
    sides = [in_splits(origins, names) for names in dict.fromkeys(splits)]
    shared_groups = require_apart(sides, main.dataset, main.path)
    _warn_of_gaps(selection, arrays)
    _check_boxes(selection, arrays, caches, settings, splits)

    labels_by = _makers(recording.labels_by for recording in selection.used.values())
    boxes_by, no_faces = _detection(selection.used, arrays, caches)
    streams = {stream_of(array): cache.streams[stored_stream(array)] for array, cache in caches.items()}
    stream_caches = {stream_of(array): cache for array, cache in caches.items()}
    joined = selection.joined
    media = {recording.id: media_read_by(recording) for recording in joined}
    return Corpus(
        # With folds, each draws its own hours from the others.
        training=first_hours(selection.training, None if settings.folds else settings.hours),
        calibration=selection.calibration,
        scored=selection.scored,
        shapes=_shapes(arrays, streams, joined, settings, paths),
        streams=streams,
        dataset=main.dataset,
        synthetic=main.synthetic,
        labels_digest=labels_digest(joined, labels_by),
        media_digest=media_digest(media, boxes_by),
        identities=identities_of(joined, origins),
        inputs=describe_inputs(main, stream_caches, selection.used),
        labels_by=labels_by,
        boxes_by=boxes_by,
        no_faces=no_faces,
        shared_groups=shared_groups,
    )


def verify(corpus: Corpus) -> None:
    """Hash every file that will be read, so that damage is found now and not after the training."""
    recordings = dict.fromkeys([*corpus.training, *corpus.calibration, *corpus.scored])
    longest_first = sorted(recordings, key=lambda recording: -recording.cutoffs)
    reads = dict.fromkeys(
        (source, split_added(array)[0]) for recording in longest_first for array, source in recording.sources.items()
    )
    shared = shared_reads()

    def verify_array(read: tuple[CachedRecording, str]) -> None:
        source, array = read
        for name in (array, *READ_WITH[array]):
            shared.verify(source, name)

    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        list(pool.map(verify_array, reads))


def _select(main: Cache, caches: Mapping[str, Cache], settings: Settings, splits: Splits) -> _Selection:
    """Find the labelled recordings of the splits, and join each across the caches."""
    members = {names: _labelled(main, names) for names in dict.fromkeys(splits) if names}
    used = {recording.id: recording for recordings in members.values() for recording in recordings}
    castings = {name: join_recording(recording, main, caches, settings) for name, recording in used.items()}

    def cast_in(names: tuple[str, ...]) -> list[JoinedRecording]:
        if not names:
            return []
        cast = [casting for recording in members[names] for casting in castings[recording.id]]
        require_wearers(cast, names, main.path)
        return cast

    return _Selection(
        used,
        castings,
        training=cast_in(splits.training),
        calibration=cast_in(splits.calibration),
        scored=cast_in(splits.scored),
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
    require_labelled(labelled, splits, cache.path)
    unlabelled = [recording.id for recording in members if not recording.labelled]
    if unlabelled:
        count = counted(len(unlabelled), f"{names} recording")
        log.warning(f"leaving out {count} with no labels, such as {unlabelled[0]}")
    return labelled


def _warn_of_gaps(selection: _Selection, arrays: Sequence[str]) -> None:
    uncast = [name for name, castings in selection.castings.items() if not castings]
    if uncast:
        count = counted(len(uncast), "recording")
        log.warning(f"leaving out {count} with no named speaker, such as {uncast[0]}")
    reads_vision = any(split_added(array)[0] in VISION_ARRAYS for array in arrays)
    blind = sum(recording.pooling is None for recording in selection.used.values())
    if reads_vision and blind:
        log.warning(f"{blind} of {len(selection.used)} recordings have no video, so their vision is masked")
    for array in arrays:
        if stored_stream(array) == "signals":
            bare = {casting.main.id for casting in selection.joined if not casting.sources[array].signals_id}
            if bare:
                log.warning(f"{len(bare)} of {len(selection.used)} recordings have no table, so {array} is masked")


def _check_boxes(
    selection: _Selection, arrays: Sequence[str], caches: Mapping[str, Cache], settings: Settings, splits: Splits
) -> None:
    array = next((array for array in arrays if array in BOX_ARRAYS), None)
    if array is None:
        return
    cache = caches[array]
    # A recording has the same boxes with every wearer, so its first casting will do.
    recordings = {name: castings[0] for name, castings in selection.castings.items() if castings}
    boxes = {
        name: Boxes(array in recording.sources, cache.recordings[name].boxes_by)
        for name, recording in recordings.items()
    }
    require_boxes(boxes, arrays, settings, splits, cache.path)

    boxed = [recording for recording in recordings.values() if array in recording.sources]
    without = len(recordings) - len(boxed)
    if boxed and without:
        log.warning(f"{without} of {len(recordings)} recordings have no boxes, so nobody is in view in them")
    if not needs_speakers_boxes(settings, splits):
        return
    # A cache numbers its people by their boxes, so speech labels only fit a cache with the same boxes.
    for recording in boxed:
        if recording.sources[array].boxes_id != recording.main.boxes_id or recording.main.boxes_by:
            raise EgocacheError(
                f"{cache.path}: has other boxes for {recording.id} than the cache that gives the labels, "
                "so its people can't be matched to their speech"
            )


def _detection(names: Collection[str], arrays: Sequence[str], caches: Mapping[str, Cache]) -> tuple[list[str], bool]:
    """What detected the tracks that the head reads, and whether it found no face at all."""
    with_people = [caches[array] for array in arrays if stored_stream(array) == "people"]
    recordings = [cache.recordings[name] for cache in with_people for name in names]
    filmed = [recording for recording in recordings if recording.pooling]
    no_faces = bool(filmed) and all(recording.boxes_by and "person" not in recording.arrays for recording in filmed)
    if no_faces:
        log.warning(f"{with_people[0].path}: {NO_FACES}")
    return _makers(recording.boxes_by for recording in filmed), no_faces


def _shapes(
    arrays: Sequence[str],
    streams: Mapping[str, Stream],
    recordings: Sequence[JoinedRecording],
    settings: Settings,
    paths: CachePaths,
) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {array: (streams[stream_of(array)].width,) for array in arrays}
    if settings.row.reads_grid and "visual" in arrays:
        filmed = [recording.sources["visual"] for recording in recordings if "visual" in recording.sources]
        shapes["grid"] = widest_grid(filmed)
    if "global" in arrays:
        stored = streams["global"].settings["layers"]
        layers = settings.layers or stored
        if layers > stored:
            raise EgocacheError(f"--layers {layers}: {paths.main} holds only the last {stored}")
        shapes["global"] = (layers, *shapes["global"])
    return shapes


def _makers(names: Iterable[str | None]) -> list[str]:
    return sorted({name for name in names if name})
