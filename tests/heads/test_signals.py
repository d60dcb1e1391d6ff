"""Heads that read signals: through `--with`, through `reads`, and on new media."""

import inspect
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import egocache
import heads
from egocache import EgocacheError
from tests.support.commands import run
from tests.support.media_files import noise_wav, write_text
from tests.support.signal_files import write_table

SECONDS = 40
ON_CPU = heads.Execution(device="cpu", progress=False)
MARK = "NOT CHECKED FOR CAUSALITY: another program made the signals"


def loudness(samples):
    return np.array([abs(samples).mean()])


class Glance(heads.Head):
    reads = ("signals",)

    def __init__(self, shapes):
        super().__init__()
        self.linear = torch.nn.Linear(1, 30)

    def forward(self, batch):
        return self.linear(batch["signals"][:, 1:] * 100).view(-1, 10, 3)


def write_recording(folder, number):
    """The gaze tells who speaks in the next 0.2 s. It is tiny beside the pupil, which is noise past float16's range."""
    random = np.random.default_rng(number)
    speaks = random.integers(0, 2, 5 * SECONDS)
    starts = np.arange(len(speaks)) / 5 + number / 1000  # equal times would count as a leak
    turns = [("me" if mine else "you", start, start + 0.2) for mine, start in zip(speaks, starts, strict=True)]
    rows = zip(starts - 0.05, random.normal(2e5, 1e4, len(speaks)), (speaks - 0.5) / 100, strict=True)
    return {
        "audio": noise_wav(folder / f"{number}.wav", SECONDS, 8000, number),
        "labels": write_table(folder / f"{number}-labels.csv", "speaker,start,end", turns),
        "signals": write_table(folder / f"{number}.csv", "time,pupil,gaze", rows),
        "wearer": "me",
        "split": "test" if number == 2 else "train",
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    rows = [write_recording(folder, number) for number in range(3)]
    manifest = write_table(folder / "m.csv", ",".join(rows[0]), (row.values() for row in rows))
    inputs = egocache.Inputs(manifest=manifest)
    egocache.extract(inputs, egocache.Settings(audio_encoder=loudness), folder / "sound")
    egocache.extract(inputs, egocache.Settings(streams=["signals"]), folder / "gaze")
    settings = heads.Settings(fusion="audio", seeds=[0], epochs=6, lr=0.003)
    heads.fit(folder / "sound", settings, folder / "deaf", execution=ON_CPU)
    heads.fit(folder / "sound", settings, folder / "with", with_=[folder / "gaze"], execution=ON_CPU)
    return folder


def scored(fitted):
    """The wearer's score and target for the next 0.2 s, at each scored cutoff."""
    table = pq.read_table(Path(fitted, "seed-0/predictions.parquet"), filters=[("horizon", "<", 0.3)])
    return table["p_wearer"].to_numpy(), table["y_wearer"].to_numpy()


def accuracy(fitted):
    scores, targets = scored(fitted)
    return ((scores > 0.5) == targets).mean()


def test_a_head_learns_a_planted_signal_that_the_sound_lacks(folder):
    assert accuracy(folder / "deaf") < 0.65
    assert accuracy(folder / "with") > 0.95


def test_a_head_of_ones_own_reads_the_values_as_they_are_stored(folder):
    features, _ = heads.Examples(folder / "gaze", ["signals"], "test").numpy()
    stored = egocache.open_cache(folder / "gaze").recordings["2"].read("signals")
    np.testing.assert_array_equal(features, stored[:-1])
    heads.fit(folder / "gaze", heads.Settings(fusion=Glance, seeds=[0], epochs=8, lr=0.2), "own", execution=ON_CPU)
    assert accuracy("own") > 0.95
    decisions = heads.predict("own", folder / "2.wav", signals=folder / "2.csv", fusion=Glance, execution=ON_CPU)
    np.testing.assert_allclose([decision.forecast[0, 1] for decision in decisions[:-1]], scored("own")[0], atol=1e-5)


def test_the_run_is_marked_wherever_it_is_shown(folder, standard_fonts):
    marked = folder / "with"
    for command in (["info", marked], ["eval", marked], ["compare", folder / "deaf", marked]):
        shown = run("heads", *command).out
        assert MARK in shown
        assert "earlier release" not in shown
    assert "CAUSALITY" not in run("heads", "info", folder / "deaf").out
    assert run("heads", "report", marked, "--out", "report.html").status == 0
    assert "another program made the signals" in Path("report.html").read_text()


def test_predict_takes_the_runs_columns_from_any_table(folder):
    def predict(fitted="with", **options):
        return heads.predict(folder / fitted, folder / "2.wav", audio_encoder=loudness, execution=ON_CPU, **options)

    rows = np.loadtxt(folder / "2.csv", delimiter=",", skiprows=1)
    decisions = predict(signals=write_table("other.csv", "gaze,extra,pupil,time", rows[:, [2, 0, 1, 0]]))
    forecasts = [decision.forecast[0, 1] for decision in decisions[:-1]]
    np.testing.assert_allclose(forecasts, scored(folder / "with")[0], atol=1e-5)
    with pytest.raises(EgocacheError, match="has no numbers for pupil"):
        predict(signals=write_table("less.csv", "time,gaze", rows[:, [0, 2]]))
    with pytest.raises(EgocacheError, match="give this recording's table with --signals"):
        predict()
    with pytest.raises(EgocacheError, match="reads no signals"):
        predict("deaf", signals="other.csv")


def test_live_use_is_refused(folder):
    assert "live media has none" in run("heads", "live", folder / "with", folder / "2.wav").err
    with pytest.raises(EgocacheError, match="live media has none"):
        heads.Live(folder / "with")
    with pytest.raises(EgocacheError, match="can't be made live"):
        egocache.LiveFeatures(egocache.open_cache(folder / "gaze").streams)


def test_a_run_on_other_tables_is_another_run():
    recordings = [write_recording(Path(), number) for number in range(3)]
    settings = heads.Settings(fusion=Glance, seeds=[0], epochs=1)

    def extract_and_fit():
        egocache.extract(egocache.Inputs(recordings=recordings), egocache.Settings(streams=["signals"]), "cache")
        heads.fit("cache", settings, "run", execution=ON_CPU)

    extract_and_fit()
    write_text("0.csv", "time,pupil,gaze", "39,1,1")
    with pytest.raises(EgocacheError, match="signals that are read differ"):
        extract_and_fit()


@pytest.mark.parametrize("reads", [("signals",), ("signals", "audio")])
def test_a_study_extracts_the_signals_that_an_arm_reads(folder, reads, standard_fonts):
    source = ["import heads, numpy, torch", inspect.getsource(Glance).replace('("signals",)', repr(reads))]
    write_text("mine.py", *source, "def loud(samples): return numpy.array([abs(samples).mean()])")
    arm = ['fusion = "mine.py:Glance"', "seeds = [0]", "epochs = 1"]
    if "audio" in reads:
        arm.append('audio_encoder = "mine.py:loud"')
    write_text("recipe.toml", 'title = "Gaze"', "[arms.rule]", 'fusion = "prior"', "[arms.gaze]", *arm)
    plan = heads.run_study("recipe.toml", egocache.Inputs(manifest=folder / "m.csv"), allow_code=True, dry_run=True)
    assert [task.name for task in plan.tasks[1:]] == ["rule", "gaze"]  # one cache, so no backbone for the rule
    for _ in range(2):  # the second time finds the cache
        result = run("heads", "study", "recipe.toml", "--manifest", folder / "m.csv", "--out", "study", "--allow-code")
        assert result.status == 0, result.err
    assert "another program made the signals" in Path("study/report.html").read_text()
