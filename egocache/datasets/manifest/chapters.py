"""A manifest row's video and audio files, one after another on the recording's clock."""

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
        return _chain([PlacedMedia(*align(probe_audio(each.path, track), each)) for each in pictures])
    heard = _chain([PlacedMedia(*align(each, None)) for each in sounds])
    if not pictures:
        return heard
    seen = _chain([PlacedMedia(*align(None, each)) for each in pictures])
    _, (sound,), (picture,) = align(_on_the_clock_of(pictures[0], sounds[0]), pictures[0])
    sound_start, picture_start = sound.offset + sound.start, picture.offset + picture.start
    return PlacedMedia(
        max(sound_start + heard.duration, picture_start + seen.duration),
        _later([replace(each, moved=sound.moved) for each in heard.audio], sound_start),
        _later(seen.video, picture_start),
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


def _chain(chapters: Sequence[PlacedMedia]) -> PlacedMedia:
    """Each starts where the one before ends."""
    whole = PlacedMedia(Fraction(0), (), ())
    for each in chapters:
        audio, video = _later(each.audio, whole.duration), _later(each.video, whole.duration)
        whole = PlacedMedia(whole.duration + each.duration, whole.audio + audio, whole.video + video)
    return whole


def _later(sources: Sequence[S], by: Fraction) -> tuple[S, ...]:
    return tuple(replace(each, offset=each.offset + by) for each in sources)
