"""Who spoke when, from a close microphone for each person: Silero VAD, then a rule against cross-talk.

Sound is read 16 s at a time. Only a level and a decision are kept for each frame of each microphone.
"""

import itertools
import math
import wave
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egocache.errors import EgocacheError
from egocache.media.audio import read_sound
from egocache.plan import BLOCK_SECONDS, SAMPLE_RATE
from egocache.recordings import AudioSource

MODEL = "silero_vad/data/silero_vad_16k_sequence.onnx"
RULE = 1  # raise it when the rule or its constants change
FRAME = 512  # samples that Silero judges at a time
CONTEXT = 64  # earlier samples that it takes with them
STATE = (1, 1, 128)  # the shape of its LSTM's state
FRAME_SECONDS = FRAME / SAMPLE_RATE
BLOCKS_AT_ONCE = 8  # they hold a whole number of frames
LOUDEST_DB = -26  # Silero misses quiet speech, so each microphone's loud frames are brought to this level
MARGIN_DB = 6  # by which a voice must exceed the cross-talk that is expected
RANGE_DB = 25  # a voice this far below a person's loud speech belongs to someone further off
TIE_DB = 4  # the most by which the louder microphone is favoured
APART_DB = 3  # microphones that differ by less hear everyone alike
SHORTEST_SPEECH = 0.1  # seconds, so 4 frames
LONGEST_PAUSE = 0.52  # seconds, so 16 frames


class Microphone(NamedTuple):
    person: str
    sources: tuple[AudioSource, ...]
    channel: int | None


class Labeller:
    """Runs the package's model file. Importing the package would import PyTorch, and set it to one thread."""

    def __init__(self) -> None:
        advice = "--labels needs Silero VAD 6.3 or later and onnxruntime. Run: pip install 'egocache[labels]'"
        try:
            import onnxruntime

            package = distribution("silero-vad")
        except ImportError:
            raise EgocacheError(advice) from None
        model = Path(str(package.locate_file(MODEL)))
        if not model.is_file():
            raise EgocacheError(advice)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        self.made_by = f"Silero VAD {package.version} and egocache's cross-talk rule {RULE}"

    def label(
        self, microphones: Sequence[Microphone], duration: Fraction, advance: Callable[[float], object]
    ) -> dict[str, list[tuple[float, float]]]:
        """Each person's speech, as starts and ends in seconds. `advance` gets each share of the work as it is done."""
        powers = []
        voiced = []
        for microphone in microphones:
            powers.append(np.concatenate([_power(piece) for piece in _pieces(microphone, duration)]))
            voiced.append(self._voiced(microphone, duration, powers[-1]))
            advance(1 / len(microphones))
        levels = _levels(powers)
        voices = np.stack(voiced)
        if _hear_alike(levels, voices):
            files = ", ".join(dict.fromkeys(str(microphone.sources[0].path) for microphone in microphones))
            raise EgocacheError(
                f"{files}: the microphones hear every voice about equally, as a camera's two channels do, so they "
                "can't tell who speaks. Bring a diariser's labels instead (docs/prepare.md)"
            )
        speaking = _without_cross_talk(levels, voices)
        people = [microphone.person for microphone in microphones]
        return {person: _spans(row, float(duration)) for person, row in zip(people, speaking, strict=True)}

    def _voiced(self, microphone: Microphone, duration: Fraction, power: np.ndarray) -> np.ndarray:
        if not power.any():
            return np.zeros(len(power), bool)
        loud_power = np.percentile(power[power > 0], 99.5)
        gain = np.float32(math.sqrt(10 ** (LOUDEST_DB / 10) / loud_power))
        hidden = cell = np.zeros(STATE, np.float32)
        before = np.zeros(CONTEXT, np.float32)
        voiced = []
        for piece in _pieces(microphone, duration):
            joined = np.concatenate([before, gain * piece])
            before = joined[-CONTEXT:]
            frames = sliding_window_view(joined, CONTEXT + FRAME)[::FRAME]
            given = {"input": np.ascontiguousarray(frames), "h": hidden, "c": cell}
            chances, hidden, cell = self._session.run(["speech_probs", "hn", "cn"], given)
            voiced.append(chances > 0.5)
        return np.concatenate(voiced)


