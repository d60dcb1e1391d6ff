"""The run `timing` that comes with the package, and timing heads on the voices stream."""

import json
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import egocache
import heads
from egocache import EgocacheError
from heads.labels.castings import recording_of
from heads.runs.caveats import caveats
from heads.runs.folder import SHIPPED
from heads.studies.recipe import read_recipe
from tests.support.commands import run
from tests.support.paths import CHECKOUT
from tests.support.timing_scores import both_ways, runs_on_clips

ON_CPU = heads.Execution(device="cpu", progress=False)
VOICES = egocache.Settings(audio_encoder="voices")
LABELS = egocache.Settings(labels_only=True)
FIGURES = {"held": 57.2, "detector": 61.9, "labels": 66.4}


def extract(recordings, settings, path):
    egocache.extract(egocache.Inputs(recordings=recordings), settings, path, execution=egocache.Execution(audit=False))
    return path


def scores(scored, recording):
    table = scored.predictions(0).to_pydict()
    columns = np.array([table[name] for name in ("p_wearer", "p_others", "y_wearer", "y_others")])
    return columns[:, np.array(table["recording"]) == recording]


@pytest.fixture(scope="module")
def clips(data):
    pytest.importorskip("silero_vad")
    return sorted((data / "ami/headsets").glob("*.flac"))


@pytest.fixture(scope="module")
def rows(clips):
    return both_ways(clips[:1], "train") + both_ways(clips[1:2], "test")


@pytest.fixture(scope="module")
def voices(rows, tmp_path_factory):
    return extract(rows, VOICES, tmp_path_factory.mktemp("timing") / "m-voices")


def test_it_is_small_and_says_what_it_is():
    assert sum(path.stat().st_size for path in SHIPPED["timing"].rglob("*")) < 3e6
    shown = run("heads", "info", "timing").out
    assert all(word in shown for word in ("Carletta", "CC BY 4.0", "neither words nor tone", "Figures", "Mean mAP"))
    assert "AP" in run("heads", "eval", "timing").out


def test_a_folder_of_that_name_wins():
    assert heads.open_run("timing").path == SHIPPED["timing"]
    shutil.copytree(SHIPPED["timing"], "timing")
    assert heads.open_run("timing").path == Path("timing")


@pytest.mark.parametrize(
    "use",
    [
        lambda: heads.open_run("timing").predictions(0),
        lambda: heads.compare("timing", "timing"),
        lambda: heads.write_report(["timing"], "report.html"),
    ],
)
def test_what_needs_its_predictions_says_how_to_get_them(use):
    with pytest.raises(EgocacheError, match=r"without its predictions.*`heads eval timing --features CACHE`"):
        use()


def test_it_has_the_settings_of_its_recipe_and_learnt_from_train_alone():
    """`test_recipes.py` runs the recipe."""
    shipped = heads.open_run("timing")
    _, arm = read_recipe("shipped-timing", {}).arms
    assert asdict(shipped.settings) == asdict(arm.settings)
    for names, split in ((shipped.record.trained_on, "train"), (shipped.record.calibrated_on, "dev")):
        assert {shipped.record.recordings[name]["split"] for name in names} == {split}
    assert not any("EN2002" in name for name in [*shipped.record.trained_on, *shipped.record.calibrated_on])


def test_a_meeting_that_it_learnt_from_counts_as_seen_under_any_name(data):
    meeting = recording_of(heads.open_run("timing").record.trained_on[0])
    with tarfile.open(data / "ami/diarization-setup.tar.gz") as archive:
        name = next(name for name in archive.getnames() if name.endswith(f"only_words/rttms/train/{meeting}.rttm"))
        Path("lunch.rttm").write_bytes(archive.extractfile(name).read().replace(meeting.encode(), b"lunch"))
    recordings = [
        {"id": "lunch", "length": 5500, "labels": "lunch.rttm", "split": "test"},
        {"id": "tea", "length": 9, "labels": [("me", 1, 2)]},
    ]
    settings = heads.Settings(fusion="timing", recurrent=True, wearer="each")
    with pytest.raises(EgocacheError, match=r"its training data has .* lunch"):
        heads.fit(extract(recordings, LABELS, "cache"), settings, init="timing", execution=ON_CPU)


def test_on_real_headsets_it_gives_the_figures_that_we_state(clips, tmp_path):
    runs = runs_on_clips("timing", clips, tmp_path)
    found = {name: scored.metrics["mean_map"] for name, scored in runs.items()}
    assert found == pytest.approx(FIGURES, abs=0.15)
    stated = [heads.run_info("timing")["about"]["Figures"], (CHECKOUT / "docs/timing.md").read_text()]
    assert all(str(figure) in text for figure in FIGURES.values() for text in stated)
    assert runs["detector"].deployable
    assert not runs["labels"].deployable
    assert not caveats([runs["detector"]])


