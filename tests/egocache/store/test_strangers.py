"""A cache whose checksums and hashes all match may still be hostile. It stays only data."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from egocache.store import reader
from tests.support.caches import FIRST
from tests.support.commands import SMALL_FLAGS, run
from tests.support.planted import forged

FOLDER = Path("cache/recordings", FIRST)
COMMANDS = {
    "verify": ("egocache", "verify", "cache"),
    "info": ("egocache", "info", "cache"),
    "copy": ("egocache", "copy", "cache", "copy"),
    "fit": ("heads", "fit", "--features", "cache", "--fusion", "sva", "--epochs", 1),
}
pytestmark = pytest.mark.usefixtures("cache_copy")


def assert_refused(cause, commands=COMMANDS):
    for command in commands:
        result = run(*COMMANDS[command])
        assert result.status == 1, command
        assert cause in result.err
        assert "\x1b]" not in result.out + result.err


def put(content, path, value):
    *parents, last = path
    for key in parents:
        content = content[key]
    content[last] = value


def vouch_for(name):
    data = (FOLDER / name).read_bytes()
    with forged(FOLDER / "recording.json") as record:
        record["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("recordings", 0, "folder"), "../../elsewhere", "a folder that is not its own"),
        (("recordings", 0, "id"), "\x1b]0;title\x07", "not a short printable name"),
        (("streams", "audio", "width"), 10**12, "a stream's width is 1000000000000, outside the limits"),
        (("streams", "global", "settings", "layers"), 10**9, "the number of layers"),
        (("streams", "global", "settings"), [], "was not written by egocache"),
        (("format_version",), 4, "upgrade it"),
    ],
)
def test_a_forged_index(path, value, cause):
    with forged(Path("cache/cache.json")) as content:
        put(content, path, value)
    assert_refused(cause)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("files", "../../../outside"), {"size": 1, "sha256": ""}, "no file of a cache"),
        (("files", "/outside"), {"size": 1, "sha256": ""}, "no file of a cache"),
        (("files", "speech.parquet", "size"), 10**15, "outside the limits"),
        (("cutoffs",), 10**15, "the number of cutoffs"),
        (("streams", "audio", "arrays", "../x"), 1, "other arrays than it should"),
        (("streams", "audio", "arrays", "audio"), 10**9, "other arrays than it should"),
        (("streams", "audio", "id"), "0", "its audio stream's id differs"),
    ],
)
def test_a_forged_record(path, value, cause):
    with forged(FOLDER / "recording.json") as content:
        put(content, path, value)
    assert_refused(cause)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("shape", 0), 10**12, "is due"),
        (("data_type",), "object", "an unknown dtype, codec or chunking"),
        (
            ("codecs", 0, "configuration", "codecs", 1, "name"),
            "numcodecs.pickle",
            "an unknown dtype, codec or chunking",
        ),
    ],
)
def test_forged_array_metadata(path, value, cause):
    content = json.loads((FOLDER / (name := "features.zarr/audio/zarr.json")).read_text())
    put(content, path, value)
    (FOLDER / name).write_text(json.dumps(content))
    vouch_for(name)
    assert_refused(cause, ["verify", "copy", "fit"])


def test_slots_that_point_into_the_future():
    zarr.open_array(FOLDER / "features.zarr/slots")[:] += 1
    vouch_for("features.zarr/slots/c/0/0")
    assert_refused("names slots that its cutoffs may not see", ["fit"])


def test_tables_that_are_not_ours_or_unpack_too_large(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(reader, "MAX_SPEECH_VALUES", 5)
        assert_refused("the number of values", ["verify", "info", "fit"])
    pq.write_table(pa.table({"person": np.array(["x"])}), FOLDER / "speech.parquet")
    vouch_for("speech.parquet")
    assert_refused("other columns", ["verify", "info", "fit"])


@pytest.mark.parametrize("name", ["speech.parquet", "."])
def test_a_link_out_of_the_cache_is_neither_read_nor_written_through(sample, name):
    outside = Path(shutil.move(FOLDER / name, "outside")).absolute()
    (FOLDER / name).symlink_to(outside)
    assert_refused("leads outside the cache")
    result = run("egocache", "extract", "--dataset", "easycom", "--root", sample, "--out", "cache", *SMALL_FLAGS)
    assert "is a link" in result.err


def test_verify_s_mark_is_not_written_through_a_link():
    Path("notes.txt").write_text("mine")
    (FOLDER / ".partial").symlink_to(Path("notes.txt").absolute())
    (FOLDER / "speech.parquet").unlink()
    assert_refused("is missing", ["verify"])
    assert Path("notes.txt").read_text() == "mine"


def test_a_pipe_does_not_hang_and_an_enormous_file_is_not_read_whole():
    (FOLDER / "speech.parquet").unlink()
    os.mkfifo(FOLDER / "speech.parquet")
    assert_refused("speech.parquet: is missing")
    os.truncate("cache/cache.json", 10**11)
    assert_refused("over the limit")


def test_verify_also_checks_the_metadata_that_only_plain_zarr_reads():
    path = FOLDER / (name := "features.zarr/zarr.json")
    path.write_text(path.read_text().replace('"crc32c"', '"numcodecs.bz2"', 1))
    vouch_for(name)
    assert_refused("disagrees with the arrays' own metadata", ["verify"])
