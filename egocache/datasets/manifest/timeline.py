"""A row's sound and video files, placed on the recording's one clock."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from egocache.errors import log
from egocache.media.probe import probe_audio, require_audio, require_video
from egocache.recordings import AudioSource, MediaError, S, VideoSource, align

SAME_START = Fraction(1, 10)  # an encoder's delay is less


class PlacedMedia(NamedTuple):
    duration: Fraction
    audio: tuple[AudioSource, ...]
    video: tuple[VideoSource, ...]


def place_files(videos: Sequence[Path], audios: Sequence[Path], track: int | None) -> PlacedMedia:
    """Put a row's files end to end on one clock. Without `audios`, the videos' own sound is used."""
    pictures = [require_video(path, "; name it in the audio column") for path in videos]
    sounds = [require_audio(path, track) for path in audios]
    for later in pictures[1:]:
        if (later.height, later.width) != (pictures[0].height, pictures[0].width):
            raise MediaError(f"{later.path}: has another picture size than {pictures[0].path}, which it continues")
    if not sounds:
        return _chain([_chapter(probe_audio(picture.path, track), picture) for picture in pictures])
    heard = _chain([_chapter(sound, None) for sound in sounds])
    if not pictures:
        return heard
    seen = _chain([_chapter(None, picture) for picture in pictures])

    # The first file of each kind says how far apart the two chains start.
    opening = _chapter(_on_the_clock_of(pictures[0], sounds[0]), pictures[0])
    first_sound = opening.audio[0]
    first_picture = opening.video[0]
    sound_start = first_sound.offset + first_sound.start
    picture_start = first_picture.offset + first_picture.start
    audio = [replace(source, moved=first_sound.moved) for source in heard.audio]
    return PlacedMedia(
        duration=max(sound_start + heard.duration, picture_start + seen.duration),
        audio=_later(audio, sound_start),
        video=_later(seen.video, picture_start),
    )


def _on_the_clock_of(video: VideoSource, audio: AudioSource) -> AudioSource:
    """A file that starts at zero says nothing of another kind of file's clock, and a camcorder's starts anywhere."""
    start = audio.offset + audio.start
    if abs(start) < SAME_START and audio.container != video.container:
        return replace(audio, offset=audio.offset + video.start, moved=video.start != 0)
    if audio.path != video.path and abs(start - video.start) >= SAME_START:
        log.warning(
            f"{audio.path}: by their timestamps it starts at {float(start):.2f} s and {video.path} at "
            f"{float(video.start):.2f} s, so they are placed that far apart"
        )
    return audio


def _chapter(audio: AudioSource | None, video: VideoSource | None) -> PlacedMedia:
    return PlacedMedia(*align(audio, video))


def _chain(chapters: Sequence[PlacedMedia]) -> PlacedMedia:
    """Each starts where the one before ends."""
    duration = Fraction(0)
    audio: list[AudioSource] = []
    video: list[VideoSource] = []
    for chapter in chapters:
        audio += _later(chapter.audio, duration)
        video += _later(chapter.video, duration)
        duration += chapter.duration
    return PlacedMedia(duration, tuple(audio), tuple(video))


def _later(sources: Sequence[S], by: Fraction) -> tuple[S, ...]:
    return tuple(replace(source, offset=source.offset + by) for source in sources)
