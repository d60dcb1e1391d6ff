"""The one description that every dataset becomes. Nothing downstream knows which dataset it reads."""

import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from egocache import plan
from egocache.channels import Channel, count_channels, count_sides, require_channels
from egocache.errors import EgocacheError, log

SPLITS = ("train", "dev", "test")
MAX_HOURS = 24
MAX_CUTOFFS = MAX_HOURS * 3600 * plan.STEPS_PER_SECOND
MAX_TRACKS = 256
TRACK_REST_US = 10 * plan.MICROSECONDS  # a detected track's number is free once it has had no box for longer
LENGTH_ROUNDING = 1  # seconds by which labels may outlast a stated length without a word
MAX_CUT = 0.01  # the share of a stated length by which they may outlast it at all. One real AMI meeting needs 0.4%.
UNKNOWN_PERSON = -1  # someone other than the wearer, and perhaps another someone each time
BOX_FIELDS = np.dtype([("time_us", "i8"), ("person", "i4"), ("x1", "f4"), ("y1", "f4"), ("x2", "f4"), ("y2", "f4")])


class MediaError(EgocacheError):
    """A media file that can't be used. It costs its own recording and no other."""


@dataclass(frozen=True)
class Source:
    """One stream of one file, placed in a recording."""

    path: Path
    index: int  # of the stream in the file
    start: Fraction  # by the file's own timestamps
    end: Fraction
    offset: Fraction  # added to a timestamp to give recording time
    _: KW_ONLY
    container: str = ""
    cut: bool = False  # it is read only in part, so what it holds past `end` is no fault


S = TypeVar("S", bound=Source)


@dataclass(frozen=True)
class AudioSource(Source):
    rate: int
    channels: int
    track: int = 1  # among the file's audio streams
    moved: bool = False  # it has no clock of its own, and was moved to the start of its video


@dataclass(frozen=True)
class Look:
    """What a player does to a stored frame, in this order."""

    hdr: bool = False  # it is converted to standard range
    stretch: Fraction = Fraction(1)  # of the width
    turns: int = 0  # quarter turns anticlockwise
    mirrored: bool = False  # left to right


@dataclass(frozen=True)
class VideoSource(Source):
    height: int  # as a player shows it
    width: int  # as a player shows it, with any banner
    look: Look
    codec: str  # and pixel format
    banner: int = 0  # columns cut from the left
    rotate: int | None = None  # degrees clockwise that the user asked for, which the size and the look include

    @property
    def stretch(self) -> tuple[float, float]:
        """By how much a player widens the upright frame's stored pixels, and by how much it heightens them."""
        factor = float(self.look.stretch)
        is_sideways = self.look.turns % 2
        return (1, factor) if is_sideways else (factor, 1)


class Utterance(NamedTuple):
    speaker: str | None  # None where the labels don't know who
    start_us: int
    end_us: int
    addressees: tuple[str, ...] | None = None  # None where the labels don't say
    to_group: bool | None = None


class Box(NamedTuple):
    time_us: int
    person: str
    x1: float  # upright pixels, after any banner is cut
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True)
class Speech:
    """One utterance, by anonymous person."""

    person: int  # or UNKNOWN_PERSON
    start_us: int
    end_us: int
    addressees: tuple[int, ...] | None = None  # None where the labels don't say
    to_group: bool | None = None


@dataclass(frozen=True)
class Annotations:
    """Speech and boxes by anonymous person. People with a box come first, so track k is person k."""

    speech: tuple[Speech, ...] | None = None  # None: unlabelled
    wearer: int | None = None  # None: unlabelled, or nobody wore the device
    boxes: np.ndarray | None = None  # BOX_FIELDS by time; None: no box file
    tracks: int = 0
    names: tuple[str, ...] = field(default=(), compare=False)  # by person, for messages; never stored
    labels_by: str | None = None  # what made the speech labels, if a machine did
    boxes_by: str | None = None  # what detected the tracks, if anything did. Then no track is a speaker or the wearer.

    @property
    def awaits_tracks(self) -> bool:
        """Whether its faces are still to be detected."""
        return self.boxes_by is not None and self.boxes is None


@dataclass(frozen=True)
class SignalFile:
    """A recording's table of signals. The last two fields are filled in once it has been read."""

    path: Path
    where: str  # the manifest's row, for messages
    unit: str  # of its times, if the manifest states one
    rows: np.ndarray | None = field(default=None, compare=False)  # the row that each cutoff gets, or -1
    id: str | None = None  # a hash of the file and of those rows


