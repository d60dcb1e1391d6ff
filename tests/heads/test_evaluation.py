import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import heads
from egocache import EgocacheError, Inputs
from heads.runs.comparable import load_runs
from tests.support.commands import extract, fit, run
from tests.support.planted import talking, write_cache
from tests.support.tampering import reseal


def wearer_scores(run, recording, seed=0):
    table = run.predictions(seed)
    keep = (table["horizon"].to_numpy() == 0.2) & (table["recording"].to_numpy() == recording)
    return table["p_wearer"].to_numpy()[keep]


def cache_of(name, **seeds):
    names = "train", "train2", "dev", "test"
    recordings = {each: (each.rstrip("2"), *talking([len(each), seeds.get(each, 0)], 400)) for each in names}
    return write_cache(Path(name), recordings)


def test_thresholds_come_from_dev_alone_and_the_head_from_train_alone(narrow):
    caches = cache_of("a"), cache_of("b", test=1), cache_of("c", dev=1)
    base, other_test, other_dev = (fit(cache, fusion="audio", calibrate=True) for cache in caches)
    assert len({(each.path / "seed-0/head.safetensors").read_bytes() for each in (base, other_test, other_dev)}) == 1
    assert other_test.thresholds == base.thresholds != other_dev.thresholds
    assert fit(caches[0], fusion="audio").thresholds is None


def test_frozen_thresholds_reach_their_recall_on_dev(talks, deaf_and_keen):
    on_dev = heads.evaluate(deaf_and_keen[1], talks, split="dev", execution=heads.Execution(device="cpu"))
    assert on_dev.thresholds == deaf_and_keen[1].thresholds
    (loaded,) = load_runs([on_dev])
    for seed, q in zip(on_dev.settings.seeds, loaded.scores, strict=True):
        peaks = q[loaded.truth.onsets.rows].max(1)
        for aim in (70, 80, 90):
            assert aim <= 100 * np.mean(peaks >= on_dev.thresholds[str(seed)][f"entry_{aim}"]) < aim + 100 / len(peaks)
    # Those thresholds are never shown as a result on the conversation that chose them.
    assert on_dev.metrics["events"]["mean"]["onset_recall_80"] is None
    assert "A lone conversation can't choose" in " ".join(run("heads", "eval", on_dev.path).out.split())


def test_calibrating_needs_an_onset_in_dev():
    recordings = {
        split: (split, *talking(len(split), 3 if split == "dev" else 99)) for split in ("train", "dev", "test")
    }
    with pytest.raises(EgocacheError, match="needs a wearer onset in dev"):
        fit(write_cache(Path("cache"), recordings), calibrate=True)


def test_folds_score_each_group_with_heads_that_never_saw_it_and_never_read_test(narrow):
    base, changed = cache_of("a"), cache_of("b", dev=1)
    shutil.rmtree(base / "recordings/test/features.zarr")
    (base / "recordings/test/speech.parquet").unlink()
    runs = [fit(cache, fusion="audio", folds=3) for cache in (base, changed)]
    folds = json.loads((runs[0].path / "run.json").read_text())["folds"]
    assert sorted(folds) == [["dev"], ["train"], ["train2"]]
    for number, fold in enumerate(folds):
        a, b = ((each.path / f"seed-0/fold-{number}/head.safetensors").read_bytes() for each in runs)
        assert (a == b) == (fold == ["dev"])
    assert np.array_equal(wearer_scores(runs[0], "dev"), wearer_scores(fit(base, fusion="audio", eval="dev"), "dev"))
    assert runs[0].metrics["conversations"].keys() == {"dev", "train", "train2"}


def test_folds_keep_a_conversation_together():
    recordings = {name: ("train", *talking(0, 20)) for name in ("a/1", "b/1", "a/2", "c/1")}
    cache = write_cache(Path("cache"), recordings)
    folds = json.loads((fit(cache, fusion="audio", folds=2).path / "run.json").read_text())["folds"]
    assert folds == [["a/1", "a/2"], ["b/1", "c/1"]]
    with pytest.raises(EgocacheError, match="has only 3 group"):
        fit(cache, folds=4)


def test_means_and_spreads_are_over_seeds_and_conversations_add_up(deaf_and_keen):
    metrics = deaf_and_keen[1].metrics
    events, groups = metrics["events"], metrics["conversations"].values()
    by_seed = [each["false_entries_80"] for each in events["seeds"].values()]
    assert events["mean"]["false_entries_80"] == pytest.approx(np.mean(by_seed))
    assert events["std"]["false_entries_80"] == pytest.approx(np.std(by_seed, ddof=1))
    assert sum(each["counts"]["onsets"] for each in groups) == events["counts"]["onsets"] > 20
    assert sum(each["mean"]["false_entry_count_90"] for each in groups) == events["mean"]["false_entry_count_90"]


def test_eval_on_the_same_cache_gives_the_fit_s_results(talks, deaf_and_keen):
    keen = deaf_and_keen[1]
    result = run("heads", "eval", keen.path, "--features", talks, "--device", "cpu")
    again = heads.open_run("runs/keen-on-cache")
    assert again.metrics == keen.metrics
    assert again.predictions(1).equals(keen.predictions(1))
    assert all(words in result.out for words in ("chosen on dev", "control: random", "Not an onset", "test1"))


def test_eval_on_another_cache_keeps_the_thresholds_and_says_what_was_trained_on(talks, deaf_and_keen):
    keen = deaf_and_keen[1]
    other = heads.evaluate(keen, cache_of("other"), split="all")
    assert (other.thresholds, len(other.metrics["conversations"])) == (keen.thresholds, 4)
    assert other.metrics["events"]["mean"]["onset_recall_80"] > 60
    assert "NOT HELD OUT" not in run("heads", "eval", other.path).out
    assert "NOT HELD OUT: 2 of" in run("heads", "eval", keen.path, "--features", talks, "--eval", "all").out


def test_eval_refuses_other_streams_and_changed_heads(sample, sample_cache):
    fitted = fit(sample_cache, "run", "global")
    other = extract(Inputs(dataset="easycom", root=sample), "other", streams=["global"], context=2)
    assert "context is 2, and was 8" in run("heads", "eval", "run", "--features", other.path).err
    head = fitted.path / "seed-0/head.safetensors"
    head.write_bytes(head.read_bytes()[:-1] + b"\1")
    assert f"{head}: doesn't match" in run("heads", "eval", "run", "--features", sample_cache.path).err
    assert not Path("runs").exists()


def test_a_head_whose_scores_overflow_is_refused_and_nothing_is_written(talks, narrow):
    path = fit(talks, "run", "audio", epochs=1).path / "seed-0/head.safetensors"
    save_file({key: 1e30 * weight for key, weight in load_file(path).items()}, path)
    reseal(Path("run"))
    with pytest.raises(EgocacheError, match="scores that are not finite"):
        heads.evaluate("run", talks, "again")
    assert not Path("again").exists()
