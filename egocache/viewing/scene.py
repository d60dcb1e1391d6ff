"""What there is to show of one recording: its media, the cache's labels, and what each cutoff's model gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from egocache import plan
from egocache.backbones.choice import architecture_of
from egocache.backbones.qwen.sizes import MAX_FRAME_TOKENS
from egocache.datasets import DATASETS, Inputs
from egocache.errors import EgocacheError, log
from egocache.features.origin import find_origin
from egocache.plan import CLASSES
from egocache.recordings import Recording
from egocache.store.folders import open_folder
from egocache.store.format import CACHE_FILE, Stream
from egocache.store.metadata import Record, differences, read_record, well_formed, within
from egocache.store.reader import Cache, CachedRecording
from egocache.store.sources import describe_recording
from egocache.terminal.wording import some_of

SEEING = ("people", "visual", "global")  # where several models see, the frames are those of the first of these


class Forecasts(NamedTuple):
    scores: Mapping[str, np.ndarray] | None  # [cutoffs, HORIZONS] by class
    actions: Sequence[str | None] | None

    @classmethod
    def of(cls, scores: np.ndarray | None, actions: Sequence[str | None] | None) -> "Forecasts":
        """`scores` is [cutoffs, HORIZONS, CLASSES]. If only background's are known, the rest of them is speech."""
        if scores is None:
            return cls(None, actions)
        by_class = {name: scores[..., CLASSES.index(name)] for name in ("wearer", "others", "background")}
        if np.isnan(by_class["wearer"]).all() and np.isnan(by_class["others"]).all():
            by_class = {"speech": 1 - by_class["background"], "background": by_class["background"]}
        return cls(by_class, actions)


class Reach(NamedTuple):
    """The media that goes into one cutoff's rows."""

    window: range  # the steps of `global`; empty without that stream
    recent: range  # the steps of the other streams; empty without them
    sound: range  # the steps that any stream hears
    slots: list[int]  # in order


@dataclass(frozen=True)
class Scene:
    cache: Cache
    stored: CachedRecording
    media: Recording | None  # None where the cache has labels without media
    names: tuple[str, ...]  # by person; empty unless the inputs' labels and boxes are the cache's

    @property
    def has_sound(self) -> bool:
        return bool(self.media and self.media.audio)

    @property
    def hears(self) -> bool:
        return bool(self.cache.streams.keys() & {"global", "audio"})

    @property
    def seer(self) -> Stream | None:
        """The stream whose frames are shown."""
        return next((self.cache.streams[name] for name in SEEING if name in self.cache.streams), None)

    @property
    def frame_size(self) -> tuple[int, int] | None:
        """The height and width of the model's frames, or of the picture itself if no model resizes it."""
        picture = self.media.picture if self.media else None
        seer = self.seer
        if picture is None or seer is None:
            return picture
        architecture = architecture_of(seer)
        if architecture.is_measured or not architecture.frame_size:
            return picture
        return architecture.frame_size(picture, self._setting(seer, "frame_tokens", MAX_FRAME_TOKENS))

    @property
    def lookback(self) -> int:
        """The steps of the longest window that any stream has."""
        stream = self.cache.streams.get("global")
        context = self._setting(stream, "context", 60) if stream else 1
        return plan.count_steps(max(context, self.local_seconds or 1))

    @property
    def local_seconds(self) -> float | None:
        """How far back the streams other than `global` reach. None where an encoder remembers the whole recording."""
        stream = self.cache.streams.get("audio")
        if stream is None:
            return 1
        return None if architecture_of(stream).has_state else stream.audio_window

    def reach(self, cutoff: int) -> Reach:
        streams = self.cache.streams
        video = bool(self.media and self.media.video)
        window = recent = range(0)
        slots: set[int] = set()
        if cutoff and "global" in streams:
            stream = streams["global"]
            context = self._setting(stream, "context", 60)
            refresh = str(stream.settings.get("refresh"))
            segments = plan.window(cutoff, context, refresh, video, architecture_of(stream).unit)
            sounds = [segment for segment in segments if isinstance(segment, plan.Sound)]
            if sounds:
                window = range(sounds[0].start, sounds[-1].stop)
            pairs = [segment for segment in segments if isinstance(segment, plan.FramePair)]
            slots = {slot for pair in pairs for slot in (pair.first, pair.second)}
        if streams.keys() - {"global"}:
            seconds = self.local_seconds
            recent = range(plan.recent_sound(cutoff, seconds).start if seconds else 0, cutoff)
        if video and streams.keys() & {"visual", "people"}:
            slots |= {slot for slot in plan.recent_slots(cutoff) if slot >= 0}
        sound = max(window, recent if "audio" in streams else range(0), key=len)
        return Reach(window, recent, sound, sorted(slots))

    def latest_slot(self, cutoff: int) -> int:
        """The newest slot that the model has, or that any model could have. It is -1 before the first cutoff."""
        return max(self.reach(cutoff).slots, default=plan.recent_slots(cutoff)[1])

    def _setting(self, stream: Stream, name: str, highest: int) -> int:
        with well_formed(f"{self.cache.path}/{CACHE_FILE}"):
            within(f"its {name}", stream.settings.get(name), 1, highest)
        return stream.settings[name]


