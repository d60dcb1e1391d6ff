"""A bad file is named with its cause, and a bug of ours is never passed off as a bad file."""

import json
import random
import shutil
from pathlib import Path

import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs
from egocache.backbones.checkpoint import FolderCheckpoint
from egocache.backbones.qwen.sizes import Sizes
from egocache.datasets import read_dataset
from egocache.store.info import describe
from heads.reporting.terminal import describe_info, describe_run, describe_runs
from tests.support.commands import fit, run
from tests.support.planted import forged
from tests.support.tampering import reseal

WRONG = [None, "0.5", [], {}, -1, 0.5, True, [None], ...]  # ... takes the entry out


@pytest.mark.parametrize("kind", [ValueError, KeyError, TypeError])
@pytest.mark.parametrize(
    ("broken", "command"),
    [
        ("heads.reporting.figures.ap_by_horizon", "heads report {run} --resamples 100"),
        ("heads.runs.comparable.Truth", "heads compare {run} {run}"),
        ("heads.reporting.score_tables.count_table", "heads eval {run}"),
        ("heads.evaluation.describe", "heads eval {run} --features {talks}"),
        ("egocache.store.format.array_layouts", "egocache info {talks}"),
        ("egocache.store.format.folder_name", "egocache verify {talks}"),
        ("egocache.datasets.easycom.labels.Utterance", "egocache extract --dataset easycom --root {sample} {tiny}"),
        ("egocache.backbones.qwen.sizes.weight_and_bias", "egocache extract --dataset easycom --root {sample} {tiny}"),
    ],
)
def test_a_bug_surfaces_as_what_it_is(deaf_and_keen, talks, sample, weights, monkeypatch, kind, broken, command):
    def bug(*_, **__):
        raise kind("our own bug")

    monkeypatch.setattr(broken, bug)
    tiny = f"--backbone tiny --weights {weights} --dry-run"
    with pytest.raises(kind, match="our own bug"):
        run(*command.format(run=deaf_and_keen[0].path, talks=talks, sample=sample, tiny=tiny).split())


def spoil(content, draw):
    """Give one entry, at any depth, a wrong value."""
    while True:
        key = draw.choice(list(content) if isinstance(content, dict) else range(len(content)))
        if not (isinstance(content[key], dict | list) and content[key] and draw.random() < 0.75):
            break
        content = content[key]
    content[key] = draw.choice(WRONG)
    if content[key] is ...:
        del content[key]


def refusals(path, use, count, checksum=False):
    """How many spoilt versions of a JSON file are refused. Any exception but our error fails the test."""
    original, draw, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(count):
        if checksum:
            with forged(path) as content:
                spoil(content, draw)
        else:
            spoil(content := json.loads(original), draw)
            path.write_text(json.dumps(content))
        try:
            use()
        except EgocacheError:
            refused += 1
        path.write_bytes(original)
    return refused


@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_no_wrong_entry_in_a_run_ends_in_a_traceback(talks, name):
    def use():
        reseal(Path("run"))
        describe_run(opened := heads.open_run("run"))
        describe_info(opened)
        describe_runs({"run": opened})

    fit(talks, "run", "persistence", seeds=(0, 1), calibrate=True)  # a rule has no large file to hash each time
    assert refusals(Path("run", name), use, 250) in range(60, 245)


@pytest.mark.parametrize("name", ["cache.json", "recordings/*/recording.json"])
def test_no_wrong_entry_in_a_cache_ends_in_a_traceback(cache_copy, name):
    def use():
        describe(cache := egocache.open_cache(cache_copy))
        for recording in cache.recordings.values():
            recording.sightings()

    assert refusals(min(cache_copy.glob(name)), use, 150, checksum=True) > 50


def test_no_wrong_entry_in_a_checkpoint_s_config_ends_in_a_traceback(weights):
    folder = shutil.copytree(weights, Path("weights"))
    assert refusals(folder / "config.json", lambda: FolderCheckpoint(folder, Sizes), 200) > 30


@pytest.mark.parametrize("kind", ["Speech", "Face"])
def test_no_wrong_entry_in_easycom_s_labels_ends_in_a_traceback(sample_copy, kind):
    for folder in sample_copy.glob("Main/*/Session_[15]"):
        shutil.rmtree(folder)
    path, inputs = next(sample_copy.glob(f"Main/{kind}*/Session_4/*")), Inputs(dataset="easycom", root=sample_copy)
    assert refusals(path, lambda: read_dataset(inputs), 60) > 10
