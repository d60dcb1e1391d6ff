"""verify, copy and merge, on folders and over loopback HTTP and S3."""

import functools
import http.server
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray

import egocache
from egocache import EgocacheError, Inputs, open_cache
from egocache.store.folders import LocalFolder
from tests.support.caches import FIRST, flip
from tests.support.commands import assert_same_arrays, extract, run, summary
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text

SPOILS = [Path.unlink, lambda path: os.truncate(path, path.stat().st_size // 2), lambda path: flip(path, 20)]


def files(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file() and ".locks" not in path.parts)


@pytest.fixture
def inputs(sample):
    return Inputs(dataset="easycom", root=sample)


@pytest.fixture(scope="module")
def one_session(sample, tmp_path_factory):
    """The sample's first recording alone, and its cache."""
    folder = tmp_path_factory.mktemp("one")
    shutil.copytree(sample, folder / "sample", ignore=shutil.ignore_patterns("Session_[45]"))
    inputs = Inputs(dataset="easycom", root=folder / "sample")
    return inputs, extract(inputs, folder / "cache", context=2)


@pytest.mark.parametrize("spoil", SPOILS, ids=["missing", "truncated", "altered"])
def test_verify_names_any_damaged_file(one_session, spoil):
    cache_copy = shutil.copytree(one_session[1].path, Path("cache").absolute())
    assert egocache.verify(cache_copy) == []
    for path in files(cache_copy / "recordings" / FIRST):
        whole = path.read_bytes()
        spoil(path)
        (problem,) = egocache.verify(cache_copy, progress=False)
        assert problem.startswith(f"{path}: ")
        path.write_bytes(whole)


@pytest.mark.parametrize("spoil", SPOILS, ids=["missing", "truncated", "altered"])
@pytest.mark.parametrize(
    ("name", "redone"),
    [
        ("features.zarr/visual/c/0/0/0/0", 30),
        ("features.zarr/pooled/c/0/0", 0),
        ("features.zarr/global/zarr.json", 0),
        ("features.zarr/zarr.json", 0),
        ("speech.parquet", 0),
        ("recording.json", 30),
        ("../../cache.json", 0),
    ],
)
def test_extract_then_redoes_only_that_part(one_session, spoil, name, redone):
    inputs, whole = one_session
    cache_copy = shutil.copytree(whole.path, Path("cache").absolute())
    spoil(cache_copy / "recordings" / FIRST / name)
    result = run("egocache", "verify", cache_copy)
    assert result.status == 1
    assert name.lstrip("./") in result.err
    assert summary(inputs, cache_copy, context=2).extracted == redone
    assert run("egocache", "verify", cache_copy).status == 0
    assert_same_arrays(open_cache(cache_copy), whole)
    assert len(files(cache_copy)) == len(files(whole.path))


def test_mending_one_recording_leaves_the_others_alone(inputs, sample_cache, cache_copy):
    (cache_copy / "recordings" / FIRST / "recording.json").unlink()
    assert summary(inputs, cache_copy).extracted == 30
    assert_same_arrays(open_cache(cache_copy), sample_cache)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"streams": ["audio"]}, "give --streams"), ({"context": 4}, "other settings")]
)
def test_a_lost_index_is_not_replaced_by_another_command_s(inputs, cache_copy, settings, cause):
    (cache_copy / "cache.json").unlink()
    before = files(cache_copy)
    with pytest.raises(EgocacheError, match=cause):
        summary(inputs, cache_copy, **settings)
    assert files(cache_copy) == before


def test_a_smaller_copy_is_a_cache_in_its_own_right(inputs, sample_cache):
    result = run("egocache", "copy", sample_cache.path, "small", "--streams", "global,audio", "--split", "train,dev")
    assert result.status == 0
    assert egocache.verify("small") == []
    small = open_cache("small")
    assert small.expected == sample_cache.expected[1:]
    for name, recording in small.recordings.items():
        dataset = xarray.open_zarr(f"small/recordings/{name}/features.zarr", chunks=None)
        assert set(dataset.variables) == {
            "time",
            "frame_time",
            "slots",
            "global",
            "global_valid",
            "audio",
            "audio_valid",
        }
        assert np.array_equal(dataset["global"], sample_cache.recordings[name].read("global"))
        assert recording.speech() == sample_cache.recordings[name].speech()
    assert run("heads", "fit", "--features", "small", "--fusion", "global+audio", "--eval", "dev").status == 0
    assert_same_arrays(extract(inputs, "small"), sample_cache, 2e-3)


