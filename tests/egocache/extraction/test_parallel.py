import os
import re
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from egocache import Execution, Inputs, Settings, open_cache
from egocache.extraction import opening, resume, worker
from egocache.extraction.parallel import share_out
from egocache.extraction.slurm import Slurm, submit
from egocache.files.locks import lock
from tests.support.commands import PROCESSES, SMALL, SMALL_FLAGS, assert_same_arrays, extract, run, summary
from tests.support.media_files import noise_wav, write_text

ROUNDING = 2e-3  # one step of float16


@pytest.fixture
def inputs(sample):
    return Inputs(dataset="easycom", root=sample)


@pytest.mark.parametrize("seed", range(10))
def test_shares_cover_everything_once_evenly_and_in_any_order(seed):
    random = np.random.default_rng(seed)
    recordings = [SimpleNamespace(id=str(n), cutoffs=int(size)) for n, size in enumerate(random.integers(1, 9, 24))]
    shares = share_out(recordings, count := int(random.integers(1, 30)))
    loads = [sum(each.cutoffs for each in share) for share in shares]
    assert sorted(int(each.id) for share in shares for each in share) == list(range(24))
    assert max(loads) - min(loads) <= max(each.cutoffs for each in recordings)
    assert share_out(recordings[::-1], count) == shares


@pytest.mark.slow
def test_several_workers_equal_one(inputs, sample_cache):
    assert_same_arrays(extract(inputs, "cache", {"devices": ["cpu", "cpu"]}), sample_cache, ROUNDING)


def test_shards_add_up_to_the_whole(inputs, sample_cache):
    assert [summary(inputs, "cache", {"shard": (index, 3)}).extracted for index in (2, 0)] == [30, 60]
    assert len(open_cache("cache").unfinished()) == 2
    assert_same_arrays(extract(inputs, "cache", {"shard": (1, 3)}), sample_cache, ROUNDING)


@pytest.mark.slow
def test_two_people_starting_the_same_command_do_each_recording_once(sample, sample_cache):
    command = "egocache", "extract", "--dataset", "easycom", "--root", sample, *SMALL_FLAGS
    with ProcessPoolExecutor(2, PROCESSES) as pool:
        results = [each.result() for each in [pool.submit(run, *command) for _ in range(2)]]
    assert [each.status for each in results] == [0, 0]
    assert sum(int(re.search(r"Extracted (\d+)", each.out)[1]) for each in results) == 150
    assert_same_arrays(open_cache("caches/easycom-tiny"), sample_cache, ROUNDING)


def test_a_held_recording_is_left_alone_until_its_writer_goes(inputs, sample_cache, tmp_path):
    held = sample_cache.expected[0]
    thread = threading.Thread(target=extract, args=(inputs, tmp_path / "cache"))
    with lock(tmp_path / "cache", held):
        thread.start()
        while thread.is_alive() and not (
            (tmp_path / "cache/cache.json").exists() and open_cache("cache").unfinished() == (held,)
        ):
            thread.join(0.05)
        assert thread.is_alive()
        assert held not in open_cache("cache").recordings
    thread.join()
    assert_same_arrays(open_cache("cache"), sample_cache, ROUNDING)


def test_cache_json_is_not_parsed_for_each_recording(monkeypatch):
    manifest = write_text("m.csv", "audio", *(noise_wav(f"{seed}.wav", 1, seed=seed) for seed in range(8)))
    parsed, read_index = [], opening.read_index
    monkeypatch.setattr(opening, "read_index", lambda root: parsed.append(root) or read_index(root))
    extract(manifest, "cache", streams=["audio"])
    assert 1 <= len(parsed) <= worker.CLAIMS_AT_ONCE


def test_a_stream_that_another_command_adds_meanwhile_is_kept(monkeypatch):
    manifest = write_text("m.csv", "audio", *(noise_wav(f"{seed}.wav", 1, seed=seed) for seed in range(2)))
    close, others = resume.Claim.close, [["global"]]

    def close_and_let_another_run(claimed):
        close(claimed)
        if others:
            extract(manifest, "cache", streams=others.pop())

    monkeypatch.setattr(worker, "CLAIMS_AT_ONCE", 1)
    monkeypatch.setattr(resume.Claim, "close", close_and_let_another_run)
    cache = extract(manifest, "cache", streams=["audio"])
    assert (set(cache.streams), cache.unfinished()) == ({"audio", "global"}, ())


@pytest.mark.slow
def test_a_job_array_on_submitit_s_local_executor(inputs, sample_cache, tmp_path):
    pytest.importorskip("submitit")
    execution = Execution(devices=["cpu"], progress=False, audit=False)
    jobs, logs = submit(inputs, [Settings(**SMALL)], tmp_path / "cache", execution, Slurm(jobs=2, cores=1), "local")
    assert [job.result()[0].extracted for job in jobs] == [90, 60]
    assert logs == tmp_path / "cache-slurm"
    assert_same_arrays(open_cache("cache"), sample_cache, ROUNDING)


def test_slurm_is_refused_where_there_is_none(sample, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", "")
    result = run("egocache", "extract", "--dataset", "easycom", "--root", sample, *SMALL_FLAGS, "--slurm")
    assert result.status == 1
    assert "not a SLURM login node" in result.err


@pytest.mark.skipif(not os.environ.get("EGOCACHE_TEST_SLURM"), reason="set EGOCACHE_TEST_SLURM=1 on a SLURM login node")
def test_a_real_job_array_survives_pre_emption():
    submitit = pytest.importorskip("submitit")
    manifest = write_text("m.csv", "audio", *(noise_wav(f"{seed}.wav", 600, seed=seed) for seed in range(2)))
    flags = "--slurm", "--jobs", 2, "--cores", 1, "--memory", 3, "--time", 10, "--device", "cpu"
    printed = run("egocache", "extract", "--manifest", manifest, "--out", "cache", *SMALL_FLAGS, *flags).out
    jobs = [submitit.SlurmJob("cache-slurm", name) for name in re.findall(r"\d+_\d+", printed)]
    while not Path("cache/recordings/0/features.zarr/global/c/1").exists():
        assert not jobs[0].done()
        time.sleep(0.1)
    # SLURM pre-empts a job by ending and queueing it again.
    subprocess.run(["scontrol", "requeue", jobs[0].job_id], check=True)
    resumed, undisturbed = (job.result()[0].extracted for job in jobs)
    assert 0 < resumed < undisturbed == 3000
    assert_same_arrays(open_cache("cache"), extract(manifest, "whole"), ROUNDING)
