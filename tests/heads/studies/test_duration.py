"""A study's estimate of time, against cases worked by hand with round rates."""

import json
import shutil
from pathlib import Path

import pytest

import heads
from egocache import Inputs
from heads.fusions import FUSIONS
from heads.studies import rates
from heads.studies.duration import describe_estimate
from heads.studies.rates import FitRate
from tests.support.commands import run

# The sample has 15 blocks. Of its 150 cutoffs, 90 are in train, 30 in dev and 30 in test.
# With these rates a block takes whole seconds: `global` takes 2 s and 1 s for each second of its context, each further
# context adds (24 - 14) / 5 = 2 s, and the local streams add 11 - 10 = 1 s.
ROUND = {
    "BLOCK_MS": {"qwen3b": 11_000, "qwen7b": 22_000},
    "CONTEXT_MS": {seconds: 1000 * (2 + seconds) for seconds in range(2, 13, 2)},
    "ALL_CONTEXTS_MS": 24_000,
    "TOWERS_MS": 2000,
    "DECODING_MS": 3000,
    "ENCODER_MS": {"wav2vec2": 500},
    "TUNING_MS": {"qwen3b": 50_000},
    "START_UP_SECONDS": 100,
    "FIT_TRAINING_ROWS": 60,
    "FIT_SCORED_ROWS": 15,
    "FIT_EPOCHS": 4,
    "FITS": {"vectors": FitRate(5, 3), "people": FitRate(10, 7)},
    "FIT_HISTORY": {"people": 8},
    "REPORT_SECONDS": 1,
}
G = '[arms."G {context}"]\nfusion = "global"\n'
A = '[arms.A]\nfusion = "audio"\n'


@pytest.fixture
def round_rates(monkeypatch):
    for name, value in ROUND.items():
        monkeypatch.setattr(rates, name, value)


@pytest.fixture
def estimate(sample, round_rates):
    def of(text, dry_run=True, plain=False, **options):
        Path("r.toml").write_text("[defaults]\nseeds = [0]\n" + text)
        inputs = None if "features" in options else Inputs(dataset="easycom", root=sample)
        execution = heads.Execution(device="cpu", plain=plain, audit=False, progress=False)
        return heads.run_study("r.toml", inputs, execution=execution, dry_run=dry_run, **options).estimate

    return of


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (G + "context = 5", 100 + 15 * 7),
        (G + "context = [2, 4, 12]", 100 + 15 * (14 + 2 + 2)),  # apart they would take 300 + 15 * 24
        (G + "context = 8\n" + A, 100 + 15 * 11),
        (A, 100 + 15 * 2),
        (G + "context = 2\n" + A + 'audio_encoder = "wav2vec2"', 100 + 15 * 4.5),  # it rides on the backbone's pass
        (G + 'context = 8\nbackbone = "qwen7b"\n' + A, 100 + 15 * 20 + 100 + 15 * 2),
        ('[arms.E]\nfusion = "egospeak-gru"\nmodality = "visual"', 100 + 15 * 3),  # decoding sets the pace
    ],
)
def test_extraction_follows_the_passes(estimate, text, seconds):
    assert estimate(text)["parts"]["features"] == pytest.approx(seconds)


def test_a_whole_study_by_hand(estimate):
    found = estimate(
        """
        [arms.G]
        fusion = "global"
        seeds = [0, 1, 2]
        [arms.T]
        fusion = "tracks"
        epochs = 8
        calibrate = true
        [arms.C]
        of = "T"
        counterfactual = "remove"
        [arms.L]
        of = "G"
        lora = true
        epochs = 2
        """
    )
    parts = {
        "features": 100 + 15 * 11,
        "fits": (5 * 150 / 75 + 3 * 3 * 120 / 60) + (10 * 150 / 75 + 7 * 2 * 90 / 60),
        "counterfactuals": 10 * 30 / 75,
        "tuning": (100 + 2 * 12 * 50) + (100 + 15 * 10) + 5 * 150 / 75,
        "report": (3 + 1 + 1 + 1) * 30 / 15,
    }
    assert found["parts"] == pytest.approx(parts)
    assert (found["seconds"], found["left_out"]) == (pytest.approx(1910), [])
    assert "it takes about 32 minutes: 4 minutes for the features, 69 seconds for" in describe_estimate(found)


