"""A run on a noisy copy of the recordings stands beside the clean one, and says so."""

from pathlib import Path

import numpy as np
import pytest

import heads
from egocache import EgocacheError
from heads.runs.caveats import caveats
from tests.support.commands import fit, run
from tests.support.planted import talking, write_cache

SPLITS = {"a": "train", "b": "test", "c": "test"}
pytestmark = pytest.mark.usefixtures("narrow", "standard_fonts")


def planted(root, noise=0, splits=SPLITS, prefix="", cutoffs=300):
    recordings = {}
    for seed, (name, split) in enumerate(splits.items()):
        rows, speech = talking(seed, cutoffs)[0], talking(seed, 300)[1]
        rows["audio"] += noise * np.random.default_rng(9).standard_normal(rows["audio"].shape, np.float32)
        recordings[prefix + name] = split, rows, speech
    return write_cache(root, recordings, copies={name: f"{name} {noise}" for name in recordings})


@pytest.fixture
def clean():
    return fit(planted(Path("cache")), "clean", "audio", seeds=[0, 1], epochs=2, lr=3e-3, batch_size=16)


def test_compare_and_report_take_a_noisy_copy_and_say_so(clean):
    noisy = heads.evaluate(clean, planted(Path("noisy-cache"), 8), "noisy")
    comparison = heads.compare(clean, noisy)
    lost = noisy.metrics["mean_map"] - clean.metrics["mean_map"]
    assert lost < -1 and comparison.measures["mean_map"].difference == pytest.approx(lost, abs=0.01)
    assert "the runs' media differ" in comparison.warnings
    assert (
        'OTHER MEDIA: "noisy" was scored on other media than "clean"' in run("heads", "compare", "clean", "noisy").out
    )
    assert "was scored on other media than" in heads.write_report([clean, noisy], resamples=100).read_text()
    table = heads.write_table([clean, noisy], "table.md", names=["Ours", "In a cafe"]).read_text()
    assert "noisy" not in table and table.count("In a cafe") == 2  # the caption calls a run as its row does

    refitted = fit("noisy-cache", "refitted", "audio", epochs=1)
    assert "was fitted and scored on other media" in caveats([clean, refitted])[-1]
    assert "OTHER MEDIA" not in " ".join(caveats([noisy, refitted]))


def test_a_copy_of_another_length_is_refused(clean):
    longer = heads.evaluate(clean, planted(Path("longer-cache"), 1, cutoffs=305), "longer")
    with pytest.raises(EgocacheError, match="305 cutoffs in place of 300"):
        heads.compare(clean, longer)


def test_a_noisy_copy_of_a_training_recording_is_not_held_out(clean):
    renamed = planted(Path("renamed"), 8, dict.fromkeys(SPLITS, "test"), prefix="noisy-")
    assert heads.evaluate(clean, renamed, "leaky").record.evaluation.seen.trained_on == 1
    everything = heads.evaluate(clean, planted(Path("noisy-cache"), 8), "all", split="all")
    assert "not held out" in heads.compare(clean, everything).no_intervals
