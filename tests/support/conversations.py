"""Two-channel conversations with known labels, remixed from AMI's speech and timed by AMI's meetings."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import av
import numpy as np
from scipy.signal import butter, fftconvolve, resample_poly, sosfilt

RATE = 16_000
STEP = RATE // 5
KINDS = ("call", "headsets", "close", "mixed in", "echo", "assistant")


class Conversation(NamedTuple):
    sound: np.ndarray  # [samples, channels]
    speaking: np.ndarray  # [samples, people]

    @property
    def shares(self):
        return self.speaking.reshape(-1, STEP, self.speaking.shape[1]).mean(1)


def read_sound(path):
    """A 16-kHz file's whole steps, as [samples, channels]."""
    with av.open(str(path)) as file:
        planar = av.AudioResampler("fltp", rate=RATE)
        pieces = [part.to_ndarray() for frame in file.decode(audio=0) for part in planar.resample(frame)]
    sound = np.concatenate(pieces, axis=1).T
    return sound[: len(sound) // STEP * STEP]


def read_turns(path):
    turns = defaultdict(list)
    for fields in map(str.split, path.read_text(encoding="utf-8").splitlines()):
        start = float(fields[3])
        turns[fields[7]].append((start, start + float(fields[4])))
    return dict(sorted(turns.items()))


def speaking_in(turns, samples, start=0):
    """Lists of spans in seconds to [samples, people], from the time `start` on."""
    speaking = np.zeros((samples, len(turns)), bool)
    for person, spans in enumerate(turns):
        for span in spans:
            first, last = (max(0, round((time - start) * RATE)) for time in span)
            speaking[first:last, person] = True
    return speaking


def read_conversation(path):
    sound = read_sound(path)
    return Conversation(sound, speaking_in(read_turns(path.with_suffix(".rttm")).values(), len(sound)))


def edges_of(speaking):
    """The start and stop of each run of True."""
    return np.flatnonzero(np.diff(speaking, prepend=False, append=False)).reshape(-1, 2)


def _is_fluent(stretch):
    """Some of the clips' labels run on through long silences, which no detector should find speech in."""
    power = _band(stretch, 200, 3400)[: len(stretch) // STEP * STEP].reshape(-1, STEP).var(1)
    return np.mean(power > power.max() * gain(-2 * 25)) > 0.8


@cache
def _voices(data):
    """For each person of each clip who says enough, the stretches in which they alone speak, at one loudness."""
    voices = []
    for path in sorted((data / "ami/clips").glob("*.flac")):
        sound, speaking = read_conversation(path)
        for alone in (speaking & (speaking.sum(1, keepdims=True) == 1)).T:
            stretches = [sound[start:stop, 0] for start, stop in edges_of(alone) if stop - start > RATE // 2]
            stretches = [stretch for stretch in stretches if _is_fluent(stretch)]
            if sum(map(len, stretches)) > 3 * RATE:
                loudness = np.concatenate(stretches).std()
                voices.append([stretch / loudness for stretch in stretches])
    return voices


@cache
def _meetings(data):
    return [list(read_turns(path).values()) for path in sorted((data / "ami/meetings").glob("*.rttm"))]


def _timing(data, random, samples, overlap):
    """A stretch of a meeting in which two people do much of the talking."""
    while True:
        meeting = _meetings(data)[random.integers(len(_meetings(data)))]
        people = [meeting[person] for person in random.permutation(len(meeting))[:2]]
        speaking = speaking_in(people, samples, random.uniform(60, 900))
        steps = speaking[::STEP]
        if steps.mean(0).min() > 0.15 and steps.any(1).mean() > 0.6 and steps.all(1).mean() >= overlap:
            return speaking


def _say(voice, speaking, random):
    sound = np.zeros(len(speaking))
    for start, stop in edges_of(speaking):
        said = np.concatenate([voice[number] for number in random.integers(len(voice), size=40)])[: stop - start]
        sound[start : start + len(said)] = said * gain(random.uniform(-5, 3))
    return sound


def gain(decibels):
    return 10 ** (decibels / 20)


def _band(sound, low, high):
    return sosfilt(butter(2, (low, high), "bandpass", fs=RATE, output="sos"), sound)


def _through_a_room(sound, seconds, random):
    """It arrives so much later, with a reverberation that may be louder than the direct sound."""
    time = np.arange(RATE // 2) / RATE
    response = random.standard_normal(len(time)) * gain(-60 * time / random.uniform(0.2, 0.7))
    response *= gain(random.uniform(-8, 10)) / np.linalg.norm(response)
    response[0] = 1
    response = np.pad(response / np.linalg.norm(response), (round(seconds * RATE), 0))
    return _band(fftconvolve(sound, response)[: len(sound)], random.uniform(80, 400), random.uniform(3000, 7000))


def _noise(samples, random):
    noise = _band(random.standard_normal(samples), 30, random.uniform(500, 7000))
    return noise / noise.std()


def _breaths(silent, random):
    loudness = np.zeros(len(silent))
    for start in random.integers(len(silent) - RATE, size=len(silent) // (5 * RATE)):
        loudness[start : start + RATE // 2] = np.hanning(RATE // 2) * gain(random.uniform(-25, -5))
    return _noise(len(silent), random) * loudness * silent


def as_telephone(sound):
    return resample_poly(resample_poly(sound, 1, 2), 2, 1).astype(np.float32)


def simulate(data, kind, seed, seconds=12):
    """One conversation of one of the `KINDS`. The seed also decides its gains, noise, bandwidth and mutes."""
    random = np.random.default_rng([KINDS.index(kind), seed])
    samples = seconds * RATE
    speaking = _timing(data, random, samples, overlap=0.1 * (seed % 2))
    voices = [_voices(data)[number] for number in random.permutation(len(_voices(data)))[:3]]
    own = [_say(voice, turns, random) for voice, turns in zip(voices[:2], speaking.T, strict=True)]
    bystander = np.zeros(samples)  # who has no microphone, and no label
    if kind == "headsets":
        bystander = _say(voices[2], _timing(data, random, samples, 0)[:, 0], random) * gain(random.uniform(-40, -22))
    noise_db = random.uniform(-50, -22)
    channels = []
    for person in (0, 1):
        if kind == "assistant" and person == 0:
            channels.append(own[0])
            continue
        other = own[1 - person]
        leak = {
            "call": 0,
            "headsets": _through_a_room(other, random.uniform(0.002, 0.008), random) * gain(random.uniform(-35, -15)),
            "close": _through_a_room(other, random.uniform(0.001, 0.004), random) * gain(random.uniform(-15, -8)),
            "mixed in": other * gain(random.uniform(-25, -10)),
            "echo": _through_a_room(other, random.uniform(0.05, 0.45), random) * gain(random.uniform(-25, -8)),
            "assistant": _through_a_room(other, random.uniform(0.02, 0.3), random) * gain(random.uniform(-25, 0)),
        }[kind]
        noise = _noise(samples, random) * gain(noise_db + random.uniform(-6, 6))
        noise += _through_a_room(bystander, random.uniform(0.002, 0.008), random)
        channels.append(own[person] + leak + noise + _breaths(~speaking[:, person], random))
    sound = np.column_stack(channels) * gain(random.uniform(-45, -22) + random.uniform(-10, 10, 2))
    if random.random() < 0.2:
        start = random.integers(samples)
        muted = np.s_[start : start + 3 * RATE, 1]
        sound[muted] = 0
        speaking[muted] = False
    if random.random() < 0.4:
        sound = as_telephone(sound)
    return Conversation(quantised(sound), speaking)


def quantised(sound):
    """As a 16-bit file would hold it."""
    return (np.round(sound.clip(-1, 1) * 32768) / 32768).astype(np.float32)


CHANGES = {
    "as recorded": lambda sound: sound,
    "at 8 kHz": as_telephone,
    "30 dB quieter": lambda sound: sound * np.float32(gain(-30)),
    "30 dB quieter, in 16 bits": lambda sound: quantised(sound * gain(-30)),
    "15 dB louder": lambda sound: quantised(sound * gain(15)),
    "the first 20 dB quieter": lambda sound: quantised(sound * [gain(-20), 1]),
    "the second 20 dB quieter": lambda sound: quantised(sound * [1, gain(-20)]),
}


def headsets(data):
    return [read_conversation(path) for path in sorted((data / "ami/headsets").glob("*.flac"))]


def read_folder(data, name):
    """One of the test folders that has a talk.flac and a truth.csv."""
    sound = read_sound(data / "folders" / name / "raw/talk.flac")
    table = np.loadtxt(data / "folders" / name / "truth.csv", delimiter=",", skiprows=1)
    return Conversation(sound, speaking_in([table[table[:, 0] == person, 1:] for person in (1, 2)], len(sound)))


def missed_and_leaked(rows, shares):
    """The share of labelled speech that the rows lack, and what they give a silent side while the other speaks."""
    listening = (shares == 0) & (shares[:, ::-1] > 0)
    return 1 - rows[shares == 1].mean(), rows[listening].mean() if listening.any() else np.nan
