"""`heads.Examples`, and the learning curve of a fit."""

import pickle
import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import egocache
import heads
from egocache import EgocacheError
from tests.support.commands import fit, run
from tests.support.planted import noise, speech_in_bins, write_cache


def test_items_worked_by_hand(tmp_path):
    rows, small = noise(np.random.default_rng(0), 4, grid=(2, 2)), noise(np.random.default_rng(1), 2)
    rows["audio_valid"][1] = False
    speech = speech_in_bins([0, 1, 2, 0])
    cache = write_cache(tmp_path / "cache", {"a": ("train", rows, speech), "b": ("test", small, speech[:1])})
    examples = heads.Examples(cache, reads=("audio",), split="train", history=0.6)
    item, audio = examples[2], rows["audio"].astype("f2")
    assert (len(examples), item["recording"], item["time"], examples[-1]["time"]) == (4, "a", 0.6, 0.8)
    np.testing.assert_array_equal(item["audio"], [audio[0], np.zeros(16), audio[2]])
    assert item["audio_valid"].tolist() == [True, False, True]
    assert examples[0]["targets"][:4].tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]
    assert examples[0]["targets_valid"].tolist() == [True] * 3 + [False] * 7
    features, classes = heads.Examples(cache, "audio").numpy(horizon=0.4)
    np.testing.assert_array_equal(features, [audio[0], np.zeros(16)])
    assert classes.tolist() == [[False, False, True], [True, False, False]]
    assert heads.Examples(cache, ["visual"], "test")[0]["visual_valid"].tolist() == [[True, True], [False, False]]


def test_workers_and_little_memory_give_the_same_rows(talks):
    def loaded(examples, workers):
        chosen = range(0, len(examples), 37)
        return list(torch.utils.data.DataLoader(examples, batch_size=16, sampler=chosen, num_workers=workers))

    options = {"reads": ("global", "visual", "person"), "split": "test", "history": 1}
    whole, streamed = (
        heads.Examples(talks, **options),
        heads.Examples(egocache.open_cache(talks), **options, memory=0.001),
    )
    pickled = pickle.dumps(whole)
    assert streamed._feed.streamed and len(pickled) < 1000
    expected = loaded(whole, 0)
    for got in (loaded(whole, 2), loaded(streamed, 1), loaded(pickle.loads(pickled), 0)):
        assert [batch.pop("recording") for batch in got] == [batch["recording"] for batch in expected]
        torch.testing.assert_close(got, [{key: batch[key] for key in got[0]} for batch in expected], rtol=0, atol=0)


def test_a_probe_finds_the_planted_hint_and_not_the_noise(talks):
    found = {}
    for array in ("audio", "global"):
        (x, y), (test_x, test_y) = (heads.Examples(talks, [array], split).numpy() for split in ("train", "test"))
        found[array] = roc_auc_score(test_y[:, 1], LogisticRegression().fit(x, y[:, 1]).decision_function(test_x))
    assert found["audio"] > 0.75 > 0.6 > found["global"]


@pytest.mark.parametrize("options", [{"reads": ["sound"]}, {"split": "val"}, {"history": 0}, {"memory": 0}])
def test_bad_arguments_are_named(talks, options):
    with pytest.raises(EgocacheError, match=next(iter(options))):
        heads.Examples(talks, **{"reads": ["audio"]} | options)


def test_the_curve_holds_the_loss_and_the_dev_score_of_each_epoch(talks):
    class Constant(heads.Head):
        reads = ("audio",)

        def __init__(self, shapes):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, batch):
            return self.weight.expand(len(batch["audio"]), 10, 3)

    # Equal logits cost log 3 for a bin with one class, and sqrt 2 times that for one with two.
    classes = torch.stack(
        [item["targets"].sum(1) for split in ("train", "dev") for item in heads.Examples(talks, "audio", split)]
    )
    expected = np.log(3) * classes[classes > 0].sqrt().mean().item()
    assert fit(talks, fusion=Constant, epochs=2).learning_curve == [
        {"seed": 0, "fold": None, "epoch": epoch, "loss": pytest.approx(expected, 1e-3), "dev_mean_map": None}
        for epoch in (1, 2)
    ]
    heard, settings = [], heads.Settings(fusion="audio", eval="dev", seeds=(1, 2), epochs=3)
    fitted = heads.fit(talks, settings, callback=heard.append)
    assert heard == heads.open_run(fitted.path).learning_curve
    assert [(entry["epoch"], entry["seed"]) for entry in heard] == [(e, s) for e in (1, 2, 3) for s in (1, 2)]
    assert heard[-1]["dev_mean_map"] == pytest.approx(fitted.metrics["seeds"]["2"]["mean_map"], abs=0.02)
    assert heard[-1]["loss"] < heard[1]["loss"]
    printed = run("heads", "info", fitted.path).out
    last = (heard[4]["loss"] + heard[5]["loss"]) / 2
    assert re.search(rf"Training loss by epoch +1: [\d.]+ +2: [\d.]+ +3: {last:.4f}", printed)
    assert re.search(rf"Dev mean mAP by epoch .* 3: {fitted.metrics['mean_map']:.1f}", printed)
