"""Which files EasyCom has, and which of them run on from one another."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from importlib import resources
from pathlib import Path

AUDIO = "Glasses_Microphone_Array_Audio"
VIDEO = "Video_Compressed"
SPEECH = "Speech_Transcriptions"
BOXES = {"face": "Face_Bounding_Boxes", "head": "Head_Bounding_Boxes"}
SYNTHETIC_MARK = "SYNTHETIC.txt"
FRAME_RATE = 20
WEARER = 2


@dataclass(frozen=True)
class Session:
    split: str
    seconds: dict[str, Fraction]  # by file stem, in order


@cache
def sessions() -> dict[int, Session]:
    listing = resources.files("egocache.datasets.easycom") / "sessions.toml"
    found = {}
    for number, entry in tomllib.loads(listing.read_text("utf-8"))["sessions"].items():
        seconds = dict.fromkeys(entry["files"], Fraction(60))
        seconds[entry["files"][-1]] = Fraction(entry["last_file_ms"], 1000)
        found[int(number)] = Session(entry["split"], seconds)
    return found


def all_files() -> list[tuple[int, str]]:
    """The session and stem of every one-minute file."""
    return [(number, stem) for number, session in sessions().items() for stem in session.seconds]


def file_path(root: Path, kind: str, session: int, stem: str) -> Path:
    suffix = {AUDIO: "wav", VIDEO: "mp4"}.get(kind, "json")
    return root / "Main" / kind / f"Session_{session}" / f"{stem}.{suffix}"


def unbroken_runs(stems: Iterable[str]) -> list[list[str]]:
    """A file continues the one before exactly when its minute is one higher. The other fields creep."""
    runs: list[list[str]] = []
    for stem in sorted(stems):
        if runs and int(stem[:2]) == int(runs[-1][-1][:2]) + 1:
            runs[-1].append(stem)
        else:
            runs.append([stem])
    return runs