def write_mix(path: Path, microphones: Sequence[Microphone], duration: Fraction) -> None:
    """Write the microphones' mean as a WAV file, for a recording that has no other sound."""
    left = math.ceil(duration * SAMPLE_RATE)
    with path.open("wb") as file, wave.open(file, "wb") as mix:
        mix.setparams((1, 2, SAMPLE_RATE, left, "NONE", ""))
        sounds = [_pieces(microphone, duration) for microphone in microphones]
        for pieces in zip(*sounds, strict=True):
            samples = np.mean(pieces, axis=0)[:left]
            mix.writeframes((samples.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
            left -= len(samples)


def _pieces(microphone: Microphone, duration: Fraction) -> Iterator[np.ndarray]:
    """The microphone's sound on the recording's clock, in whole frames."""
    left = math.ceil(duration * SAMPLE_RATE / FRAME) * FRAME
    with closing(read_sound(microphone.sources, microphone.channel)) as blocks:
        for _ in range(math.ceil(duration / (BLOCKS_AT_ONCE * BLOCK_SECONDS))):
            piece = np.concatenate([samples for samples, _ in itertools.islice(blocks, BLOCKS_AT_ONCE)])[:left]
            left -= len(piece)
            yield piece


def _power(samples: np.ndarray) -> np.ndarray:
    return samples.reshape(-1, FRAME).var(axis=1)  # unlike the mean square, it ignores a recorder's constant offset


def _levels(powers: Sequence[np.ndarray]) -> np.ndarray:
    """Each frame's level in dB over its microphone's own noise, which takes the gains out."""
    noise = np.array([[_noise(power)] for power in powers], np.float32)
    smooth = np.stack([sliding_window_view(np.pad(power, 1, "edge"), 3).mean(axis=1) for power in powers])
    # A microphone that holds only a fainter copy of another would tie with it, so a little of the gain is left in.
    handicap = np.minimum(10 * np.log10(noise.max() / noise), TIE_DB)
    return 10 * np.log10(np.maximum(smooth / noise, 1)) - handicap


def _noise(power: np.ndarray) -> float:
    return float(np.percentile(power[power > 0], 5)) if power.any() else 1e-20


def _hear_alike(levels: np.ndarray, voiced: np.ndarray) -> bool:
    second, first = np.sort(levels[:, voiced.any(axis=0)], axis=0)[-2:]
    return len(first) * FRAME_SECONDS > 1 and bool(np.percentile(first - second, 90) < APART_DB)


def _without_cross_talk(levels: np.ndarray, voiced: np.ndarray) -> np.ndarray:
    """Of the voiced frames [microphones, frames], those that are louder than anyone else's voice can explain."""
    speaking = voiced.copy()
    loudest = levels.argmax(axis=0)
    for person, level in enumerate(levels):
        leading = voiced[person] & (loudest == person)
        if not leading.any():
            speaking[person] = False
            continue
        # How much fainter this person's voice usually is in each microphone.
        leak = np.median(levels[:, leading] - level[leading], axis=1, keepdims=True)
        unexplained = levels > level + np.minimum(leak + MARGIN_DB, leak / 2)
        unexplained[person] = level > np.percentile(level[leading], 90) - RANGE_DB
        speaking &= unexplained
    return speaking


def _spans(speaking: np.ndarray, duration: float) -> list[tuple[float, float]]:
    """Blips are dropped first, so that bridging can't join them into speech."""
    spans: list[tuple[float, float]] = []
    edges = np.flatnonzero(np.diff(speaking, prepend=False, append=False)) * FRAME_SECONDS
    for start, end in edges.clip(max=duration).reshape(-1, 2).tolist():
        if end - start < SHORTEST_SPEECH:
            continue
        if spans and start - spans[-1][1] <= LONGEST_PAUSE:
            start, _ = spans.pop()
        spans.append((start, end))
    return spans
