"""EasyCom's transcripts and boxes, in every spelling that its public readers report."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from egocache.datasets.easycom.inventory import BOXES, FRAME_RATE, file_path
from egocache.datasets.text import open_json
from egocache.files.validation import Malformed, typed
from egocache.media.probe import is_lfs_pointer
from egocache.plan import MICROSECONDS
from egocache.recordings import AudioSource, Box, Utterance, VideoSource

FRAME_MICROSECONDS = MICROSECONDS // FRAME_RATE
FIRST_FRAME = {"face": 1, "head": 0}


class _Utterance(Struct):
    Participant_ID: int
    Start_Frame: int
    End_Frame: int
    Target_of_Speech: Any = None


class _Frame(Struct):
    Frame_Number: int
    Participants: Any = None


class _Participant(Struct):
    Participant_ID: int


class _Corners(Struct):
    x1: float
    y1: float
    x2: float
    y2: float


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def read_speech(path: Path, sound: AudioSource) -> list[Utterance]:
    offset = round(sound.offset * MICROSECONDS)
    length = round(sound.end * MICROSECONDS)
    speech = []
    with open_json(path, "EasyCom") as entries:
        for said in typed(_as_list(entries), list[_Utterance], strict=False):
            start = max(0, said.Start_Frame - 1) * FRAME_MICROSECONDS
            end = min(length, said.End_Frame * FRAME_MICROSECONDS)
            targets = [str(target) for target in _as_list(said.Target_of_Speech)]
            addressees = tuple(target for target in targets if target.isdigit()) if targets else None
            to_group = "Group" in targets if targets else None
            speech.append(Utterance(str(said.Participant_ID), offset + start, offset + end, addressees, to_group))
    return speech


def read_boxes(root: Path, kind: str, session: int, video: VideoSource) -> list[Box]:
    def read(kind: str) -> list[Box]:
        return _read_box_file(file_path(root, BOXES[kind], session, video.path.stem), FIRST_FRAME[kind], video)

    boxes = read(kind)
    banner = video.banner
    faces = file_path(root, BOXES["face"], session, video.path.stem)
    if kind == "head" and faces.exists() and not is_lfs_pointer(faces):
        banner = _banner_in_head_boxes(boxes, read("face"), banner)
    return [Box(time, person, x1 - banner, y1, x2 - banner, y2) for time, person, x1, y1, x2, y2 in boxes]


def _banner_in_head_boxes(heads: list[Box], faces: list[Box], banner: int) -> int:
    """Whether head boxes count the banner, as face boxes do, is unconfirmed. A head sits where its face is."""
    face_centre = {box[:2]: (box.x1 + box.x2) / 2 for box in faces}
    shifts = [face_centre[box[:2]] - (box.x1 + box.x2) / 2 for box in heads if box[:2] in face_centre]
    return 0 if shifts and statistics.median(shifts) > banner / 2 else banner


def _read_box_file(path: Path, first_frame: int, video: VideoSource) -> list[Box]:
    offset = round(video.offset * MICROSECONDS)
    length = video.end * MICROSECONDS
    wider, taller = video.stretch
    boxes = []
    with open_json(path, "EasyCom") as content:
        for number, people in _frames(content):
            time = (number - first_frame) * FRAME_MICROSECONDS
            if not 0 <= time < length:
                continue
            for person in filter(None, _as_list(people)):
                participant = typed(person, _Participant, strict=False).Participant_ID
                if participant < 1:
                    continue  # it names nobody, so its boxes can't form a track
                box = typed(person, _Corners, strict=False)
                if not math.isfinite(box.x1 + box.y1 + box.x2 + box.y2):
                    raise Malformed(f"frame {number} has a box that is not finite")
                corners = (box.x1 * wider, box.y1 * taller, box.x2 * wider, box.y2 * taller)
                boxes.append(Box(offset + time, str(participant), *corners))
    return boxes


def _frames(content: Any) -> Iterator[tuple[int, Any]]:
    """A list of frames, that list inside an object, or an object keyed by frame number."""
    if isinstance(content, dict) and all(key.isdecimal() for key in content):
        for key, frame in content.items():
            yield int(key), frame.get("Participants", frame) if isinstance(frame, dict) else frame
        return
    if isinstance(content, dict) and "Frame_Number" not in content:
        (content,) = typed([value for value in content.values() if isinstance(value, list)], tuple[list])
    for frame in typed(list(filter(None, _as_list(content))), list[_Frame], strict=False):
        yield frame.Frame_Number, frame.Participants
