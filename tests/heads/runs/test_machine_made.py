"""Runs on machine-made labels say so, and nothing ties a detected track to a speaker."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import heads
from egocache import EgocacheError, Inputs
from egocache.datasets.people import with_tracks
from heads.runs.caveats import caveats
from tests.support import planted
from tests.support.commands import fit, run
from tests.support.media_files import noise_frames, write_media, write_text
from tests.support.tampering import edit, reseal

pytestmark = pytest.mark.usefixtures("narrow")
MARK = 'MACHINE-MADE LABELS: speech was labelled by "a VAD"'


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """The same conversations, with true labels and boxes, and with machine-made ones."""
    folder, true = tmp_path_factory.mktemp("made"), planted._annotations
    recordings = {name: (name.rstrip("12"), *planted.talking(len(name), 300)) for name in ("train", "test", "test12")}

    def made(rows, speech):
        return with_tracks(replace(own := true(rows, speech), labels_by="a VAD"), own, "a tracker")

    given = planted.write_cache(folder / "given", recordings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planted, "_annotations", made)
        return given, planted.write_cache(folder / "made", recordings)


def test_every_result_says_that_labels_are_machine_made_and_what_is_left_out(caches, standard_fonts):
    given, made = caches
    fitted = run("heads", "fit", "--features", made, "--fusion", "sva", "--epochs", 1, "--out", "a", "--device", "cpu")
    assert MARK in fitted.out
    assert MARK not in " ".join(caveats([fit(given, "true", "audio", epochs=1)]))
    assert MARK in run("heads", "eval", "true", "--features", made, "--out", "b", "--device", "cpu").out
    assert MARK in run("heads", "compare", "a", "b", "--resamples", 100).out
    assert json.loads(run("heads", "info", "a", "--json").out)["labels_by"] == ["a VAD"]
    assert heads.open_run("a").metrics["labels_by"] == ["a VAD"]
    assert pq.read_schema("a/seed-0/predictions.parquet").metadata[b"labels_by"] == b'["a VAD"]'

    page = heads.write_report(["a"], "report.html", resamples=100).read_text()
    files = [path for path in Path("report-files").rglob("*.*") if path.suffix not in (".pdf", ".svg", ".json")]
    assert {path.suffix for path in files} >= {".csv", ".md", ".tex", ".eaf", ".TextGrid"}
    assert [path for path in files if len(text := path.read_text()) > 200 and "MACHINE-MADE" not in text] == []
    assert "MACHINE-MADE" in page
    assert "so they have rows of their own" in page
    errors = Path("report-files/errors-onsets.csv").read_text()
    assert "Speaker,unknown (detected tracks)" in errors
    assert "Visible people,2" in errors
    assert "of view" not in errors
    attention = Path("report-files/attention.md").read_text()
    assert "| a |" in attention and "not tied to speakers" in attention
    assert "| On people speaking" not in attention  # a column without a value is left out
    assert "leave out recordings with detected tracks" in attention


@pytest.mark.parametrize("options", [{"fusion": "tracks", "asd_weight": 1}, {"fusion": "privileged-per-person"}])
def test_what_must_know_who_is_speaking_is_refused_by_name(caches, options):
    given, made = caches
    name = "--asd-weight" if "asd_weight" in options else options["fusion"]
    for cache, joined in ((made, {}), (given, {"visual_from": made})):
        with pytest.raises(EgocacheError, match=f"not tied to speakers, and {name} must know"):
            fit(cache, **options, **joined)
    with pytest.raises(EgocacheError, match="can't be matched to their speech"):
        fit(made, **options, visual_from=given)


def test_a_head_that_learnt_who_speaks_can_be_scored_on_detected_tracks(caches):
    trained = fit(caches[0], fusion="tracks", asd_weight=1, epochs=1, history=1)
    scored = heads.evaluate(trained, caches[1], execution=heads.Execution(device="cpu"))
    assert np.isclose(scored.metrics["mean_map"], trained.metrics["mean_map"])
    assert any(each.startswith("DETECTED BOXES") and "a tracker" in each for each in caveats([scored]))


def test_a_study_refuses_before_it_extracts():
    row = {"video": write_media("v.mkv", noise_frames(1)), "labels": [(1, 0, 0.5)], "wearer": 1}
    row |= {"boxes": [(0, 1, 30, 2, 60, 30)], "boxes_by": "a tracker"}
    inputs = Inputs(recordings=[row | {"id": split, "split": split} for split in ("train", "test")])
    recipe = write_text("r.toml", "[arms.A]", 'backbone = "tiny"', 'fusion = "tracks"', "asd_weight = 1")
    with pytest.raises(EgocacheError, match=r"arm A: .* not tied to speakers, and --asd-weight"):
        heads.run_study(recipe, inputs, dry_run=True)


def test_a_stranger_s_text_stays_short_and_plain(caches):
    copy = shutil.copytree(fit(caches[1], fusion="prior").path, Path("copy"))
    edit(copy / "run.json", "labels_by", to=["\x1b[2J\n;=1+1\ud800" + "x" * 9999, *"yzzy", "zz"])
    reseal(copy)
    (said,) = (each for each in caveats([heads.open_run(copy)]) if "MACHINE" in each)
    assert said.isprintable()
    assert (";" in said, "and 1 more" in said, len(said) < 300) == (False, True, True)
    edit(copy / "run.json", "labels_by", to=[7])
    reseal(copy)
    with pytest.raises(EgocacheError, match="labels_by"):
        heads.open_run(copy)


def test_the_visibility_probe_needs_no_tie(caches):
    given, made = (fit(cache, fusion="privileged-visibility", epochs=1) for cache in caches)
    assert np.isclose(made.metrics["mean_map"], given.metrics["mean_map"])


def test_a_head_that_learnt_from_machine_made_labels_says_so_on_any_others(caches):
    scored = heads.evaluate(fit(caches[1], fusion="prior"), caches[0], execution=heads.Execution(device="cpu"))
    assert MARK in " ".join(caveats([scored]))