def test_each_fold_is_trained(estimate):
    assert estimate(A + "folds = 2")["parts"]["fits"] == pytest.approx(5 * 120 / 75 + 3 * 2 * 60 / 60)


@pytest.mark.usefixtures("narrow", "standard_fonts")
def test_finished_work_costs_nothing(estimate, small_encoders):
    text, cache = A + 'audio_encoder = "wav2vec2"\nepochs = 1', Path("caches/easycom-wav2vec2")
    weights = {"wav2vec2": small_encoders["wav2vec2"]}
    assert estimate(text, dry_run=False, weights=weights)["parts"]["features"] == 100 + 15 * 0.5
    found = estimate(text, weights=weights)
    assert found["seconds"] == found["parts"]["report"] == 2
    assert estimate(text, features=cache, out="studies/easycom-r")["seconds"] == 2

    shutil.rmtree(next(cache.glob("recordings/session-01*")))
    assert estimate(text, weights=weights)["parts"]["features"] == 100 + 3 * 0.5


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        (A + 'backbone = "tiny"', "running tiny"),
        (A + 'audio_encoder = "whisper"', "running whisper"),
        (A + 'audio_encoder = "mine.py:loud"', "running mine.py:loud"),
        (A + 'dtype = "float32"', "running qwen3b with float32"),
        (G + "context = 8\nframe_tokens = 8", "running qwen3b with another frame_tokens"),
    ],
)
def test_what_has_no_rate_is_named_and_not_guessed(estimate, text, left_out):
    Path("mine.py").write_text("def loud(sound):\n    return abs(sound).max(keepdims=True)\n")
    found = estimate(text, allow_code=True)
    assert (found["parts"]["features"], found["left_out"]) == (0, [left_out])
    assert describe_estimate(found).startswith(f"We have no measured rate for {left_out}.")


def test_plain_kernels_and_a_head_without_a_rate_are_left_out(estimate):
    found = estimate('[arms.S]\nfusion = "sva"', plain=True)
    assert (found["seconds"], found["left_out"]) == (2, ["running qwen3b with --plain", "the sva head"])


def test_a_history_longer_than_the_measured_one_is_left_out(estimate):
    assert estimate('[arms.T]\nfusion = "tracks"\nhistory = 8.5')["left_out"] == ["the tracks head"]


def test_the_paper_s_estimate_adds_up_its_two_passes(sample):
    found = json.loads(run("heads", "study", "paper", "--root", sample, "--dry-run", "--json").out)["estimate"]
    block_ms = 1000 * (found["parts"]["features"] - 2 * rates.START_UP_SECONDS) / 15
    six_contexts, commit, local, encoders, of_the_7b = 62.0, (62.0 - 34.9) / 5, 28.8 - 27.1, 12.2, 46.1 * 27.1 / 28.8
    assert found["left_out"] == ["the egospeak-gru head"]
    assert block_ms == pytest.approx(six_contexts + commit + local + encoders + of_the_7b)


def test_the_command_prints_the_estimate_with_the_real_rates(sample):
    assert rates.FITS.keys() <= {row.timed_as for row in FUSIONS.values()}
    command = "heads", "study", "matched", "--root", sample, "--dry-run"
    found = json.loads(run(*command, "--json").out)["estimate"]
    assert (found["machine"], found["left_out"]) == (rates.MACHINE, [])
    block_ms = 1000 * (found["parts"]["features"] - rates.START_UP_SECONDS) / 15
    assert block_ms == pytest.approx(rates.ALL_CONTEXTS_MS, rel=0.1)
    assert describe_estimate(found) in run(*command).out
