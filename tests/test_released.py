"""Caches and runs as released. These files are never regenerated: a new format gets a new folder beside them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import egocache
import heads
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.interface import open_weights
from egocache.backbones.qwen.sizes import TINY
from egocache.features.identity import identify_streams
from egocache.recordings import Dataset
from tests.support.commands import run
from tests.support.paths import RELEASED
from tests.support.planted import build_head

FIRST_FORMAT = RELEASED / "format-1"

EXPECTED = json.loads((FIRST_FORMAT / "expected.json").read_text())


@pytest.fixture
def cache():
    return egocache.open_cache(shutil.copytree(FIRST_FORMAT / "cache", "cache"))


def test_the_cache_opens_whole(cache):
    assert egocache.verify(cache.path) == []
    assert cache.expected == tuple(EXPECTED["recordings"])
    for name, recording in cache.recordings.items():
        hashes = {array: hashlib.sha256(recording.read(array)).hexdigest()[:16] for array in recording.arrays}
        speech = [[said.person, said.start_us, said.end_us] for said in recording.speech()]
        found = {"arrays": hashes, "speech": speech, "wearer": recording.wearer, "split": recording.split}
        assert found == EXPECTED["recordings"][name]
    assert cache.recordings["seen"].boxes()["time_us"].tolist() == [500_000, 1_000_000]


def test_the_same_settings_still_give_the_same_stream_ids(cache):
    settings = egocache.Settings(backbone="tiny", frame_tokens=2, dtype="float32")
    assert identify_streams(settings, Dataset("manifest", None), RandomCheckpoint(TINY)) == cache.streams


def test_the_run_opens_and_its_head_still_gives_its_predictions(cache):
    stored = heads.open_run(FIRST_FORMAT / "run")
    assert (stored.settings, stored.streams) == (
        heads.Settings(fusion="audio", seeds=[0]),
        {"audio": cache.streams["audio"].id},
    )
    assert stored.metrics["mean_map"] == EXPECTED["mean_map"]
    head = build_head(stored.settings, {"audio": (64,)}).eval()
    head.load_state_dict(load_file(FIRST_FORMAT / "run/seed-0/head.safetensors"))
    batch = {name: torch.from_numpy(cache.recordings["Heard é"].read(name)) for name in ("audio", "audio_valid")}
    table = stored.predictions(0)
    first = table["p_wearer"].to_numpy()[table["horizon"].to_numpy() == 0.2]
    np.testing.assert_allclose(head(batch).softmax(-1)[:-1, 0, 1].detach(), first, atol=1e-5)


def test_today_s_commands_take_the_cache(cache):
    assert run("egocache", "info", cache.path).status == 0
    assert run("heads", "fit", "--features", cache.path, "--fusion", "audio", "--out", "run").status == 0
    assert heads.open_run("run").labels_digest == heads.open_run(FIRST_FORMAT / "run").labels_digest


def test_a_format_1_run_is_brought_up_to_date_by_eval(cache):
    assert "heads eval" in run("heads", "report", FIRST_FORMAT / "run").err
    scored = heads.evaluate(FIRST_FORMAT / "run", cache.path, "again")
    assert scored.metrics["mean_map"] == pytest.approx(EXPECTED["mean_map"])
    assert heads.compare(scored, scored).measures["mean_map"].difference == 0


SECOND = FIRST_FORMAT.with_name("format-2")
EXPECTED_SECOND = json.loads((SECOND / "expected.json").read_text())


def test_a_format_2_run_is_scored_compared_and_run_live(cache):
    stored, again = heads.open_run(SECOND / "run"), heads.evaluate(SECOND / "run", cache.path, "again")
    assert [each.metrics["mean_map"] for each in (stored, again)] == pytest.approx([EXPECTED_SECOND["mean_map"]] * 2)
    assert heads.compare(stored, again).measures["mean_map"].difference == pytest.approx(0)
    assert run("heads", "eval", stored.path).status == 0
    assert len(heads.Live(stored).add_sound(np.zeros(16_000, np.int16))) == 5


def test_the_same_adapter_still_gives_the_same_stream(cache):
    settings = egocache.Settings(backbone="tiny", frame_tokens=2, dtype="float32", adapter=SECOND / "adapter")
    stream = identify_streams(settings, Dataset("manifest", None), open_weights(settings))["global"]
    assert stream.id == EXPECTED_SECOND["adapted_id"]
    assert stream.adapter_saw(cache.recordings["seen"].media_id)


@pytest.mark.parametrize(("options", "layout"), EXPECTED_SECOND["heads"])
def test_every_head_keeps_the_keys_and_shapes_that_runs_store(options, layout):
    shapes = {"global": (4, 8), **dict.fromkeys(("audio", "pooled", "visual", "person"), (8,))}
    with torch.device("meta"):
        state = build_head(
            heads.Settings(**{"gated" if key == "adapter" else key: options[key] for key in options}), shapes
        ).state_dict()
    assert (
        hashlib.sha256(json.dumps(sorted((k, x.shape) for k, x in state.items())).encode()).hexdigest()[:16] == layout
    )


THIRD = FIRST_FORMAT.with_name("format-3")


def test_a_run_of_a_user_s_head_still_takes_the_same_code(cache):
    shutil.copy(THIRD / "mine.py.txt", "mine.py")
    stored, again = (
        heads.open_run(THIRD / "own-head"),
        heads.evaluate(THIRD / "own-head", cache.path, fusion="mine.py:Mine"),
    )
    np.testing.assert_allclose(again.predictions(0)["p_wearer"], stored.predictions(0)["p_wearer"], atol=1e-5)
    assert any(caveat.startswith("UNVERIFIED CODE") for caveat in heads.run_info(again)["caveats"])
    assert [entry["epoch"] for entry in stored.learning_curve] == [1, 2]


def test_a_run_of_outside_predictions_is_still_compared():
    measures = heads.compare(THIRD / "own-head", THIRD / "predictions").measures
    assert (measures["wearer_ap_0.2"].difference, measures["mean_map"].b) == (0, None)


def test_a_released_run_is_judged_by_today_s_rules_from_its_predictions():
    """It names each of four meetings as a group, and chose its thresholds on them."""
    folder = shutil.copytree(THIRD.with_name("format-3-meetings"), Path("released"))
    stored, as_written = heads.open_run(folder / "run"), json.loads((folder / "run/metrics.json").read_text())
    settings = heads.Settings(fusion="silence-timeout", wearer="each", seeds=[0])
    assert stored.metrics == heads.fit(folder / "cache", settings, "again").metrics
    assert (len(as_written["conversations"]), list(stored.metrics["conversations"])) == (4, ["TS3", "TS4", "TS5"])
    assert stored.metrics["events"]["mean"]["onset_ap"] != as_written["events"]["mean"]["onset_ap"]
    assert heads.compare(stored, "again").measures["false_entries_80"].difference == 0
    assert "descriptive" not in run("heads", "eval", stored.path, "--json").out


FOURTH = FIRST_FORMAT.with_name("format-4")


def test_a_format_4_run_opens_and_its_head_still_behaves_as_it_did(cache):
    shutil.copy(THIRD / "mine.py.txt", "mine.py")
    stored = heads.open_run(FOURTH / "own-head")
    again = heads.evaluate(stored, cache.path, fusion="mine.py:Mine")
    for seed in (0, 1):
        np.testing.assert_allclose(again.predictions(seed)["p_wearer"], stored.predictions(seed)["p_wearer"], atol=1e-5)
    assert again.metrics["mean_map"] == pytest.approx(stored.metrics["mean_map"])
    assert (
        heads.compare(stored, FOURTH / "predictions").measures["mean_map"].b == stored.metrics["seeds"]["0"]["mean_map"]
    )