def find_recording(cache: Cache, name: str) -> CachedRecording:
    if name not in cache.expected:
        raise EgocacheError(f"{cache.path}: has no recording {name!r}; it has {some_of(cache.expected)}")
    if name not in cache.recordings or not cache.recordings[name].is_finished():
        raise EgocacheError(f"{cache.path}: is unfinished in {name}; run the same `egocache extract` again")
    return cache.recordings[name]


def open_scene(cache: Cache, name: str, inputs: Inputs | None) -> Scene:
    """Find the recording's media among the inputs, and refuse any that the cache wasn't made from."""
    stored = find_recording(cache, name)
    record = read_record(open_folder(cache.path), name, cache.streams) or {}
    if inputs is None and not record["sources"]:
        return Scene(cache, stored, None, ())
    if inputs is None and cache.dataset not in DATASETS:
        raise EgocacheError(f"{cache.path}: was made from a manifest, so give --manifest")
    given = _find_input(cache, stored, inputs or Inputs(dataset=cache.dataset))
    now = describe_recording(given, record["sources"])
    if record["sources"] and now["media_id"] != stored.media_id:
        paths = dict.fromkeys(str(source.path) for source in (*given.video, *given.audio))
        files = some_of(paths, 2) or "no files"
        raise EgocacheError(
            f"{cache.path}: {name} was made from other media than these ({files}). Give the inputs that it was made "
            "from, or run `egocache extract` again"
        )
    media = replace(given, channel=stored.channel) if record["sources"] else None
    names = given.annotations.names if _same_labels(cache, record, now) else ()
    return Scene(cache, stored, media, names)


def _find_input(cache: Cache, stored: CachedRecording, inputs: Inputs) -> Recording:
    _, dataset = find_origin(replace(inputs, _only=stored.id), cache)
    if stored.id in dataset.faults:
        raise EgocacheError(dataset.faults[stored.id])
    for recording in dataset.recordings:
        if recording.id == stored.id:
            return recording
    raise EgocacheError(
        f"{inputs.manifest or inputs.root or inputs.name}: has no media for a recording {stored.id!r}. Give the "
        f"inputs that {cache.path} was made from"
    )


def _same_labels(cache: Cache, then: Record, now: Record) -> bool:
    differing = differences(then, now, ("speech_id", "wearer", "boxes_id"))
    if differing:
        log.warning(
            f"{cache.path}: {then['id']} was made with other {differing} than those given. The cache's own are drawn, "
            "with numbers for names. If you have edited yours, run `egocache extract` again to see the change"
        )
    return not differing
