"""What a forecaster needs to run the `voices` encoder on new media, when no cache has made it before."""

import itertools
import math
from contextlib import closing
from pathlib import Path

from egocache import plan
from egocache.backbones.interface import open_weights
from egocache.backbones.voices import NEEDED_BY
from egocache.features.identity import identify_streams
from egocache.media.audio import read_sound
from egocache.media.probe import probe_audio
from egocache.recordings import Dataset, align
from egocache.settings import Settings, by_model
from egocache.store.format import Stream
from egocache.voices.detector import Detector
from egocache.voices.silero import Silero

PATIENCE_SECONDS = 120  # a call may begin with an announcement on both of its channels
APART_STEPS = 15  # of speech that is clearly one side's


def voices_stream(sides: int) -> Stream:
    """The stream that `voices` makes of one channel, or with `sides=2`, of two or more."""
    (settings,) = by_model(Settings(audio_encoder="voices", channels=sides))
    return identify_streams(settings, Dataset("live", None), open_weights(settings))["audio"]


def is_one_microphone(path: str | Path, channel: tuple[int, ...], track: int | None = None) -> bool:
    """Whether these channels of a file hear every voice alike, as a camera's do, judged by its first two minutes."""
    audio = probe_audio(Path(path), track)
    if audio is None:
        return False
    duration, sources, _ = align(audio, None)
    seconds = min(float(duration), PATIENCE_SECONDS)
    detector = Detector(Silero(NEEDED_BY))
    apart = 0
    with closing(read_sound(sources, channel)) as blocks:
        for samples, _ in itertools.islice(blocks, math.ceil(seconds / plan.BLOCK_SECONDS)):
            wearer, others = detector(samples).T
            apart = 0 if detector.is_one_microphone else apart + (abs(wearer - others) > 0.5).sum()
            if apart >= APART_STEPS:
                return False
    return detector.is_one_microphone