def test_copy_refuses_damage_then_resumes_and_mends(sample_cache, cache_copy):
    flip(shard := cache_copy / "recordings" / FIRST / "features.zarr/audio/c/0/0", 9)
    with pytest.raises(EgocacheError, match="audio/c/0/0: doesn't match its recorded hash"):
        egocache.copy(cache_copy, "copy")
    assert FIRST in open_cache("copy").unfinished()
    assert_same_arrays(egocache.copy(sample_cache.path, "copy"), sample_cache)
    untouched = {path: path.stat().st_mtime_ns for path in cache_copy.glob("recordings/*/*/*/c/0/0") if path != shard}
    assert_same_arrays(egocache.copy("copy", cache_copy), sample_cache)
    assert untouched == {path: path.stat().st_mtime_ns for path in untouched}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["new", "--streams", "smell"], "choose from global, audio, visual, people"),
        (["new", "--split", "val"], "choose from train, dev, test"),
        (["cache", "--streams", "audio"], "holds other files or another cache"),
        (["."], "holds other files and no cache"),
        (["nothing://a/b"], "Protocol not known"),
    ],
)
def test_copy_refuses_and_changes_nothing(cache_copy, arguments, cause):
    before = {path: path.read_bytes() for path in files(".")}
    result = run("egocache", "copy", cache_copy, *arguments)
    assert result.status == 1
    assert cause in result.err
    assert {path: path.read_bytes() for path in files(".")} == before


def test_merging_streams_and_splits_gives_the_whole_back(sample_cache):
    egocache.copy(sample_cache.path, "a", streams=["global", "audio"])
    egocache.copy(sample_cache.path, "b", streams=["audio", "visual", "people"], splits=["train"])
    egocache.copy(sample_cache.path, "c", splits=["dev", "test"])
    assert len(egocache.merge(["a", "b"], "ab").unfinished()) == 2
    assert run("egocache", "merge", "ab", "c", "--out", "whole").status == 0
    assert egocache.verify("whole") == []
    assert_same_arrays(open_cache("whole"), sample_cache)


def test_shards_extracted_apart_merge(inputs, sample_cache):
    parts = [extract(inputs, str(index), {"shard": (index, 2)}).path for index in range(2)]
    with pytest.raises(EgocacheError, match="is unfinished"):
        egocache.copy(parts[0], "copy")
    assert_same_arrays(egocache.merge(parts, "whole"), sample_cache)


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ("b,a.wav,train,h", {"context": 4}, r"the ids of global differ \(context: 8 against 4\)"),
        ("a,b.wav,train,g", {}, "a differs in its media"),
        ("a,a.wav,dev,g", {}, "a differs in its split"),
        ("b,b.wav,test,g", {}, "group 'g' would be on both sides of the split"),
    ],
)
def test_merge_refuses_what_disagrees(row, settings, cause):
    noise_wav("a.wav", 1), noise_wav("b.wav", 1, seed=1)
    extract(write_text("m.csv", "id,audio,split,group", "a,a.wav,train,g"), "one")
    extract(write_text("m.csv", "id,audio,split,group", row), "two", **settings)
    with pytest.raises(EgocacheError, match=cause):
        egocache.merge(["one", "two"], "both")
    assert not Path("both").exists()


def test_a_read_only_cache_works(cache_copy, monkeypatch):
    """Permissions don't bind root, so the cache is also shown to be left as it was."""
    shutil.rmtree(cache_copy / ".locks")
    paths = [cache_copy, *cache_copy.rglob("*")]
    for path in paths:
        path.chmod(path.stat().st_mode & 0o555)
    times = [path.stat().st_mtime_ns for path in paths]
    assert [run("egocache", name, cache_copy).status for name in ("info", "verify")] == [0, 0]
    assert run("egocache", "copy", cache_copy, "copy").status == 0
    assert run("heads", "fit", "--features", cache_copy, "--fusion", "sva").status == 0
    assert [path.stat().st_mtime_ns for path in paths] == times

    def refuse(*_):
        raise PermissionError

    flip(Path("copy/recordings", FIRST, "speech.parquet"), 9)
    monkeypatch.setattr(LocalFolder, "write", refuse)
    assert len(egocache.verify("copy")) == 1


