"""Silero VAD, which says of each 32-ms frame whether it holds anyone's voice."""

from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egocache.errors import EgocacheError
from egocache.plan import SAMPLE_RATE

FRAME = 512  # samples that Silero judges at a time
CONTEXT = 64  # earlier samples that it takes with them
STATE = (1, 1, 128)  # the shape of its LSTM's state
FRAME_SECONDS = FRAME / SAMPLE_RATE
LOUDEST_DB = -26  # Silero misses quiet speech, so a microphone's loud frames are first brought to this level


class Memory(NamedTuple):
    """What Silero remembers of one sound."""

    hidden: np.ndarray = np.zeros(STATE, np.float32)
    cell: np.ndarray = np.zeros(STATE, np.float32)


class Silero:
    """Runs the package's model file. Importing the package would import PyTorch, and set it to one thread."""

    model = "silero_vad/data/silero_vad_16k_sequence.onnx"

    def __init__(self, needed_by: str) -> None:
        advice = f"{needed_by} needs Silero VAD 6.3 and onnxruntime. Run: pip install 'egocache[labels]'"
        try:
            import onnxruntime

            package = distribution("silero-vad")
        except ImportError:
            raise EgocacheError(advice) from None
        self.file = Path(str(package.locate_file(self.model)))
        if not self.file.is_file():
            raise EgocacheError(advice)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(self.file), options, ["CPUExecutionProvider"])
        self.name = f"Silero VAD {package.version}"

    def chances(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """For each piece of one sound, in whole frames, the chance of a voice in each frame. It never looks ahead."""
        memory = Memory()
        before = np.zeros(CONTEXT, np.float32)
        for piece in pieces:
            joined = np.concatenate([before, piece])
            before = joined[-CONTEXT:]
            frames = sliding_window_view(joined, CONTEXT + FRAME)[::FRAME]
            chances, memory = self.judge(frames, memory)
            yield chances

    def judge(self, frames: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        """The chance of a voice in each of a sound's next frames, which are [frames, CONTEXT + FRAME]."""
        given = {"input": np.ascontiguousarray(frames, np.float32), "h": memory.hidden, "c": memory.cell}
        chances, hidden, cell = self._session.run(["speech_probs", "hn", "cn"], given)
        return chances, Memory(hidden, cell)


class StockSilero(Silero):
    """The file that the package itself runs, a frame at a time. The audit holds the faster one to it."""

    model = "silero_vad/data/silero_vad.onnx"

    def judge(self, frames: np.ndarray, memory: Memory) -> tuple[np.ndarray, Memory]:
        state = np.concatenate(memory)
        chances = []
        for frame in frames.astype(np.float32):
            given = {"input": frame[None], "state": state, "sr": np.array(SAMPLE_RATE, np.int64)}
            chance, state = self._session.run(None, given)
            chances.append(chance.item())
        return np.array(chances), Memory(state[:1], state[1:])