@dataclass(frozen=True)
class Recording:
    id: str
    split: str
    group: str
    duration: Fraction
    audio: tuple[AudioSource, ...]  # in order, all at one rate
    video: tuple[VideoSource, ...]
    channel: Channel
    annotations: Annotations
    signals: SignalFile | None = None

    def __post_init__(self) -> None:
        sources = (*self.audio, *self.video)
        check_cutoffs(sources[0].path if sources else self.id, self.duration)
        for source in self.audio:
            require_channels(self.channel, source.channels, source.path)
            if source.rate != self.audio[0].rate:
                raise MediaError(f"{source.path}: is at {source.rate} Hz but continues {self.audio[0].rate}-Hz audio")

    @property
    def has_media(self) -> bool:
        return bool(self.audio or self.video)

    @property
    def channel_count(self) -> int:
        """How many channels its decoded sound has."""
        return count_channels(self.channel)

    @property
    def cutoffs(self) -> int:
        return plan.count_cutoffs(self.duration)

    @property
    def picture(self) -> tuple[int, int] | None:
        """Height and width of what the model is shown, before resizing."""
        if not self.video:
            return None
        first = self.video[0]
        return first.height, first.width - first.banner

    @property
    def rotate(self) -> int:
        """The degrees clockwise by which the picture is turned from how a player shows it."""
        return (self.video[0].rotate or 0) if self.video else 0

    @property
    def treatments(self) -> list[str]:
        """What is done to these files and not to most. It is part of the media's id, so a cache without it is stale."""
        done = {f"track {source.track}" for source in self.audio if source.track != 1}
        if any(source.moved for source in self.audio):
            done.add("sound starts with the video")
        if any(source.look.hdr for source in self.video):
            done.add("standard range")
        if any(source.look.mirrored for source in self.video):
            done.add("mirrored")
        if self.rotate:
            done.add(f"rotate {self.rotate}")
        return sorted(done)

    def until(self, time: Fraction) -> "Recording":
        """The recording as it would be if its media and boxes had stopped just before this time."""

        def shortened(source: S) -> S:
            end = min(source.end, time - source.offset)
            return replace(source, end=max(source.start, end), cut=True)

        def cut(sources: tuple[S, ...]) -> tuple[S, ...]:
            begun = [source for source in sources if source.offset + source.start < time]
            return tuple(map(shortened, begun or sources[:1]))

        annotations = self.annotations
        if annotations.boxes is not None:
            is_earlier = annotations.boxes["time_us"] < int(time * plan.MICROSECONDS)
            annotations = replace(annotations, boxes=annotations.boxes[is_earlier])
        return replace(self, audio=cut(self.audio), video=cut(self.video), annotations=annotations)


@dataclass
class Dataset:
    name: str
    licence: str | None  # None where we can't know it
    synthetic: bool = False
    channel: Channel = None  # chosen for the whole dataset
    boxes: str | None = None  # which kind, where the dataset has several
    tracker: str | None = None  # what finds them, where they are detected
    recordings: list[Recording] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # cause by recording id
    sound_at: str | None = None  # where its sound is looked for, if that is a download of its own
    signal_columns: tuple[str, ...] = ()  # in their stored order, once the tables of signals have been read
    uneven_channels: str | None = None  # the refusal, if its recordings choose different numbers of channels
    commands: dict[Path, str] = field(default_factory=dict)  # what each cache will say made it, by its folder

    @property
    def channel_count(self) -> int:
        """How many channels the decoded sound has, for a stream that needs as many in every recording."""
        if self.uneven_channels:
            raise EgocacheError(self.uneven_channels)
        return self._first_channel_count()

    @property
    def sides(self) -> int:
        """2 if every recording with media has several channels, and 1 if each has one."""
        return count_sides(self._first_channel_count())

    def _first_channel_count(self) -> int:
        chosen = (recording.channel for recording in self.recordings if recording.has_media)
        return count_channels(next(chosen, self.channel))

    def add(self, recording_id: str, read: Callable[[], Recording]) -> None:
        try:
            self.recordings.append(read())
        except MediaError as error:
            self.faults[recording_id] = str(error)


def ami_series(meeting: str) -> str:
    """The group of an AMI meeting, such as ES2002 for ES2002a. The meetings of a series share their speakers.

    The IB meetings are one series, and so are the IN meetings. A series' own name is given back as it is.
    """
    return re.sub(r"(?<=\d)[a-z]$|(?<=^I[BN])\d+$", "", meeting)


def check_cutoffs(path: Path | str, duration: Fraction) -> None:
    if plan.count_cutoffs(duration) < 1:
        raise MediaError(f"{path}: shorter than the first cutoff, 0.2 s")
    check_length(path, duration)


def check_length(path: Path | str, duration: Fraction) -> None:
    if duration > MAX_HOURS * 3600:
        raise MediaError(f"{path}: lasts {float(duration) / 3600:.1f} h; the limit is {MAX_HOURS} h")


def check_stated_length(where: object, length: Fraction, labels: object, last_us: int, cure: str | None) -> None:
    """Hold a length that a file states against the end of its labels. Without a `cure`, any cut is allowed."""
    last = last_us / plan.MICROSECONDS
    cut = last - float(length)
    if cut <= LENGTH_ROUNDING:
        return
    found = f"{where}: gives a length of {float(length):,.1f} s, but the labels in {labels} go on to {last:,.1f} s"
    if cure and cut > MAX_CUT * length:
        raise EgocacheError(f"{found}. {cure}")
    log.warning(f"{found}, so the last {cut:,.1f} s are left out")


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The time after zero that lies in any of the spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def align(
    audio: AudioSource | None, video: VideoSource | None
) -> tuple[Fraction, tuple[AudioSource, ...], tuple[VideoSource, ...]]:
    """The duration and sources of a recording that starts with the earlier of two streams and ends with the later."""
    sources = [source for source in (audio, video) if source]
    starts = [source.offset + source.start for source in sources]
    ends = [source.offset + source.end for source in sources]
    if audio and video and max(starts) >= min(ends):
        raise MediaError(f"{video.path}: by their timestamps, its picture and the sound of {audio.path} never meet")
    zero = min(starts)
    placed_audio = (replace(audio, offset=audio.offset - zero),) if audio else ()
    placed_video = (replace(video, offset=video.offset - zero),) if video else ()
    return max(ends) - zero, placed_audio, placed_video
