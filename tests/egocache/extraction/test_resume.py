"""Running the same command again: after an interruption, or with changed inputs."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from egocache import EgocacheError, Inputs, open_cache
from egocache.backbones.qwen.thinker import Thinker
from egocache.extraction import worker
from egocache.store import writer
from tests.support.commands import PROCESSES, SMALL_FLAGS, assert_same_arrays, extract, run, summary
from tests.support.media_files import grey, noise_frames, noise_wav, rttm_line, write_media, write_text


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Three shards: 125 s, with a box that is in view across both boundaries."""
    folder = tmp_path_factory.mktemp("long")
    noise_wav(folder / "a.wav", 125, 48_000)
    write_media(folder / "v.mp4", [(ms, grey(ms % 251)) for ms in range(0, 125_000, 250)], codec="libx264", g="11")
    write_text(folder / "b.csv", "time,person,x1,y1,x2,y2", *(f"{n / 2},ann,0,0,{9 + n % 40},30" for n in range(250)))
    manifest = write_text(folder / "m.csv", "video,audio,boxes", "v.mp4,a.wav,b.csv")
    return manifest, extract(manifest, folder / "cache", context=4)


def forbid_loading(monkeypatch):
    monkeypatch.setattr(worker, "load_model", lambda *_: pytest.fail("the model was loaded"))


def test_forbidding_the_model_stops_an_extraction_that_needs_it(short, monkeypatch):
    forbid_loading(monkeypatch)
    with pytest.raises(pytest.fail.Exception, match="the model was loaded"):
        extract(short, "cache")


def wait_for_a_stored_minute(running):
    record = Path("cache/recordings/v/recording.json")
    while running() and not (record.exists() and "global/c/0" in record.read_text()):
        time.sleep(0.01)


@pytest.mark.parametrize("how", ["kill", "Ctrl-C"])
@pytest.mark.slow
def test_an_interruption_loses_only_unstored_minutes(long, how):
    manifest, whole = long
    command = "egocache", "extract", "--manifest", manifest, "--out", "cache", "--context", "4", *SMALL_FLAGS
    if how == "kill":
        (child := PROCESSES.Process(target=run, args=command)).start()
        wait_for_a_stored_minute(child.is_alive)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    else:
        # A shell's background job would hand down an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE, text=True) as process:
            wait_for_a_stored_minute(lambda: process.poll() is None)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode != 0
    assert open_cache("cache").unfinished() == ("v",)
    assert summary(manifest, "cache", context=4).extracted in (325, 25)
    assert_same_arrays(open_cache("cache"), whole)


@pytest.mark.parametrize(("array", "redone"), [("global/c/1/0/0", 300), ("visual/c/2/0/0/0", 25), ("pooled/c/1/0", 0)])
def test_only_a_missing_shard_is_redone_and_to_the_bit(long, array, redone):
    manifest, whole = long
    shutil.copytree(whole.path, "cache")
    Path("cache/recordings/v/features.zarr", array).unlink()
    assert summary(manifest, "cache", context=4).extracted == redone
    assert_same_arrays(open_cache("cache"), whole)


@pytest.fixture
def short():
    write_media("v.mkv", noise_frames(2.2))
    noise_wav("a.wav", 2.2)
    write_text("a.rttm", rttm_line("me", 0, 1), rttm_line("ann", 1, 1))
    write_text("b.csv", "time,person,x1,y1,x2,y2", "1,ann,0,0,20,20")
    return write_text("m.csv", "video,audio,boxes,labels,wearer,split", "v.mkv,a.wav,b.csv,a.rttm,me,train")


def test_a_full_disk_at_any_write_is_a_clear_error_and_resumes(short, monkeypatch):
    written, write = [], writer.write_atomically

    def write_or_fail(path, *rest):
        written.append(path)
        if len(written) == full_at:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        write(path, *rest)

    monkeypatch.setattr(writer, "write_atomically", write_or_fail)
    full_at = 0
    whole = extract(short, "whole")
    for full_at in range(len(written), 0, -4):
        written.clear()
        result = run("egocache", "extract", "--manifest", short, "--out", full_at, *SMALL_FLAGS)
        assert result.status == 1
        assert f"No space left on device: '{written[-1]}'" in result.err
        assert_same_arrays(extract(short, str(full_at)), whole)


def test_a_finished_cache_loads_no_model_and_writes_nothing(short, monkeypatch):
    def times():
        return {
            path: path.stat().st_mtime_ns
            for path in Path("cache").rglob("*")
            if path.is_file() and ".locks" not in path.parts
        }

    extract(short, "cache")
    before = times()
    forbid_loading(monkeypatch)
    assert summary(short, "cache").extracted == 0
    assert times() == before


def test_other_settings_are_refused_with_the_difference(short):
    extract(short, "cache")
    with pytest.raises(
        EgocacheError, match=r"global\.refresh: 'ptr' in the cache, 'commit' now\n.*context: 8 in the cache, 4"
    ):
        extract(short, "cache", context=4, refresh="commit")


def test_streams_can_be_added_one_at_a_time(short):
    assert extract(short, "cache", streams=["audio"]).recordings["v"].arrays == (
        "time",
        "frame_time",
        "slots",
        "audio",
        "audio_valid",
    )
    for stream in ("visual", "people", "global"):
        cache = extract(short, "cache", streams=[stream])
    assert_same_arrays(cache, extract(short, "whole"), 2e-3)


