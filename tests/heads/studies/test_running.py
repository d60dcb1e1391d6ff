"""A study shares its reading and writes in the background. Neither may change a number or lose an arm."""

import errno
import os
import resource
import shutil
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import egocache
import heads
from egocache import CachedRecording, EgocacheError
from heads import fitting
from heads.batches.shared import SharedReads
from heads.fitting import PlannedFit
from heads.models.state import save_state
from heads.studies import finishing
from tests.support.media_files import write_text
from tests.support.planted import talking, write_cache

ARMS = {
    "held": {"fusion": "global", "hold": True},
    "both": {"fusion": "global+audio"},
    "late": {"fusion": "global+audio", "audio_delay": 1},
    "last": {"fusion": "global", "layers": 1},
}
COMMON = {"seeds": [0, 1], "epochs": 2, "batch_size": 16}
RUNS = Path("study/runs")
pytestmark = pytest.mark.usefixtures("narrow")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    recordings = {split: (split, *talking(len(split), 200)) for split in ("train", "test")}
    return write_cache(tmp_path_factory.mktemp("short") / "cache", recordings)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("heads.studies.study.write_study_report", lambda *_: None)


def study(cache, arms=ARMS):
    lines = []
    for name, options in arms.items():
        lines.append(f'[arms."{name}"]')
        lines += [f"{key} = {str(value).lower() if value is True else repr(value)}" for key, value in options.items()]
        lines += [f"{key} = {value}" for key, value in COMMON.items()]
    return heads.run_study(write_text("r.toml", *lines), features=cache, out="study").runs


def written():
    """The names in the folder of runs, with any draft or lock. Each must open as a whole run."""
    return sorted(heads.open_run(path).path.name for path in RUNS.iterdir())


def test_an_arm_has_the_numbers_of_a_lone_fit(cache, monkeypatch):
    monkeypatch.setattr("heads.studies.running._room_for_reads", lambda job: 1e9)  # as on a GPU
    runs = study(cache)
    assert list(runs) == list(ARMS)
    for name, options in ARMS.items():
        alone = heads.fit(cache, heads.Settings(**options, **COMMON), name)
        assert runs[name].metrics["mean_map"] == pytest.approx(alone.metrics["mean_map"], abs=0.01)
        for seed in COMMON["seeds"]:
            found = runs[name].predictions(seed)["p_wearer"]
            np.testing.assert_allclose(found, alone.predictions(seed)["p_wearer"], atol=1e-5)


def test_arms_share_the_hashing_and_the_reading(cache, monkeypatch):
    monkeypatch.setattr("heads.studies.running._room_for_reads", lambda job: 1e9)
    calls = Counter()

    def counting(method):
        def counted(recording, array, *rows):
            calls[method.__name__, recording.id, str(array)] += 1
            return method(recording, array, *rows)

        return counted

    monkeypatch.setattr(CachedRecording, "read", counting(CachedRecording.read))
    monkeypatch.setattr(CachedRecording, "verify", counting(CachedRecording.verify))
    study(cache, {name: ARMS[name] for name in ("both", "late", "last")})
    assert calls["read", "train", "global"] == calls["verify", "train", "['global']"] == 1


def test_only_the_latest_rows_that_fit_are_kept(cache):
    recording = egocache.open_cache(cache).recordings["train"]
    shared = SharedReads(room=2 * recording.read("audio", 0, 10).base.nbytes)
    first = shared.read(recording, "audio", 0, 10)
    second = shared.read(recording, "audio", 10, 20)
    assert shared.read(recording, "audio", 0, 10) is first
    shared.read(recording, "audio", 20, 30)
    assert shared.read(recording, "audio", 0, 10) is first
    assert shared.read(recording, "audio", 10, 20) is not second


def test_a_damaged_copy_is_not_taken_for_the_cache_that_was_hashed(cache):
    copy = shutil.copytree(cache, Path("copy"))
    shard = max((path for path in copy.glob("recordings/train/*/global/**/*") if path.is_file()), key=os.path.getsize)
    shard.write_bytes(shard.read_bytes()[::-1])
    shared = SharedReads()
    shared.verify(egocache.open_cache(cache).recordings["train"], "global")
    with pytest.raises(EgocacheError, match="recorded hash"):
        shared.verify(egocache.open_cache(copy).recordings["train"], "global")


def fail_to_write_both(monkeypatch, error):
    write = fitting.write_results

    def failing(draft, *results):
        if draft.name == "both":
            raise error
        write(draft, *results)

    monkeypatch.setattr(fitting, "write_results", failing)


def test_an_error_in_the_background_names_its_own_arm(cache, monkeypatch):
    fail_to_write_both(monkeypatch, EgocacheError("no good"))
    with pytest.raises(EgocacheError, match=r"^arm both: no good$"):
        study(cache)
    assert written() == ["late"]  # it trained meanwhile


def test_a_full_disk_in_the_background_names_its_own_run(cache, monkeypatch):
    fail_to_write_both(monkeypatch, OSError(errno.ENOSPC, "full"))
    with pytest.raises(OSError, match="runs/both"):
        study(cache)


def test_ctrl_c_twice_keeps_the_arm_that_is_being_written(cache, monkeypatch):
    may_write = threading.Event()
    write = fitting.write_results
    start = PlannedFit.start
    wait = finishing.wait
    presses = ["the second"]

    def write_late(*results):
        assert may_write.wait(60)
        write(*results)

    def stop_at_late(self, reservation, execution):
        if reservation.output.name == "late":
            raise KeyboardInterrupt
        return start(self, reservation, execution)

    def press_again(futures):
        if presses:
            presses.pop()
            raise KeyboardInterrupt
        may_write.set()
        wait(futures)

    monkeypatch.setattr(fitting, "write_results", write_late)
    monkeypatch.setattr(PlannedFit, "start", stop_at_late)
    monkeypatch.setattr(finishing, "wait", press_again)
    with pytest.raises(KeyboardInterrupt):
        study(cache)
    assert not presses
    assert written() == ["both"]


def test_two_names_for_one_folder_and_one_run_share_it(cache):
    runs = study(cache, {"A": ARMS["last"], "a": ARMS["last"]})
    assert runs["A"].path == runs["a"].path


def test_weights_that_don_t_fit_on_the_disk_give_the_system_s_error():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            save_state({"weight": torch.zeros(100)}, Path("head.safetensors"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG


def test_others_may_read_the_weights_if_they_may_read_the_run(cache):
    run = heads.fit(cache, heads.Settings(fusion="audio", seeds=[0], epochs=1), "run")
    assert (run.path / "seed-0/head.safetensors").stat().st_mode == (run.path / "run.json").stat().st_mode
