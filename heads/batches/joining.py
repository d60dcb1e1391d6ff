"""Joins one recording across caches, and gives it its targets for each wearer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from egocache import Cache, CachedRecording, EgocacheError
from egocache.errors import blaming
from heads.batches.voices import require_sides
from heads.fusions import split_added
from heads.labels import targets
from heads.labels.castings import castings
from heads.labels.timelines import Conversation, Timeline
from heads.settings import Settings


@dataclass(frozen=True, eq=False)
class JoinedRecording:
    """One recording with one wearer: its targets, and the cache that each of its arrays comes from."""

    id: str  # with `--wearer each` it is the casting's, and `main.id` is the recording's
    main: CachedRecording  # the recording in the cache that gives the labels
    targets: np.ndarray  # [cutoffs, horizons, classes] of bool
    # By array. One that needs video or boxes is left out if there are none.
    sources: Mapping[str, CachedRecording]
    # These two are None only for a forecast on unlabelled media.
    conversation: Conversation | None = None
    wearer: int | None = None
    cut_from: "JoinedRecording | None" = None  # the whole recording, where `--hours` keeps only its start

    @property
    def cutoffs(self) -> int:
        return len(self.targets)

    @cached_property
    def timeline(self) -> Timeline:
        assert self.conversation and self.wearer is not None
        return self.conversation.timeline(self.id, self.wearer)


def join_recording(
    recording: CachedRecording, main: Cache, caches: Mapping[str, Cache], settings: Settings
) -> list[JoinedRecording]:
    """The recording with each wearer that the settings give it. `caches` has each array's cache."""
    sources = {}
    for array, cache in caches.items():
        source = _counterpart(recording, main, cache)
        stored, _ = split_added(array)
        if stored in source.arrays:
            sources[array] = source

    conversation = Conversation(recording)
    speech = conversation.speech
    with blaming(main.path):
        if settings.row.hears_voices and caches["audio"].streams["audio"].channels > 1:
            require_sides(recording.id, speech, recording.wearer, settings.wearer)
        wearers = castings(recording.id, speech, recording.cutoffs, recording.wearer, settings.wearer)
    joined = []
    for name, wearer in wearers.items():
        active = targets.activity(speech, wearer, recording.cutoffs, settings.label_rule)
        future = targets.bins_ahead(active)
        joined.append(JoinedRecording(name, recording, future, sources, conversation, wearer))
    return joined


def widest_grid(recordings: Iterable[CachedRecording]) -> tuple[int, ...]:
    """The rows and columns of the smallest grid that holds each of these recordings' grids."""
    grids = [recording.shape("visual")[1:3] for recording in recordings]
    return tuple(np.max([(1, 1), *grids], 0).tolist())


def _counterpart(recording: CachedRecording, main: Cache, cache: Cache) -> CachedRecording:
    """The same recording in another cache."""
    other = cache.recordings.get(recording.id)
    if other is None or other.media_id != recording.media_id:
        cause = "is not there" if other is None else "was made from other media"
        raise EgocacheError(f"{cache.path}: can't be joined to {main.path}: {recording.id} {cause}")
    return other
