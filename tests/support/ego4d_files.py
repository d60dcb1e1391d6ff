"""Small files in Ego4D's layout."""

import json
from pathlib import Path

from egocache.datasets.ego4d.reader import egospeak_split

TRAIN, TEST = ([uid for uid, side in egospeak_split().items() if side == split] for split in ("train", "test"))


def voice(who, start, end):
    own = {"start_time": start, "end_time": end, "start_frame": round(30 * start), "end_frame": round(30 * end)}
    return own | {f"video_{key}": value + 600 for key, value in own.items()} | {"person": who}


def track(name, frames, x=8, width=16, suspect=False):
    box = {"x": x, "y": 4.5, "width": width, "height": 20, "clip_frame": None}
    entries = [box | {"frame": frame, "video_frame": frame + 18_000} for frame in frames]
    return {"track_id": name, "track": entries, "suspect": suspect, "unmapped_frames_count": 0, "unmapped_frames": []}


def person(who, voices=(), tracks=()):
    said = [voice(who, *times) for times in voices]
    return {"person_id": who, "camera_wearer": who == "0", "tracking_paths": list(tracks), "voice_segments": said}


def clip(uid, video, *persons, **fields):
    return {
        "clip_uid": uid,
        "source_clip_uid": "source",
        "video_uid": video,
        **{"video_start_sec": 600, "video_end_sec": 602, "clip_start_sec": 0, "clip_end_sec": 2},
        "valid": True,
        "camera_wearer": persons[0] if persons else None,
        "persons": list(persons),
        "missing_voice_segments": [],
        "transcriptions": [{"transcription": "café", "start_time_sec": 0, "end_time_sec": 1, "person_id": "1"}],
        "social_segments_talking": [],
        "social_segments_looking": [],
    } | fields


def busy_clip():
    return clip(
        TRAIN[0],
        "video-a",
        person("0", [(0.2, 0.7), (1, 1)]),
        person("1", [(1.5, 2.4)], [track("t1", [30, 59, 60, 900], suspect=True), track("t2", [31], width=0)]),
        person("2", [], [track("visual_anchor_2", [0]), track("t3", [15, 16], x=-3)]),
        person("-1", [(1.0, 1.6)], [track("t4", [0])]),
        valid=False,
        missing_voice_segments=[voice("-1", 0, 0.1)],
    )


def write_labels(path, *clips):
    videos = [{"video_uid": each["video_uid"], "split": "train", "clips": [each]} for each in clips]
    Path(path).write_text(json.dumps({"date": "220215", "version": "2", "description": "", "videos": videos}))
