"""`--wearer each`, held against manifests that name each wearer in turn."""

import copy
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs, Speech
from heads.batches.corpus import open_corpus
from heads.batches.paths import CachePaths
from heads.labels.castings import SAME_FEATURES, castings, recording_of
from heads.runs.caveats import caveats
from heads.runs.record import as_json
from tests.support.ami_files import MEETINGS, SECONDS, SPEAKERS, add_sound, write_ami
from tests.support.commands import fit, run
from tests.support.media_files import rttm_line, write_text

LABELS_ONLY = egocache.Settings(labels_only=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return write_ami(tmp_path_factory.mktemp("ami"))


@pytest.fixture(scope="module")
def cache(clone):
    return egocache.extract(Inputs(dataset="ami", root=clone), LABELS_ONLY, clone / "cache").cache


@pytest.fixture(scope="module")
def persistence(cache, clone):
    return fit(cache, clone / "run", "persistence", wearer="each", calibrate=True)


def test_castings_skip_the_unknown_and_the_unheard_and_ignore_how_people_are_numbered():
    speech = [Speech(-1, 0, 1), Speech(4, 2, 3), Speech(1, 4, 5), Speech(4, 6, 7)]
    unheard = [Speech(5, -9, 0), Speech(6, 3, 3), Speech(7, 200_000, 300_000)]
    assert castings("a", speech + unheard, 1, None, "each") == {"a/wearer-0": 4, "a/wearer-1": 1}
    assert list(castings("a", speech + unheard, 2, 0, "each").values()) == [4, 1, 7, 0]
    assert castings("a", speech, 1, 1, "labelled") == {"a": 1}
    assert recording_of("a/wearer-1") == recording_of("a") == "a"


def test_it_equals_a_manifest_with_a_row_for_each_wearer(clone, persistence):
    rows = [
        {"id": f"{name}-{who}", "length": SECONDS, "wearer": who, "split": split, "group": name[:-1]}
        | {"labels": clone / f"only_words/rttms/{split}/{name}.rttm"}
        for name, split in MEETINGS.items()
        for who in SPEAKERS
    ]
    by_hand = fit(egocache.extract(Inputs(recordings=rows), LABELS_ONLY).cache, fusion="persistence", calibrate=True)
    assert persistence.metrics["events"]["counts"]["onsets"] > 5
    ours, theirs = (copy.deepcopy(each.metrics) for each in (persistence, by_hand))
    for part in ("events", "pauses"):
        del ours[part]["controls"]["random"], theirs[part]["controls"]["random"]  # it is seeded by the ids
    del ours["against"]["random"], theirs["against"]["random"]
    assert ours == theirs
    assert heads.open_run(persistence.path).settings.wearer == "each"
    with pytest.raises(EgocacheError, match="can't be compared"):
        heads.compare(persistence, by_hand)


def test_several_probes_share_one_caveat(cache, persistence):
    both = caveats([persistence, fit(cache, "timeout", "silence-timeout", wearer="each")])
    expected = "NOT DEPLOYABLE: persistence and silence-timeout are probes that are given past labels."
    assert [each for each in both if "DEPLOYABLE" in each] == [expected]


def test_a_cache_without_a_wearer_is_refused_unless_each_is_given(cache):
    for command in (["fit", "--fusion", "prior"], ["pairs"]):
        result = run("heads", *command, "--features", str(cache))
        assert result.status and "no wearer" in result.err and "--wearer each" in result.err
    with pytest.raises(EgocacheError, match="has no audio stream, only labels"):
        fit(cache, fusion="audio", wearer="each")


def test_a_split_with_no_named_speaker_is_refused():
    said = {"train": "A", "test": ""}
    rows = [{"id": split, "split": split, "length": 3, "labels": [(who, 0, 2)]} for split, who in said.items()]
    with pytest.raises(EgocacheError, match="no test recording has a named speaker"):
        fit(egocache.extract(Inputs(recordings=rows), LABELS_ONLY).cache, fusion="prior", wearer="each")


def test_castings_share_their_speech_and_their_fold(cache):
    settings = heads.Settings(fusion="prior", wearer="each")
    first, second, third = open_corpus(CachePaths(cache), settings, settings.splits).scored
    assert first.timeline.speech is second.timeline.speech and not third.targets.flags.owndata
    assert [(each.timeline.id, each.timeline.wearer) for each in (first, third)] == [
        ("TS3a/wearer-0", 0),
        ("TS3a/wearer-2", 2),
    ]
    folds = fit(cache, fusion="prior", wearer="each", folds=2).record.folds
    assert [(len(fold), len(set(map(recording_of, fold)))) for fold in folds] == [(6, 2), (3, 1)]


def test_eval_knows_what_was_trained_on(cache, persistence):
    assert as_json(heads.evaluate(persistence, cache, split="all").record.evaluation.seen) == {
        "trained_on": 6,
        "calibrated_on": 3,
    }


def test_pairs_and_score_take_castings(cache, persistence):
    table = heads.pairs(cache, wearer="each")
    assert set(table["recording"].to_pylist()) == {f"{name}/wearer-{k}" for name in ("IS2a", "TS3a") for k in range(3)}
    filled = table.select(["recording", "time", "horizon"]).append_column(
        "p_wearer", pa.array(np.full(len(table), 0.5))
    )
    assert heads.score(filled, cache, wearer="each").thresholds
    again = heads.score(persistence.path / "seed-0/predictions.parquet", cache, "again", wearer="each")
    assert heads.compare(persistence, again, resamples=100).measures["mean_map"].difference == 0


def test_features_are_warned_of_and_what_cannot_work_is_refused(sample, sample_cache, narrow, caplog, persistence):
    fitted = fit(sample_cache, wearer="each", epochs=1)
    assert SAME_FEATURES in caplog.text and SAME_FEATURES in caveats([fitted])
    assert SAME_FEATURES not in caveats([persistence])
    labelled = heads.evaluate(fitted, sample_cache.path, wearer="labelled")
    assert set(labelled.record.scored_on) == set(map(recording_of, fitted.record.scored_on))
    with pytest.raises(EgocacheError, match="the same --wearer"):
        heads.score(fitted.path / "seed-0/predictions.parquet", sample_cache)
    with pytest.raises(EgocacheError, match="tuning can't go with --wearer each"):
        heads.tune(fitted, sample_cache.path, Inputs(dataset="easycom", root=sample))
    for name, options in (("privileged-aggregate", {}), ("tracks", {"asd_weight": 1})):
        with pytest.raises(EgocacheError, match="--wearer each can't go with"):
            fit(sample_cache, fusion=name, wearer="each", **options)


def recipe(*defaults, extra=""):
    arms = ["[arms.prior]", 'fusion = "prior"', "[arms.persistence]", 'fusion = "persistence"', extra]
    return write_text("rules.toml", "[defaults]", "calibrate = true", "seeds = [0]", *defaults, *arms)


def test_a_study_of_labels_needs_no_media_or_model(clone, persistence, standard_fonts, monkeypatch):
    monkeypatch.setattr("heads.studies.report.RESAMPLES", 100)
    inputs, path = Inputs(dataset="ami", root=clone), recipe('wearer = "each"')
    planned = heads.run_study(path, inputs, dry_run=True)
    assert planned.tasks[0][:2] == ("caches/ami-labels", "extract labels") and not Path("caches").exists()
    assert planned.tasks[1].size == len(SPEAKERS) * SECONDS * 5 * 160
    done = heads.run_study(path, inputs)
    assert done.runs["persistence"].metrics == persistence.metrics
    page = done.report.read_text()
    assert all(each in page for each in ("the wearer in turn", "not first-person", "1 recording from 1"))
    for options in ({"inputs": inputs}, {"inputs": inputs, "extract": False}):
        again = heads.run_study(path, **options, dry_run=True)
        assert [each.task for each in again.tasks] == ["has labels", "is fitted", "is fitted"]
    assert heads.run_study(path, out="other", features="caches/ami-labels", dry_run=True).size == planned.size


def test_a_plan_notices_changed_labels_and_new_recordings(standard_fonts, narrow, monkeypatch):
    monkeypatch.setattr("heads.studies.report.RESAMPLES", 100)
    clone, arm = write_ami(seconds=12), write_text("r.toml", "[arms.a]", 'fusion = "audio"', "epochs = 1")
    for name in ("ES1a", "TS3a"):
        add_sound(clone, name, 12)
    command = "heads", "study", arm, "--dataset", "ami", "--root", clone, "--backbone", "tiny", "--wearer", "each"

    def tasks():
        return [each["task"] for each in json.loads(run(*command, "--dry-run", "--json").out)["tasks"]]

    assert run(*command, "--no-audit").err.count("AMI has no wearer") == 1
    assert tasks() == ["has audio", "is fitted"]
    write_text(clone / "only_words/rttms/test/TS3a.rttm", rttm_line("A", 1, 2, "TS3a"))
    assert tasks() == ["extract labels", "fit audio, 3 seeds"]
    add_sound(clone, "ES1b", 12)
    assert tasks() == ["extract audio", "fit audio, 3 seeds"]


def test_a_study_refuses_a_missing_or_mixed_wearer_before_it_writes(clone):
    inputs = Inputs(dataset="ami", root=clone)
    with pytest.raises(EgocacheError, match="no wearer"):
        heads.run_study(recipe(), inputs)
    with pytest.raises(EgocacheError, match="need the same wearer"):
        heads.run_study(recipe(extra='wearer = "each"'), inputs)
    with pytest.raises(EgocacheError, match="has no finished labels"):
        heads.run_study(recipe('wearer = "each"'), inputs, extract=False)
    assert not Path("caches").exists()