def test_it_can_be_scored_and_trained_further_on_voices_and_nothing_is_written_beside_it(voices):
    before = {path: path.stat().st_mtime_ns for path in SHIPPED["timing"].parent.rglob("*")}
    scored = json.loads(run("heads", "eval", "timing", "--features", voices, "--json").out)
    command = ["fit", "--features", voices, "--fusion", "timing", "--recurrent", "--init", "timing", "--json"]
    fitted = json.loads(run("heads", *command).out)
    assert scored["deployable"]
    assert fitted["deployable"]
    assert fitted["scores"]["mean_map"]["mean"] == pytest.approx(scored["scores"]["mean_map"]["mean"], abs=5)
    assert before == {path: path.stat().st_mtime_ns for path in SHIPPED["timing"].parent.rglob("*")}


class Latest(heads.Head):
    reads = ("timing",)

    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(2, 30)

    def forward(self, batch):
        return self.layer(batch["timing"]).unflatten(1, (10, 3))


@pytest.mark.parametrize("fusion", ["timing", Latest])
def test_a_head_on_voices_reads_no_labels(rows, voices, fusion):
    fitted = heads.fit(voices, heads.Settings(fusion=fusion, seeds=[0], epochs=1), execution=ON_CPU)
    assert heads.open_run(fitted.path).deployable
    mislabelled = [row | {"labels": [("1", 0, 1), ("2", 2, 3)]} for row in rows[2:3]]
    again = heads.evaluate(fitted, extract(mislabelled, VOICES, "mislabelled"), execution=ON_CPU)
    on_labels = heads.evaluate(fitted, extract(rows, LABELS, "labels"), execution=ON_CPU)
    first, second, third = (scores(scored, rows[2]["id"])[:2] for scored in (fitted, again, on_labels))
    assert np.allclose(first, second, atol=1e-6)
    assert not np.allclose(first, third, atol=1e-3)
    assert not on_labels.deployable


def test_each_wearer_of_a_pair_gets_their_own_side(rows, voices):
    labelled = heads.evaluate("timing", voices, execution=ON_CPU)
    each = heads.evaluate("timing", voices, wearer="each", execution=ON_CPU)
    as_recorded = [scores(labelled, row["id"]) for row in rows[2:]]
    for number in (0, 1):
        cast = scores(each, f"{rows[2]['id']}/wearer-{number}")
        (same_wearer,) = (found for found in as_recorded if np.array_equal(found[2:], cast[2:]))
        assert np.abs(cast[:2] - same_wearer[:2]).mean() < 0.02


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [("1", 0, 1), ("2", 2, 3), ("3", 4, 5)]}, "tells only its own wearer from all the others"),
        ({"wearer": None}, "nothing says whose voice its first channel holds"),
    ],
)
def test_a_wearer_who_has_no_side_is_refused(rows, change, cause):
    with pytest.raises(EgocacheError, match=cause):
        heads.evaluate("timing", extract([rows[2] | change], VOICES, "cache"), wearer="each", execution=ON_CPU)


def test_other_channels_are_no_other_inputs(rows):
    cache = extract([rows[0], rows[2]], VOICES, "first")
    fitted = heads.fit(cache, heads.Settings(fusion="timing", seeds=[0], epochs=1), execution=ON_CPU)
    assert not caveats([heads.evaluate(fitted, extract(rows[3:], VOICES, "second"), execution=ON_CPU)])


def test_one_channel_is_scored_with_a_warning(rows):
    scored = heads.evaluate("timing", extract([rows[2] | {"channel": 1}], VOICES, "cache"), execution=ON_CPU)
    assert "ONE CHANNEL" in " ".join(caveats([scored]))


def test_errors_can_be_simulated_only_for_labels_beside_the_voices(voices):
    settings = heads.Settings(fusion="timing", seeds=[0], epochs=1, detector_errors=True)
    with pytest.raises(EgocacheError, match="--detector-errors acts on labels"):
        heads.fit(voices, settings, execution=ON_CPU)
    more = extract([{"id": "tea", "length": 9, "labels": [("me", 1, 2)], "wearer": "me"}], LABELS, "more")
    assert heads.fit(voices, settings, also=more, execution=ON_CPU).deployable


@pytest.mark.usefixtures("standard_fonts")
def test_a_study_can_have_it_as_a_control(rows):
    arm = 'fusion = "timing"\naudio_encoder = "voices"\nrecurrent = true\ninit = "timing"\nepochs = 1\nseeds = [0]\n'
    Path("mine.toml").write_text(f"[arms.Timing]\n{arm}")
    done = heads.run_study("mine.toml", egocache.Inputs(recordings=rows), execution=ON_CPU)
    assert done.runs["Timing"].deployable
    with pytest.raises(EgocacheError, match="has no audio stream"):
        heads.run_study("mine.toml", features=extract(rows, LABELS, "labels"), execution=ON_CPU)
