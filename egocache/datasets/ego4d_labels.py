"""Ego4D's av_train.json and av_val.json, cut down while they are parsed: as plain dicts they take gigabytes."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from egocache.datasets.documents import open_json
from egocache.plan import MICROSECONDS
from egocache.recordings import Utterance

WEARER, UNKNOWN = "0", "-1"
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


def read_clips(path: Path, wanted: Container[str]) -> list[Clip]:
    def shrink(entry: dict[str, Any]) -> Any:
        if "x" in entry and "width" in entry:
            return tuple(entry[key] for key in TRACK_KEYS)
        if "track" in entry:
            entry["track"] = np.array(entry["track"] or (), np.float32).reshape(-1, len(TRACK_KEYS))
        elif "clip_uid" in entry and "persons" in entry:
            return _clip(entry) if entry["clip_uid"] in wanted else None
        return entry

    with open_json(path, "Ego4D", shrink, MAX_JSON_MEGABYTES) as content:
        clips = [clip for video in content["videos"] for clip in video["clips"] if clip is not None]
        if not all(isinstance(clip, Clip) for clip in clips):
            raise ValueError("a clip has no 'clip_uid' or no 'persons'")
        return clips


def _clip(entry: dict[str, Any]) -> Clip:
    wearer, persons = entry["camera_wearer"], entry["persons"] or []
    wearer_id = _person(wearer["person_id"]) if wearer else WEARER

    def name(person_id: Any) -> str | None:
        return {wearer_id: WEARER, UNKNOWN: None}.get(_person(person_id), f"other {_person(person_id)}")

    # The wearer is listed twice. A set keeps each of their segments once.
    speech = frozenset(
        Utterance(
            name(person["person_id"] if said.get("person") is None else said["person"]),
            max(0, round(float(said["start_time"]) * MICROSECONDS)),
            round(float(said["end_time"]) * MICROSECONDS),
        )
        for person in ([wearer, *persons] if wearer else ())
        for said in person["voice_segments"] or ()
    )
    tracks, suspect = [], 0
    for person in persons:
        for path in person["tracking_paths"] or ():
            # An anchor seems to be a reference picture of a face, not a sighting of it.
            if (who := name(person["person_id"])) and "visual_anchor" not in str(path["track_id"]):
                if not np.isfinite(path["track"]).all():
                    raise ValueError(f"clip {entry['clip_uid']} has a box that is not finite")
                tracks.append((who, path["track"]))
                suspect += bool(path.get("suspect"))
    return Clip(
        entry["clip_uid"],
        str(entry["video_uid"]),
        bool(entry.get("valid", True)),
        speech if wearer else None,
        tuple(tracks),
        suspect,
        len(entry.get("missing_voice_segments") or ()),
    )


def _person(person_id: Any) -> str:
    if person_id is None:
        raise ValueError("a person_id is null")
    return str(int(person_id) if isinstance(person_id, float) else person_id).strip()
