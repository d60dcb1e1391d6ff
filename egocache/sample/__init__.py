"""A small synthetic dataset in EasyCom's real layout, quirks included."""

import json
import math
import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy.io import wavfile

from egocache.datasets.easycom import inventory
from egocache.datasets.easycom.inventory import AUDIO, BOXES, FRAME_RATE, SPEECH, SYNTHETIC_MARK, VIDEO
from egocache.errors import EgocacheError
from egocache.sample import picture
from egocache.sample.conversation import RATE, Turn, invent_turns, synthesize

MAX_MINUTES = 300
# Every split, a file that continues another, and a real redacted gap between minutes 2 and 4 of session 5.
FIRST_FILES = ((1, 0), (4, 0), (5, 1), (5, 2), (5, 4))


def write_sample(folder: str | Path, minutes: float = 3, height: int = picture.FULL_HEIGHT) -> None:
    """Write `minutes` of drawn faces and synthetic voices. The same length always gives the same conversations."""
    writers = begin_sample(Path(folder), minutes, height)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(operator.call, writers))


def begin_sample(root: Path, minutes: float, height: int) -> list[Callable[[], None]]:
    """Make the folder, and give a function that writes each recording's files. They can run at once."""
    if height not in range(144, picture.FULL_HEIGHT + 1, 36):
        raise EgocacheError(f"--height {height}: give a multiple of 36 from 144 to {picture.FULL_HEIGHT}")
    if not 0.1 <= minutes <= MAX_MINUTES:
        raise EgocacheError(f"--minutes {minutes}: give a length from 0.1 to {MAX_MINUTES}")
    if root.exists() and any(root.iterdir()):
        raise EgocacheError(f"{root}: is not empty; choose a new folder")
    root.mkdir(parents=True, exist_ok=True)
    (root / SYNTHETIC_MARK).write_text("Made by `egocache sample`: drawn faces and synthetic voices, not EasyCom.\n")
    files = sorted(inventory.all_files(), key=_priority)[: max(len(FIRST_FILES), math.ceil(minutes))]
    frames = round(minutes * 60 * FRAME_RATE / len(files))
    return [partial(write_minute, root, session, stem, frames, height) for session, stem in files]


def _priority(file: tuple[int, str]) -> tuple[bool, str]:
    session, stem = file
    minute = int(stem[:2])
    return (session, minute) not in FIRST_FILES, stem


def write_minute(
    root: Path, session: int, stem: str, frames: int, height: int, film: picture.Film = picture.film_quickly
) -> None:
    def path(kind: str) -> Path:
        target = inventory.file_path(root, kind, session, stem)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    random = np.random.default_rng([session, int(stem[:2])])
    turns = invent_turns(random, frames)
    wavfile.write(path(AUDIO), RATE, (synthesize(random, turns, frames) * 2**31).astype("<i4"))
    encoding = "cp1252" if session == 1 else "utf-8"
    transcript = [_transcribe(turn) for turn in reversed(turns)]
    path(SPEECH).write_text(json.dumps(transcript, ensure_ascii=False), encoding)
    scene = picture.Scene(session, height, turns)
    film(path(VIDEO), scene, frames)
    for kind, first_frame, margin in (("face", 1, 1.0), ("head", 0, 1.3)):
        entries = []
        for frame in range(frames):
            people = [
                {"Participant_ID": person, "x1": x1, "y1": y1, "x2": x2, "y2": y2}
                for person, (x1, y1, x2, y2) in scene.boxes(frame, margin).items()
            ]
            participants = people[0] if len(people) == 1 else people
            entries.append({"Frame_Number": frame + first_frame, "Participants": participants})
        path(BOXES[kind]).write_text(json.dumps(entries))


def _transcribe(turn: Turn) -> dict[str, object]:
    return {
        "Start_Frame": turn.start + 1,
        "End_Frame": turn.stop,
        "Participant_ID": turn.speaker,
        "Transcription": "[L]" if turn.stop - turn.start < 10 else "It\u2019s a caf\u00e9.",
        "Target_of_Speech": [turn.addressee] if turn.start % 3 else ["Group"],
    }
