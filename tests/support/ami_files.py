"""Small files in the layout of pyannote/AMI-diarization-setup."""

import itertools
from pathlib import Path

import numpy as np

from tests.support.media_files import noise_wav, rttm_line, write_text

MEETINGS = {"ES1a": "train", "ES1b": "train", "IS2a": "dev", "TS3a": "test"}
SPEAKERS, SECONDS = ("FEE1", "MEE2", "MEE3"), 40


def write_ami(root="ami", seconds=SECONDS):
    """Three people take turns of 1.5 to 3 s, with a pause after each."""
    root = Path(root)
    for folder in (
        "lists",
        *(f"{kind}/{split}" for kind in ("uems", "only_words/rttms") for split in MEETINGS.values()),
    ):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for seed, (name, split) in enumerate(MEETINGS.items()):
        write_text(root / f"lists/{split}.meetings.txt", *(each for each in MEETINGS if MEETINGS[each] == split))
        write_text(root / f"uems/{split}/{name}.uem", f"{name} 1 0.000 {seconds}.000")
        lengths = np.random.default_rng(seed).uniform(1.5, 3, seconds).round(2)
        turns = zip(itertools.cycle(SPEAKERS), (np.cumsum(lengths + 0.6) - lengths).round(2), lengths)
        lines = (rttm_line(*turn, name) for turn in turns if turn[1] + turn[2] < seconds)
        write_text(root / f"only_words/rttms/{split}/{name}.rttm", *lines)
    return root


def add_sound(root, name, seconds):
    (folder := Path(root, "amicorpus", name, "audio")).mkdir(parents=True, exist_ok=True)
    return noise_wav(folder / f"{name}.Mix-Headset.wav", seconds, seed=list(MEETINGS).index(name))
