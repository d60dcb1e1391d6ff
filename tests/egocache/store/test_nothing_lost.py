"""No command deletes or replaces a file that it didn't write, or features that it won't make again."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from zarr.codecs import Crc32cCodec

import egocache
from egocache import open_cache
from tests.support.commands import SMALL_FLAGS, assert_same_arrays, extract, run, summary
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text
from tests.support.planted import forged

FOLDER = Path("cache/recordings/v")
INDEX, RECORD = Path("cache/cache.json"), FOLDER / "recording.json"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write_media(folder / "v.mkv", noise_frames(1))
    noise_wav(folder / "a.wav", 1)
    write_text(folder / "a.rttm", rttm_line("me", 0, 1))
    write_text(folder / "b.csv", "time,person,x1,y1,x2,y2", "0.5,ann,0,0,20,20")
    extract(write_text(folder / "m.csv", "video,audio,boxes", "v.mkv,a.wav,b.csv"), folder / "cache")
    return folder


@pytest.fixture(autouse=True)
def here(study, in_an_empty_folder):
    shutil.copytree(study, ".", dirs_exist_ok=True)


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".locks" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def put(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def run_extract(*flags, out="cache"):
    return run("egocache", "extract", "--manifest", "m.csv", "--out", out, *SMALL_FLAGS, *flags)


def assert_refused(command, cause, folder=FOLDER):
    before, result = contents(folder), command()
    assert (result.status, cause in result.err) == (1, True), result.err
    assert contents(folder) == before


def edit_record():
    RECORD.write_text(RECORD.read_text().replace('"train"', '"test"'))


def change_media():
    noise_wav("a.wav", 1, seed=1)


def change_boxes():
    write_text("b.csv", "time,person,x1,y1,x2,y2", "0.5,ann,9,9,40,30")


def add_labels():
    write_text("m.csv", "video,audio,boxes,labels,wearer", "v.mkv,a.wav,b.csv,a.rttm,me")


WRITERS = {
    "extract": lambda: run_extract(out="mine"),
    "copy": lambda: run("egocache", "copy", "cache", "mine"),
    "merge": lambda: run("egocache", "merge", "cache", "cache", "--out", "mine"),
}


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize(
    "files",
    [
        {"recordings/v/speech.parquet": "mine", "recordings/v/features.zarr/global/zarr.json": "{}"},
        {"recordings/v/recording.json": '{"id": "v"}'},
        {"recordings/v.wav": "mine"},
        {"cache.json": '{"format_version": 1, "hits": 3}', "recordings/v/notes.txt": "mine"},
        {"cache.json": "mine"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_folder_of_the_user_s_is_refused(command, files):
    put("mine", files)
    assert_refused(WRITERS[command], "mine: holds other files and no cache", "mine")
    assert not Path("mine/.locks").exists()


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("harm", ["killed early", "both cut short", "both zeroed", "both gone"])
def test_a_cache_of_ours_is_still_mended(command, harm):
    shutil.copytree("cache", "mine")
    if harm == "killed early":
        shutil.rmtree("mine/recordings/v")
        put("mine", {"recordings/v/.partial": "half", ".partial": "half"})
    for path in Path("mine").glob("**/[cr]*.json"):
        if harm == "both gone":
            path.unlink()
        else:
            path.write_bytes(bytes(9) if harm == "both zeroed" else path.read_bytes()[:50])
    assert WRITERS[command]().status == 0
    assert egocache.verify("mine") == []
    assert_same_arrays(open_cache("mine"), open_cache("cache"))


@pytest.mark.parametrize("change", [change_media, change_boxes, edit_record, RECORD.unlink])
def test_the_user_s_files_inside_a_cache_stay(change):
    mine = dict.fromkeys(["speech.parquet", "features.zarr/mine/c/0", "features.zarr/pooled/notes.txt"], "mine")
    put(FOLDER, mine)
    change()
    assert_same_arrays(extract("m.csv", "cache"), extract("m.csv", "fresh"))
    assert {name: (FOLDER / name).read_text() for name in mine} == mine
    assert contents(FOLDER).keys() == contents("fresh/recordings/v").keys() | mine.keys()


def test_our_own_files_that_are_no_longer_due_go():
    write_text("m.csv", "video,audio", "v.mkv,a.wav")
    extract("m.csv", "cache"), extract("m.csv", "fresh")
    assert [path.relative_to("cache") for path in sorted(FOLDER.rglob("*"))] == [
        path.relative_to("fresh") for path in sorted(Path("fresh/recordings/v").rglob("*"))
    ]


def test_a_file_of_the_user_s_where_ours_would_go_is_named():
    put(FOLDER, {"speech.parquet": "mine"})
    add_labels()
    assert_refused(run_extract, "speech.parquet: is in the way")
    (FOLDER / "speech.parquet").unlink()
    put("cache/recordings/new", {"recording.json": "mine"})
    write_text("m.csv", "id,audio", "new,a.wav")
    assert_refused(run_extract, "new/recording.json: is in the way", "cache/recordings")


def test_a_copy_replaces_no_file_of_the_user_s_in_an_earlier_copy():
    put("mine", {"cache.json": INDEX.read_text(), "recordings/v/boxes.parquet": "mine"})
    assert_refused(WRITERS["copy"], "boxes.parquet: is in the way", "mine")


@pytest.mark.parametrize(
    ("change", "lost", "cure"),
    [
        (edit_record, "global, people, visual", "global,audio,visual,people"),
        (RECORD.unlink, "global, people, visual", "global,audio,visual,people"),
        (change_media, "global, people, visual", "global,audio,visual,people"),
        (change_boxes, "people", "audio,people"),
    ],
)
def test_features_that_would_not_be_made_again_are_kept_and_the_cure_works(change, lost, cure):
    change()
    message = f"would not make {lost} again, so nothing was deleted. To go on, give --streams {cure},"
    assert_refused(lambda: run_extract("--streams", "audio"), message)
    assert run_extract("--streams", cure).status == 0
    assert egocache.verify("cache") == []
    assert_same_arrays(open_cache("cache"), extract("m.csv", "fresh"))


def test_they_are_kept_when_cache_json_is_damaged_too():
    edit_record(), os.truncate(INDEX, 50)
    shutil.copytree("cache", "mine")
    assert_refused(lambda: run_extract("--streams", "audio"), "give --streams global,audio,visual,people", "cache")
    extract("m.csv", "small", streams=["audio"])
    assert_refused(lambda: run("egocache", "copy", "small", "mine"), "another cache", "mine")


@pytest.mark.parametrize(("row", "kind", "damaged"), [("v,,a.wav", "video", True), ("v,v.mkv,", "audio", False)])
def test_they_are_kept_when_their_media_is_gone(row, kind, damaged):
    if damaged:
        edit_record()
    write_text("m.csv", "id,video,audio", row)
    assert_refused(run_extract, f"was extracted with {kind}, and has none now")


def test_a_command_with_two_models_remakes_what_one_alone_may_not_delete(small_encoders, monkeypatch):
    monkeypatch.setattr("egocache.backbones.weights.hub.fetch", lambda _, file: small_encoders["whisper"] / file)
    both = {"audio_encoder": "whisper", "streams": ["global", "audio"]}
    extract("m.csv", "mixed", **both)
    change_media()
    assert "would not make audio again" in summary("m.csv", "mixed", streams=["global"]).faults["v"]
    assert_same_arrays(extract("m.csv", "mixed", **both), extract("m.csv", "fresh", **both))


@pytest.fixture
def later():
    """Adds a stream as a later release would, and gives its files."""
    before, store = contents(FOLDER), FOLDER / "features.zarr"
    options = {"shards": (4, 2), "chunks": (2, 2), "compressors": Crc32cCodec(), "dimension_names": ("look", "xy")}
    zarr.create_array(store, name="gaze2", data=np.arange(1, 21, dtype=np.int16).reshape(10, 2), **options)
    zarr.consolidate_metadata(store)
    put(FOLDER, {"gaze/calibration.json": "[1]"})
    added = {name: data for name, data in contents(FOLDER).items() if data != before.get(name)}
    with forged(INDEX) as index:
        index["streams"]["gaze"] = index["streams"]["audio"] | {"id": "gaze-id", "unit": "degrees"}
    with forged(RECORD) as record:
        record["streams"]["gaze"] = {"id": "gaze-id", "arrays": {"time": 1, "gaze2": 2}, "provenance": []}
        for name, data in added.items():
            record["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    del added["features.zarr/zarr.json"]
    return added


def assert_holds_gaze(cache, files):
    record = json.loads(Path(cache, "recordings/v/recording.json").read_text())
    assert json.loads(Path(cache, "cache.json").read_text())["streams"]["gaze"]["unit"] == "degrees"
    assert "gaze" in record["streams"] and files.keys() <= record["files"].keys()
    assert files.items() <= contents(f"{cache}/recordings/v").items()
    assert xarray.open_zarr(f"{cache}/recordings/v/features.zarr", chunks=None)["gaze2"].sum() == 210
    assert egocache.verify(cache) == []


def test_a_later_release_s_stream_is_passed_on_by_every_command(later, study):
    assert_same_arrays(open_cache("cache"), open_cache(study / "cache"))
    assert "also holds gaze" in run("egocache", "info", "cache").err
    assert_holds_gaze(egocache.copy("cache", "whole").path, later)
    assert_holds_gaze(egocache.merge([study / "cache", "cache"], "merged").path, later)
    egocache.copy("cache", "without", streams=["audio"])
    assert "gaze" not in str(contents("without")) and egocache.verify("without") == []
    egocache.copy("cache", "part", streams=["gaze"])
    add_labels()
    for cache in ("cache", "part"):
        assert run_extract(out=cache).status == 0
        assert_holds_gaze(cache, later)
    (FOLDER / "gaze/calibration.json").write_text("[2]")
    assert "calibration.json: doesn't match" in run("egocache", "verify", "cache").err


@pytest.mark.parametrize("change", [change_media, change_boxes, edit_record, INDEX.unlink])
def test_a_later_release_s_stream_is_never_given_up(later, change):
    change()
    assert_refused(run_extract, "upgrade")


def test_two_ids_of_a_later_release_s_stream_do_not_merge(later):
    shutil.copytree("cache", "other")
    with forged(Path("other/cache.json")) as index:
        index["streams"]["gaze"]["id"] = "another"
    assert "the ids of gaze differ" in run("egocache", "merge", "cache", "other", "--out", "both").err


FILE = {"size": 1, "sha256": ""}


@pytest.mark.parametrize(
    ("path", "keys", "entries", "cause"),
    [
        *(
            (RECORD, ["files"], {name: FILE}, "no file of a cache")
            for name in ("../x", "/x", "gaze/../../x", "a\\..\\x", "recording.json", ".partial", "features.zarr/../x")
        ),
        (RECORD, ["files", "gaze/calibration.json"], {"size": 10**15}, "outside the limits"),
        (RECORD, ["streams", "gaze", "arrays"], {"../x": 1}, "with the arrays"),
        (RECORD, ["streams", "gaze", "arrays"], {"gaze2": 10**9}, "number of dimensions"),
        (INDEX, ["streams", "gaze"], {"width": 10**12}, "a stream's width"),
        (INDEX, ["streams", "gaze"], {"id": "\x1b]0;title\x07"}, "not a short printable name"),
    ],
)
def test_a_later_release_s_stream_is_held_to_the_limits(later, path, keys, entries, cause):
    with forged(path) as content:
        for key in keys:
            content = content[key]
        content |= entries
    for command in (["info", "cache"], ["verify", "cache"], ["copy", "cache", "copy"]):
        assert_refused(lambda command=command: run("egocache", *command), cause)


def test_a_later_release_s_array_may_name_no_other_codec(later):
    path = FOLDER / (name := "features.zarr/gaze2/zarr.json")
    path.write_bytes(data := later[name].replace(b'"crc32c"', b'"numcodecs.pickle"', 1))
    with forged(RECORD) as record:
        record["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    for command in (["verify", "cache"], ["copy", "cache", "copy"]):
        assert "an unknown dtype, codec or chunking" in run("egocache", *command).err
