"""A run on an encoder with state, a longer window or two channels gives its offline scores live and in `predict`."""

from pathlib import Path

import numpy as np
import pytest

import heads
from egocache import Inputs
from tests.support.commands import extract, fit
from tests.support.media_files import rttm_line, write_text, write_wav

MINE = """import numpy as np

class Fading:
    level = 0
    def __call__(self, samples):
        self.level = 0.9 * self.level + abs(samples).mean(0)
        return np.hstack([self.level, samples.std(0)])

def levels(samples):
    return np.hstack([samples.std(0), samples[:3200].std(0)])
"""
CASES = {
    "state": ({"audio_encoder": "mine.py:Fading"}, None),
    "state on two channels": ({"audio_encoder": "mine.py:Fading"}, (2, 1)),
    "a window on two channels": ({"audio_encoder": "mine.py:levels", "audio_window": 3}, (2, 1)),
}


def sound(seed):
    random = np.random.default_rng(seed)
    loudness = random.uniform(300, 9000, (35, 2)).repeat(3200, 0)
    return (random.uniform(-1, 1, loudness.shape) * loudness).astype(np.int16)


@pytest.mark.parametrize(("options", "channel"), CASES.values(), ids=CASES)
def test_live_and_predict_give_the_run_s_scores(options, channel, narrow):
    Path("mine.py").write_text(MINE)
    for seed, split in enumerate(("test", "train", "dev")):
        write_wav(f"{split}.wav", sound(seed), 16_000)
        write_text(f"{split}.rttm", rttm_line("me", 1, 1.5), rttm_line("a", 3, 1), rttm_line("me", 5, 1 + seed / 50))
    rows = (f"{split}.wav,{split}.rttm,me,{split}" for split in ("test", "train", "dev"))
    inputs = Inputs(manifest=write_text("m.csv", "audio,labels,wearer,split", *rows), channel=channel)
    fitted = fit(extract(inputs, "cache", context=2, streams=["global", "audio"], **options), "run", lr=3e-3)
    offline = fitted.predictions(0)["p_wearer"].to_numpy()[:250].reshape(25, 10)
    assert np.abs(np.diff(offline, axis=0)).mean() > 1e-3

    encoder = options["audio_encoder"]
    predicted = heads.predict(fitted, "test.wav", audio_encoder=encoder)
    np.testing.assert_allclose([each.forecast[:, 1] for each in predicted[:25]], offline, atol=2e-4)

    # The language model falls behind for a while, and the encoder must still hear every step.
    live = heads.Live(fitted, rate=16_000, channels=2, audio_encoder=encoder)
    pieces = enumerate(np.split(sound(0)[: 25 * 3200], 40))
    decisions = [each for number, piece in pieces for each in live.add_sound(piece, skip=5 < number < 25)]
    scored = [round(5 * each.time) - 1 for each in decisions]
    assert 24 in scored and len(scored) < 20
    np.testing.assert_allclose([each.forecast[:, 1] for each in decisions], offline[scored], atol=2e-4)
