"""Nothing that a head learnt from, or chose its thresholds on, is scored as if it were held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs
from heads.runs.caveats import marked
from heads.runs.folder import record_hashes
from tests.support.commands import SMALL_FLAGS, fit, run
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text, write_wav
from tests.support.planted import forged, talking, write_cache

SPEECH = {"labels": [("me", 0.5, 1), ("you", 1.2, 1.6)], "wearer": "me"}


def planted(folder, splits, copies=None, dataset=None):
    recordings = {name: (split, *talking(number, 150)) for number, (name, split) in enumerate(splits.items())}
    cache = write_cache(Path(folder), recordings, copies=copies)
    if dataset:
        with forged(cache / "cache.json") as index:
            index["origin"]["dataset"] = dataset
    return cache


def quick_fit(cache, **options):
    return fit(cache, fusion="prior", seeds=(0,), **options)


def caveats_of(fitted):
    return " ".join(heads.run_info(fitted)["caveats"])


@pytest.fixture
def files():
    write_wav("a.wav", np.random.default_rng(0).integers(-3000, 3000, (32_000, 2), np.int16), 16_000)
    shutil.copy("a.wav", "copy.wav")
    noise_wav("other.wav", 2, seed=1)
    write_media("v.mkv", noise_frames(2))
    write_media("w.mkv", noise_frames(2, seed=1))


@pytest.mark.parametrize(
    ("trained", "tested"),
    [
        ({"audio": "a.wav"}, {"audio": "copy.wav"}),
        ({"audio": "a.wav", "channel": 1}, {"audio": "a.wav", "channel": 2, "wearer": "you"}),
        ({"audio": "a.wav", "video": "v.mkv"}, {"audio": "copy.wav", "video": "w.mkv"}),
        ({"audio": "a.wav", "video": "v.mkv"}, {"audio": "a.wav"}),
        ({"audio": "a.wav", "video": "v.mkv"}, {"audio": "other.wav", "video": "v.mkv"}),
        ({"length": 2}, {"length": 3, "wearer": "you"}),  # with no media, the labels are all that a head can read
    ],
)
def test_one_file_in_train_and_test_is_refused(files, trained, tested):
    rows = [SPEECH | trained | {"id": "first", "split": "train"}, SPEECH | tested | {"id": "second", "split": "test"}]
    egocache.extract(Inputs(recordings=rows), egocache.Settings(labels_only=True), "cache")
    result = run("heads", "fit", "--features", "cache", "--fusion", "timing", "--seeds", 0)
    assert result.status == 1
    cause = "have the very same speech times" if "length" in trained else "are made from the same file"
    assert f"cache: first (train) and second (test) {cause}" in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("copies", "refused", "allowed"),
    [
        ({"d": "a"}, [{"calibrate": True}, {"eval": "dev"}], [{}]),
        ({"t": "d"}, [{}, {"calibrate": True}], [{"eval": "dev"}, {"folds": 2}]),
        ({"t": "a"}, [{}, {"calibrate": True}], [{"eval": "dev", "calibrate": True}]),
    ],
)
def test_a_copy_is_refused_just_where_its_side_is_held_out(copies, refused, allowed):
    cache = planted("cache", {"a": "train", "d": "dev", "t": "test"}, copies)
    for options in refused:
        with pytest.raises(EgocacheError, match="are made from the same file"):
            quick_fit(cache, **options)
    for options in allowed:
        assert "HELD OUT" not in caveats_of(quick_fit(cache, **options))


def test_a_group_on_both_sides_is_refused():
    cache = planted("cache", {"g/1": "train", "g/2": "dev", "t": "test"})
    with pytest.raises(EgocacheError, match=r"g/1 \(train\) and g/2 \(dev\) are both in the group g"):
        quick_fit(cache, calibrate=True)


def test_folds_keep_a_chain_of_copies_and_groups_together():
    names = "a/1", "b/1", "b/2", "c/1", "d/1", "e/1"
    cache = planted("cache", dict.fromkeys(names, "train"), {"b/1": "a/1", "c/1": "b/2"})
    folds = json.loads((quick_fit(cache, folds=2).path / "run.json").read_text())["folds"]
    assert folds == [["a/1", "b/1", "b/2", "c/1"], ["d/1", "e/1"]]
    with pytest.raises(EgocacheError, match="has only 3 groups"):
        quick_fit(cache, folds=4)


def test_examples_and_another_program_s_predictions_are_refused_too():
    cache = planted("cache", {"a": "train", "d": "dev", "t": "test"}, {"t": "a"})
    table = {"recording": ["t"] * 149, "time": np.arange(1, 150) / 5, "p_wearer": np.full(149, 0.5)}
    for call in (
        lambda: heads.Examples(cache, ("audio",), "train"),
        lambda: heads.Examples(cache, ("audio",), "test"),
        lambda: heads.pairs(cache),
        lambda: heads.score(table, cache),
    ):
        with pytest.raises(EgocacheError, match=r"a \(train\) and t \(test\) are made from the same file"):
            call()
    assert len(heads.Examples(cache, ("audio",), "dev")) == 150


def test_a_published_split_that_shares_a_source_is_kept_and_the_run_says_so():
    splits = {"video/1": "train", "b": "train", "video/2": "test"}
    fitted = quick_fit(cache := planted("cache", splits, dataset="ego4d"))
    assert json.loads((fitted.path / "run.json").read_text())["shared_groups"] == ["video"]
    for scored in (fitted, heads.evaluate(fitted, cache)):
        assert "SHARED SOURCE: the published split puts 1 group on both sides" in caveats_of(scored)
        assert "NOT HELD OUT" not in caveats_of(scored)
    with pytest.raises(EgocacheError, match="are made from the same file"):
        quick_fit(planted("copied", splits, {"video/2": "b"}, "ego4d"))


def test_eval_counts_a_shared_group_or_file_as_seen():
    fitted = quick_fit(planted("cache", {"g/1": "train", "a": "train", "b": "train", "t": "test"}))
    # The copy has another length, and so another media id. The other `b` shares only a name.
    sizes = {"g/2": 50, "copy": 60, "b": 70, "new": 80}
    recordings = {name: ("test", *talking(9, size)) for name, size in sizes.items()}
    scored = heads.evaluate(fitted, write_cache(Path("other"), recordings, copies={"copy": "a", "b": "else"}))
    assert "NOT HELD OUT: 2 of the scored recordings" in caveats_of(scored)
    assert marked("run", scored) == "run (not held out)"


@pytest.mark.parametrize(
    ("options", "dataset", "changes"),
    [
        ({}, "manifest", {"ES2002a": {"media": "same"}, "t": {"media": "same"}}),
        ({"calibrate": True}, "manifest", {"ES2002b": {"group": "ES2002a"}}),
        ({"folds": 2}, "manifest", {"ES2002a": {"media": "same"}, "ES2002b": {"media": "same"}}),
        ({"folds": 2}, "ami", {}),  # the meetings of one series
    ],
)
def test_an_earlier_run_whose_record_shows_a_leak_says_so(options, dataset, changes):
    path = quick_fit(planted("cache", {"ES2002a": "train", "ES2002b": "dev", "t": "test"}), **options).path
    record = json.loads((path / "run.json").read_text()) | {"dataset": dataset, "format_version": 3}
    del record["shared_groups"]
    for name, identity in record["recordings"].items():
        del identity["sources"]
        identity |= changes.get(name, {})
    (path / "run.json").write_text(json.dumps(record))
    record_hashes(path)
    assert "NOT HELD OUT: this run has the same media or group on both sides" in run("heads", "info", path).out
    assert marked("run", heads.open_run(path)) == "run (not held out)"


@pytest.mark.parametrize(
    ("splits", "arm", "message"),
    [
        (("train", "train", "test"), "", "first (train) and third (test) are made from the same file"),
        (("train", "train", "train"), "folds = 3", "has only 2 groups"),
    ],
)
def test_a_study_refuses_a_leak_before_it_extracts(files, splits, arm, message):
    write_text("s.csv", "speaker,start,end", "me,0.5,1")
    rows = zip(("first", "second", "third"), ("a.wav", "other.wav", "copy.wav"), splits, strict=True)
    write_text("m.csv", "id,audio,split,labels,wearer", *(f"{','.join(row)},s.csv,me" for row in rows))
    write_text("r.toml", "[arms.A]", 'fusion = "audio"', "seeds = [0]", arm)
    result = run("heads", "study", "r.toml", "--manifest", "m.csv", *SMALL_FLAGS)
    assert (result.status, message in result.err) == (1, True), result.err
    assert not Path("caches").exists()


def with_adapter(cache, saw):
    with forged(cache / "cache.json") as index:
        index["streams"]["global"]["settings"] |= {"adapter": "any", "adapter_saw": saw}
    return cache


def test_what_is_tied_to_an_adapter_s_training_data_is_not_held_out(narrow):
    """The adapter saw only `g/1`, which a fit with --eval dev never reads."""
    cache = planted("cache", {"a": "train", "g/1": "test", "g/2": "dev"})
    with_adapter(cache, [egocache.open_cache(cache).recordings["g/1"].media_id[:16]])
    with pytest.raises(EgocacheError, match="its adapter was trained on the media or the group of g/2"):
        fit(cache, fusion="global", eval="dev", seeds=(0,))


def test_a_run_on_an_adapter_that_lists_nothing_is_marked_for_good(narrow):
    cache = with_adapter(planted("cache", {"a": "train", "t": "test"}), None)
    fitted = heads.open_run(fit(cache, fusion="global", epochs=1, seeds=(0,)).path)
    assert "MAY NOT BE HELD OUT: the adapter doesn't list its training data" in caveats_of(fitted)
    assert marked("run", fitted) == "run (may not be held out)"


def test_a_file_that_was_encoded_again_is_found_by_its_speech_times():
    recordings = {name: (split, *talking(0, 150)) for name, split in (("flac", "train"), ("wav", "test"))}
    with pytest.raises(EgocacheError, match=r"flac \(train\) and wav \(test\) have the very same speech times"):
        quick_fit(write_cache(Path("cache"), recordings))
