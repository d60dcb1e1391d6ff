"""Which microphones a recording has, and where their own timestamps put them."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from egocache.datasets.manifest.timeline import SAME_START, place_files
from egocache.media.probe import open_media, require_audio
from egocache.preparing.microphones import are_close_microphones
from egocache.preparing.mixing import Microphone
from egocache.recordings import AudioSource, Recording


def file_microphones(files: Mapping[str, Path], media: Recording | None) -> list[Microphone]:
    """Beside a video, each file is placed by the rule for a manifest's audio file. Otherwise they share a clock."""
    sources = []
    if media and media.video:
        for path in files.values():
            placed = place_files([source.path for source in media.video], [path], None)
            sources.append(_later(placed.audio[0], media.video[0].offset - placed.video[0].offset))
    else:
        sources = [require_audio(path) for path in files.values()]
        zero = min((source.offset + source.start for source in sources), default=Fraction(0))
        for place, source in enumerate(sources):
            start = source.offset + source.start
            sources[place] = _later(source, -start if start - zero < SAME_START else -zero)
    return [Microphone(person, (source,), None) for person, source in zip(files, sources, strict=True)]


def channel_microphones(media: Recording, is_track_chosen: bool) -> list[Microphone]:
    """The sound's channels, or the tracks of a file that has one for each person."""
    count = min((source.channels for source in media.audio), default=0)
    channels = [Microphone(str(channel), media.audio, channel) for channel in range(1, count + 1)]
    tracks = min((_count_tracks(source.path) for source in media.audio), default=0)
    if is_track_chosen or tracks < 2 or (count > 1 and are_close_microphones(channels)):
        return channels
    return [
        Microphone(str(track), tuple(_other_track(source, track) for source in media.audio), None)
        for track in range(1, tracks + 1)
    ]


def _count_tracks(path: Path) -> int:
    with open_media(path) as media:
        return len(media.streams.audio)


def _other_track(source: AudioSource, track: int) -> AudioSource:
    return replace(require_audio(source.path, track), offset=source.offset)


def _later(source: AudioSource, by: Fraction) -> AudioSource:
    return replace(source, offset=source.offset + by)
