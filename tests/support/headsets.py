"""Scores `egocache prepare --labels channels` against AMI's labels: python tests/support/headsets.py FOLDER

FOLDER holds FLAC clips with a headset on each channel, and RTTM files whose speakers are the channels' numbers.
"""

import sys
import tempfile
from pathlib import Path

import av
import numpy as np

import egocache
from tests.support.media_files import write_wav

RATE = 16_000


def read_clip(path):
    """Its samples [time, channels], and its labels as (speaker, start, end)."""
    with av.open(str(path)) as file:
        samples = np.concatenate([f.to_ndarray().reshape(-1, f.layout.nb_channels) for f in file.decode(audio=0)])
    rows = map(str.split, path.with_suffix(".rttm").read_text().splitlines())
    return (samples / 32768).astype(np.float32), [(r[7], float(r[3]), float(r[3]) + float(r[4])) for r in rows]


def read_labels(path):
    rows = egocache.read_rows(path, ["speaker", "start", "end"])
    return [(row["speaker"], float(row["start"]), float(row["end"])) for row in rows]


def speaking(labels, samples):
    """[channels, 10-ms frames]"""
    marks = np.zeros((samples.shape[1], 100 * len(samples) // RATE), bool)
    for speaker, start, end in labels:
        marks[int(speaker) - 1, round(100 * start) : round(100 * end)] = True
    return marks


def score(clips, folder):
    """The shares of all people's frames that agree, that are missed speech and that are false speech."""
    (folder / "raw").mkdir(parents=True)
    for number, (samples, _) in enumerate(clips):
        write_wav(folder / "raw" / f"{number}.wav", samples.astype(np.float32), RATE)
    assert not egocache.prepare(folder / "raw", folder / "study", labels="channels").faults
    made = [read_labels(folder / "study" / "labels" / f"{number}.csv") for number in range(len(clips))]
    truth = np.concatenate([speaking(labels, samples).ravel() for samples, labels in clips])
    found = np.concatenate([speaking(own, samples).ravel() for own, (samples, _) in zip(made, clips, strict=True)])
    return (found == truth).mean(), (truth & ~found).mean(), (found & ~truth).mean()


def with_a_listener(samples):
    """A third microphone, whose wearer never speaks."""
    noise = np.random.default_rng(0).normal(0, 4e-5, len(samples))
    return np.c_[samples, 0.05 * np.roll(samples.sum(1), 100) + noise]


CHANGES = {
    "as recorded": lambda samples: samples,
    "one microphone 30 dB quieter": lambda samples: samples * [1, 10**-1.5],
    "added cross-talk at -10 dB": lambda samples: samples + 10**-0.5 * np.roll(samples[:, ::-1], 80, 0),
    "a silent third person": with_a_listener,
}

if __name__ == "__main__":
    clips = [read_clip(path) for path in sorted(Path(sys.argv[1]).glob("*.flac"))]
    for name, change in CHANGES.items():
        with tempfile.TemporaryDirectory() as folder:
            shares = score([(change(samples), labels) for samples, labels in clips], Path(folder))
        print("{}: {:.1%} agree, {:.1%} missed, {:.1%} false".format(name, *shares))
