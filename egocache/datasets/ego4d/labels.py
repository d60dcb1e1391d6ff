"""Ego4D's av_train.json and av_val.json, cut down while they are parsed: as plain dicts they take gigabytes."""

import math
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from egocache.datasets.text import open_json
from egocache.files.validation import Malformed, entry, typed
from egocache.plan import MICROSECONDS
from egocache.recordings import Utterance

WEARER = "0"
UNKNOWN = "-1"
MAX_JSON_MEGABYTES = 4000
TRACK_KEYS = ("frame", "x", "y", "width", "height")


@dataclass(frozen=True)
class Clip:
    uid: str
    video: str  # the source video that it was cut from
    valid: bool
    speech: frozenset[Utterance] | None  # None: unannotated
    tracks: tuple[tuple[str, np.ndarray], ...]  # a person, and rows of TRACK_KEYS
    suspect_tracks: int
    missing_voices: int


PersonId = str | int | float


class _Segment(Struct):
    start_time: float
    end_time: float
    person: PersonId | None = None


class _Track(Struct):
    track_id: Any
    track: Any  # an array by now
    suspect: Any = False


class _Person(Struct):
    person_id: PersonId
    voice_segments: list[_Segment] | None = None
    tracking_paths: list[_Track] | None = None


class _Clip(Struct):
    clip_uid: str
    video_uid: Any
    camera_wearer: _Person | None
    persons: list[_Person] | None
    valid: Any = True
    missing_voice_segments: list[Any] | None = None


def read_clips(path: Path, wanted: Container[str]) -> list[Clip]:
    def shrink(fields: dict[str, Any]) -> Any:
        if "x" in fields and "width" in fields:
            return tuple(map(fields.get, TRACK_KEYS))
        if "track" in fields:
            rows = typed(fields["track"] or (), list[tuple[float | None, ...]], strict=False)
            fields["track"] = np.array(rows, np.float32).reshape(-1, len(TRACK_KEYS))
        elif "clip_uid" in fields and "persons" in fields:
            if entry(fields, "clip_uid", str) not in wanted:
                return None
            return _clip(typed(fields, _Clip, strict=False))
        return fields

    with open_json(path, "Ego4D", shrink, MAX_JSON_MEGABYTES) as content:
        clips = [clip for video in entry(content, "videos", list) for clip in entry(video, "clips", list) if clip]
        if not all(isinstance(clip, Clip) for clip in clips):
            raise Malformed("a clip has no 'clip_uid' or no 'persons'")
        return clips


def _clip(listed: _Clip) -> Clip:
    wearer = listed.camera_wearer
    persons = listed.persons or []
    wearer_id = _person(wearer.person_id) if wearer else WEARER

    def name(person_id: PersonId) -> str | None:
        person = _person(person_id)
        if person == UNKNOWN:
            return None
        return WEARER if person == wearer_id else f"other {person}"

    def microseconds(seconds: float) -> int:
        if not math.isfinite(seconds):
            raise Malformed(f"clip {listed.clip_uid} has a time that is not finite")
        return round(seconds * MICROSECONDS)

    # The wearer is listed twice. A set keeps each of their segments once.
    speech = frozenset(
        Utterance(
            name(person.person_id if said.person is None else said.person),
            max(0, microseconds(said.start_time)),
            microseconds(said.end_time),
        )
        for person in ([wearer, *persons] if wearer else ())
        for said in person.voice_segments or ()
    )
    tracks = []
    suspect = 0
    for person in persons:
        for path in person.tracking_paths or ():
            # An anchor seems to be a reference picture of a face, not a sighting of it.
            who = name(person.person_id)
            if who and "visual_anchor" not in str(path.track_id):
                if not np.isfinite(path.track).all():
                    raise Malformed(f"clip {listed.clip_uid} has a box that is not finite")
                tracks.append((who, path.track))
                suspect += bool(path.suspect)
    return Clip(
        uid=listed.clip_uid,
        video=str(listed.video_uid),
        valid=bool(listed.valid),
        speech=speech if wearer else None,
        tracks=tuple(tracks),
        suspect_tracks=suspect,
        missing_voices=len(listed.missing_voice_segments or ()),
    )


def _person(person_id: PersonId) -> str:
    return f"{person_id:.0f}" if isinstance(person_id, float) else str(person_id).strip()
