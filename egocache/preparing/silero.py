"""Silero VAD, which says of each 32-ms frame whether it holds anyone's voice."""

from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egocache.errors import EgocacheError
from egocache.plan import SAMPLE_RATE

MODEL = "silero_vad/data/silero_vad_16k_sequence.onnx"
FRAME = 512  # samples that Silero judges at a time
CONTEXT = 64  # earlier samples that it takes with them
STATE = (1, 1, 128)  # the shape of its LSTM's state
FRAME_SECONDS = FRAME / SAMPLE_RATE


class Silero:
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
        self.name = f"Silero VAD {package.version}"

    def chances(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """For each piece of one sound, in whole frames, the chance of a voice in each frame. It never looks ahead."""
        hidden = cell = np.zeros(STATE, np.float32)
        before = np.zeros(CONTEXT, np.float32)
        for piece in pieces:
            joined = np.concatenate([before, piece])
            before = joined[-CONTEXT:]
            frames = sliding_window_view(joined, CONTEXT + FRAME)[::FRAME]
            given = {"input": np.ascontiguousarray(frames), "h": hidden, "c": cell}
            chances, hidden, cell = self._session.run(["speech_probs", "hn", "cn"], given)
            yield chances
