"""A user's head with a loss and a state of its own gives its offline scores live and in `predict`."""

import numpy as np
import torch

import heads
from tests.support.commands import extract, fit
from tests.support.media_files import rttm_line, write_text, write_wav


def loudness(samples):
    return np.array([samples[-3200:].std(), samples.std()])


class Remembering(heads.Head):
    reads = ("audio",)

    def __init__(self, shapes):
        super().__init__()
        self.lstm, self.out, self.extra = (
            torch.nn.LSTM(2, 8, batch_first=True),
            torch.nn.Linear(8, 30),
            torch.nn.Linear(8, 2),
        )

    def forward(self, batch):
        hidden = self.carry(self.lstm, 20 * batch["audio"])
        return self.out(hidden).view(-1, 10, 3), self.extra(hidden)

    def loss(self, output, batch):
        return super().loss(output, batch) + (output[1] - batch["future"].mean(1)).square().mean()


def sound(seed):
    random = np.random.default_rng(seed)
    levels = random.uniform(300, 9000, 35).repeat(3200)
    return (random.uniform(-1, 1, levels.shape) * levels).astype(np.int16)


def test_live_and_predict_give_the_run_s_scores_and_a_reset_empties_its_state():
    splits = ("test", "train", "dev")
    for seed, split in enumerate(splits):
        write_wav(f"{split}.wav", sound(seed), 16_000)
        write_text(f"{split}.rttm", rttm_line("me", 1, 1.5), rttm_line("a", 3, 1), rttm_line("me", 5, 1 + seed / 50))
    manifest = write_text(
        "m.csv", "audio,labels,wearer,split", *(f"{name}.wav,{name}.rttm,me,{name}" for name in splits)
    )
    cache = extract(manifest, "cache", streams=["audio"], audio_encoder=loudness)
    fitted = fit(cache, fusion=Remembering, recurrent=True, span=2, lr=3e-3)
    assert fitted.deployable and fitted.record.causality_checked
    offline = fitted.predictions(0)["p_wearer"].to_numpy()[:250].reshape(25, 10)
    assert np.abs(np.diff(offline, axis=0)).mean() > 1e-3

    code = {"fusion": Remembering, "audio_encoder": loudness}
    predicted = heads.predict(fitted.path, "test.wav", **code)
    np.testing.assert_allclose([decision.forecast[:, 1] for decision in predicted[:25]], offline, atol=2e-4)
    live = heads.Live(fitted.path, rate=16_000, **code)
    for start in (0, 100):
        live.reset(start)
        decisions = live.add_sound(sound(0)[: 25 * 3200], start)
        np.testing.assert_allclose([decision.forecast[:, 1] for decision in decisions], offline, atol=2e-4)
