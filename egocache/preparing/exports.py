"""The names that eye trackers and Zoom give to the files of one recording."""

import re
from collections.abc import Sequence
from pathlib import Path

from egocache.preparing.names import name_key, tokens_of

# These match a name's words and numbers, joined by spaces.
EYE_VIDEO = re.compile(
    r"(.* )?(left|right)?eyes?( ?(left|right|l|r|\d+|video|stream|cam|camera))*"
    r"|(pi left|pi right|neon sensor module) v \d+ ps \d+"
)
OWN_SOUND = re.compile(r"(audio|sound)( only)?")
ZOOM_FOLDER = "audio record"
ZOOM_MICROPHONE = re.compile(r"audio(?:_only_\d+_)?(.+)", re.IGNORECASE)
ZOOM_CLOUD_VIDEO = re.compile(r"(GMT\d{8}-\d{6}_.+)_\d+x\d+")
ZOOM_ENDING = re.compile(r"(?<=.)\d{11}$")
ZOOM_NUMBER = re.compile(r"(?:video|audio)(\d+)", re.IGNORECASE)


def is_eye_video(video: Path, beside: Sequence[Path]) -> bool:
    """`beside` has the videos in its folder, of which one must show the scene."""
    return _names_an_eye(video) and not all(map(_names_an_eye, beside))


def _names_an_eye(video: Path) -> bool:
    return bool(EYE_VIDEO.fullmatch(" ".join(tokens_of(video.stem))))


def exported_from(video: Path) -> Path | None:
    """Pupil Player saves a copy of world.mp4, with the gaze drawn on it, as exports/000/world.mp4."""
    exports = video.parent.parent
    if exports.name == "exports" and video.parent.name.isdecimal():
        return exports.parent / video.name
    return None


def video_of_sound(sound: str, videos: Sequence[str]) -> str | None:
    """The name of the video in its folder that this is the sound of: audio7 is video7's, and audio the only one's."""
    if OWN_SOUND.fullmatch(" ".join(tokens_of(sound))) and len(videos) == 1:
        return videos[0]
    if "audio" not in name_key(sound):
        return None
    as_video = name_key(sound).replace("audio", "video")
    return next((video for video in videos if name_key(video) == as_video), None)


def is_zoom_microphone(sound: Path) -> bool:
    return name_key(sound.parent.name) == ZOOM_FOLDER and bool(ZOOM_MICROPHONE.fullmatch(sound.stem))


def other_name(video: str) -> str | None:
    """Zoom's cloud adds the picture's size to a video's name, and not to those of its sound files."""
    match = ZOOM_CLOUD_VIDEO.fullmatch(video)
    return match[1] if match else None


def zoom_owner(sound: Path, recordings: Sequence[str], people: int) -> tuple[str | None, str]:
    """Which of the recordings in the folder above has this microphone, if that is clear, and whose it is.

    Zoom calls it "audio", then the person, a count of the people, and the number in the recording's name.
    """
    person = ZOOM_MICROPHONE.sub(r"\1", sound.stem)
    for name in recordings:
        number = ZOOM_NUMBER.fullmatch(name)
        if number and person.endswith(number[1]):
            counted = person.removesuffix(number[1])
            counts = (str(count) for count in range(people, 9, -1))
            count = next(filter(counted.endswith, counts), counted[-1:])
            return name, (counted.removesuffix(count) if count.isdecimal() else counted) or person
    unnumbered = [name for name in recordings if not ZOOM_NUMBER.fullmatch(name)]
    is_clear = len(recordings) == len(unnumbered) == 1
    return (recordings[0] if is_clear else None), ZOOM_ENDING.sub("", person)