def test_changed_labels_and_boxes_need_no_model(short, monkeypatch):
    extract(short, "cache")
    write_text("a.rttm", rttm_line("me", 0.5, 1), rttm_line("ann", 1.5, 0.5))
    write_text("b.csv", "time,person,x1,y1,x2,y2", "1.5,bo,9,9,50,30", "1.5,ann,0,0,20,20")
    short.write_text(short.read_text().replace("me,train", "ann,test"))
    fresh = extract(short, "fresh")
    forbid_loading(monkeypatch)
    updated = extract(short, "cache")
    assert_same_arrays(updated, fresh)
    recording = updated.recordings["v"]
    assert (recording.split, recording.wearer, recording.speech()) == ("test", 1, fresh.recordings["v"].speech())


def test_changed_media_is_extracted_again_but_touched_media_is_not(short):
    extract(short, "cache")
    noise_wav("a.wav", 2.2)
    assert summary(short, "cache").extracted == 0
    noise_wav("a.wav", 2.2, seed=1)
    assert summary(short, "cache").extracted == 11
    assert_same_arrays(open_cache("cache"), extract(short, "fresh"))


def test_recordings_come_and_go(short, caplog):
    extract(write_text("n.csv", "id,audio", "a,a.wav", "b,a.wav"), "cache")
    assert summary(write_text("n.csv", "id,audio", "b,a.wav", "c,a.wav"), "cache").extracted == 11
    assert list(open_cache("cache").recordings) == ["b", "c"]
    assert "(the files stay): a" in caplog.text


@pytest.mark.parametrize("fits", [2, 0])
def test_out_of_memory_means_a_smaller_batch(short, monkeypatch, caplog, fits):
    write_media("v.mkv", noise_frames(4.2))
    noise_wav("a.wav", 4.2)
    whole, think = extract(short, "whole"), Thinker.__call__

    def cramped(self, windows, *rest):
        if len(windows) > 10 * fits:
            raise torch.OutOfMemoryError
        return think(self, windows, *rest)

    monkeypatch.setattr(Thinker, "__call__", cramped)
    if fits:
        assert_same_arrays(extract(short, "cache"), whole, 2e-3)
        assert "going on with 2 blocks" in caplog.text
    else:
        with pytest.raises(EgocacheError, match="out of GPU memory with one block"):
            extract(short, "cache")


def test_a_half_done_update_of_the_labels_is_not_a_finished_cache(short):
    def manifest(wearer):
        return write_text("n.csv", "id,audio,labels,wearer", *(f"{name},a.wav,a.rttm,{wearer}" for name in "ab"))

    extract(manifest("me"), "cache")
    assert extract(manifest("ann"), "cache", {"shard": (0, 2)}).unfinished() == ("b",)
    assert "b: is out of date" in run("egocache", "verify", "cache").err
    assert "out of date" in run("heads", "fit", "--features", "cache", "--fusion", "audio").err
    assert summary(manifest("ann"), "cache").extracted == 0
    assert open_cache("cache").unfinished() == ()


@pytest.mark.parametrize(("row", "cause"), [("v,gone.mkv,a.wav", "no such file"), ("v,,a.wav", "has none now")])
def test_a_finished_recording_whose_video_goes_is_unfinished_and_loses_nothing(short, row, cause):
    def manifest(row):
        return write_text("n.csv", "id,video,audio", row, "other,,a.wav")

    extract(manifest("v,v.mkv,a.wav"), "cache")
    assert cause in summary(manifest(row), "cache").faults["v"]
    assert open_cache("cache").unfinished() == ("v",)
    assert summary(manifest("v,v.mkv,a.wav"), "cache").extracted == 0
    assert open_cache("cache").unfinished() == ()


def test_other_content_under_the_same_name_size_and_time_is_noticed(short):
    extract(short, "cache")
    time = Path("a.wav").stat().st_mtime_ns
    os.utime(noise_wav("a.wav", 2.2, seed=1), ns=(time, time))
    assert summary(short, "cache").extracted == 11


def test_media_that_changes_during_the_run_is_not_stored(short, monkeypatch):
    think = Thinker.__call__
    monkeypatch.setattr(Thinker, "__call__", lambda *arguments: noise_wav("a.wav", 2.2, seed=1) and think(*arguments))
    assert "changed while it was being extracted" in summary(short, "cache").faults["v"]
    assert not Path("cache/recordings/v/features.zarr/global/c").exists()


def test_people_are_pooled_from_stored_tokens_only_if_those_are_theirs(short, monkeypatch):
    for name, tokens in (("same", 8), ("other", 2)):
        extract(short, name, streams=["visual"], frame_tokens=tokens)
    assert summary(short, "other", streams=["people"]).extracted == 11
    forbid_loading(monkeypatch)
    pooled = (extract(short, name, streams=["people"]).recordings["v"].read("pooled") for name in ("same", "other"))
    assert np.array_equal(*pooled)


@pytest.mark.parametrize(("options", "stream"), [({"channel": 1}, "visual"), ({"boxes": "head"}, "audio")])
def test_one_stream_s_options_cannot_undo_another_stream(sample, cache_copy, options, stream):
    with pytest.raises(EgocacheError, match="was made with other settings"):
        summary(Inputs(dataset="easycom", root=sample, **options), cache_copy, streams=[stream])