@pytest.fixture
def served(tmp_path):
    """A plain file server that can't list folders or send ranges."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, _):
            self.send_error(404)

        def do_GET(self):
            self.send_error(403) if "private" in self.path else super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_over_http(served, sample_cache, cache_copy):
    url = f"{served}/cache/"
    assert run("egocache", "info", url).out.splitlines()[1:] == run("egocache", "info", cache_copy).out.splitlines()[1:]
    assert run("egocache", "verify", url).status == 0
    assert_same_arrays(egocache.copy(url, "copy"), sample_cache)
    assert_same_arrays(open_cache(url), sample_cache)
    (cache_copy / "recordings" / FIRST / "boxes.parquet").unlink()
    assert egocache.verify(url) == [f"{url}recordings/{FIRST}/boxes.parquet: is missing"]
    assert "is not a cache" in run("egocache", "info", f"{served}/nothing").err
    assert "403" in run("egocache", "verify", f"{served}/private").err
    assert "HTTP can only be read" in run("egocache", "copy", "copy", f"{served}/up").err
    assert "`egocache copy` it to a folder" in run("heads", "fit", "--features", url, "--fusion", "audio").err


def test_over_s3(sample_cache, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("flask")  # moto's server needs it
    moto_server = pytest.importorskip("moto.server")
    (server := moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    settings = {"ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()), "EC2_METADATA_DISABLED": "true"}
    for name, value in (
        settings | {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        (bucket := s3fs.S3FileSystem()).mkdir("caches")
        assert run("egocache", "copy", sample_cache.path, "s3://caches/c", "--split", "test").status == 0
        assert "state     finished" in run("egocache", "info", "s3://caches/c").out
        assert egocache.verify("s3://caches/c") == []
        assert_same_arrays(
            egocache.copy("s3://caches/c", "back"), egocache.copy(sample_cache.path, "direct", splits=["test"])
        )
        bucket.pipe_file(f"caches/c/recordings/{FIRST}/speech.parquet", b"short")
        assert "speech.parquet: is truncated" in run("egocache", "verify", "s3://caches/c").err
        assert "another cache" in run("egocache", "copy", sample_cache.path, "s3://caches/c").err
    finally:
        server.stop()


def test_info_s_track_figures_worked_by_hand():
    write_media("v.mkv", noise_frames(4))
    # Of the 8 slots, Ann is in 0, 1 and 4, and Bo in 1. Her box at 2.7 s is too old for slot 6.
    shown = [(0, "ann"), (0.25, "ann"), (2, "ann"), (2.7, "ann"), (0.5, "bo")]
    write_text("b.csv", "time,person,x1,y1,x2,y2", *(f"{time},{who},0,0,9,9" for time, who in shown))
    write_text("a.rttm", rttm_line("ann", 0, 2), rttm_line("cy", 2.9, 0.2), rttm_line("me", 0, 4))
    extract(write_text("m.csv", "video,boxes,labels,wearer", "v.mkv,b.csv,a.rttm,me"), "cache", streams=["audio"])
    last = run("egocache", "info", "cache").out.splitlines()[-1]
    assert last.split() == ["train", "1", "37.5%", "0.50", "(max", "2)", "1.5", "60.0%"]


def test_two_copies_to_one_folder_leave_it_sound(sample_cache):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: egocache.copy(sample_cache.path, "copy", progress=False), range(3)))
    assert egocache.verify("copy") == []


def test_a_damaged_index_is_mended_only_by_a_copy_of_the_same_cache(sample_cache, cache_copy):
    os.truncate(cache_copy / "cache.json", 100)
    with pytest.raises(EgocacheError, match="another cache"):
        egocache.copy(sample_cache.path, cache_copy, splits=["test"])
    assert_same_arrays(egocache.copy(sample_cache.path, cache_copy), sample_cache)
