import hashlib
import json
import re

import numpy as np
import pytest
import torch
import xarray
import zarr
from scipy.io import wavfile

from egocache import EgocacheError, open_cache
from egocache.media.video import resize
from tests.support.caches import FIRST, flip
from tests.support.commands import extract, run
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text
from tests.support.planted import noise, talking, write_cache


def test_stored_rows_are_stock_s_from_the_files(stock):
    frames = noise_frames(5)
    write_media("v.mkv", frames)
    recording = extract(write_text("m.csv", "video,audio", f"v.mkv,{noise_wav('a.wav', 5)}"), "cache").recordings["v"]
    samples = (wavfile.read("a.wav")[1] / 2**15).astype(np.float32)
    shown = np.stack([resize(picture, (56, 84)) for _, picture in frames[::10]])
    for cutoff in (1, 10, 18, 25):
        np.testing.assert_allclose(
            recording.read("global")[cutoff - 1], stock.at_cutoff(samples, shown, cutoff), atol=1e-4
        )
    np.testing.assert_allclose(recording.read("audio")[17], stock.audio(samples[13 * 3200 : 18 * 3200]), 1e-3, 1e-4)
    np.testing.assert_allclose(recording.read("visual"), torch.stack(list(map(stock.visual, shown))), 1e-3, 1e-4)


def test_the_arrays_are_as_documented_and_plain_zarr_and_xarray_read_them(sample_cache):
    recording, store = sample_cache.recordings[FIRST], sample_cache.path / "recordings" / FIRST / "features.zarr"
    dataset, group = xarray.open_zarr(store, chunks=None), zarr.open_group(store, mode="r")
    assert {name: f"{array.dtype} {' '.join(array.dims)}" for name, array in dataset.variables.items()} == {
        "time": "float64 time",
        "frame_time": "float64 frame_time",
        "slots": "int32 time recent",
        "global": "float32 time layer global_dim",
        "audio": "float16 time audio_dim",
        "pooled": "float16 time pooled_dim",
        "visual": "float16 frame_time row column visual_dim",
        "person": "float16 frame_time track person_dim",
        "person_valid": "bool frame_time track",
        "frame_valid": "bool frame_time",
        **{f"{name}_valid": "bool time" for name in ("global", "audio", "pooled")},
    }
    for name in recording.arrays:
        assert np.array_equal(dataset[name], recording.read(name))
        assert np.array_equal(group[name][:], recording.read(name))
    assert recording.read("time").tolist() == [n / 5 for n in range(1, 31)]
    assert recording.read("slots")[:6].tolist() == [[-1, 0], [-1, 0], [0, 1], [0, 1], [0, 1], [1, 2]]


def test_any_range_of_rows_equals_zarr_s(tmp_path):
    random = np.random.default_rng(0)
    recording = open_cache(write_cache(tmp_path / "c", {"r": ("train", noise(random, 777), None)})).recordings["r"]
    group = zarr.open_group("c/recordings/r/features.zarr", mode="r")
    for name in recording.arrays:
        whole = group[name][:]
        for start, stop in [(0, 0), (299, 301), (-5, None), *random.integers(0, len(whole) + 9, (12, 2))]:
            assert np.array_equal(recording.read(name, start, stop), whole[start:stop])


@pytest.mark.parametrize("cutoffs", [1, 300, 333])
def test_the_shards_are_byte_for_byte_those_that_zarr_writes(tmp_path, cutoffs):
    rows, _ = talking(0, cutoffs)
    ours = write_cache(tmp_path / "c", {"r": ("train", rows, None)}) / "recordings/r/features.zarr"
    for name, array in zarr.open_group(ours, mode="r").arrays():
        theirs = {}
        like = zarr.from_array(theirs, data=array, fill_value=array.fill_value, config={"write_empty_chunks": True})
        like[:] = rows.get(name, array[:])
        shards = {key: data.to_bytes() for key, data in theirs.items() if key != "zarr.json"}
        assert len(shards) == -(-cutoffs // 300)
        assert {key: (ours / name / key).read_bytes() for key in shards} == shards, name


def test_every_file_is_listed_with_its_hash_and_none_holds_a_path_or_a_transcript(sample, sample_cache):
    for entry in json.loads((sample_cache.path / "cache.json").read_text())["recordings"]:
        folder = sample_cache.path / "recordings" / entry["folder"]
        found = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for content in (*found.values(), (sample_cache.path / "cache.json").read_bytes()):
            assert str(sample.parent).encode() not in content
            assert b"s a caf" not in content
        listed = {name: file["sha256"] for name, file in json.loads(found.pop("recording.json"))["files"].items()}
        assert listed == {name: hashlib.sha256(content).hexdigest() for name, content in found.items()}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), r"is truncated: \d+ of \d+ bytes"),
        (lambda path: flip(path, 100), "fails its checksum"),
        (lambda path: flip(path, -30), "fails its checksum"),
    ],
)
def test_a_damaged_shard_is_never_returned_as_data(cache_copy, spoil, cause):
    spoil(path := cache_copy / "recordings" / FIRST / "features.zarr/global/c/0/0/0")
    with pytest.raises(EgocacheError, match=f"{re.escape(str(path))}: {cause}"):
        open_cache(cache_copy).recordings[FIRST].read("global")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        (
            "cache.json",
            '"format_version": 1',
            '"format_version": 4',
            "is in format 4, and this egocache reads up to 3; upgrade",
        ),
        ("cache.json", "{", "[", "is damaged"),
        (f"recordings/{FIRST}/recording.json", '"split": "test"', '"split": "train"', "was altered"),
    ],
)
def test_altered_or_newer_metadata_is_refused(cache_copy, name, old, new, cause):
    (cache_copy / name).write_text((cache_copy / name).read_text().replace(old, new))
    result = run("egocache", "info", cache_copy)
    assert result.status == 1
    assert f"{cache_copy / name}: {cause}" in result.err


@pytest.mark.parametrize("value", [1e5, np.nan])
def test_a_value_that_float16_cannot_hold_is_an_error(tmp_path, value):
    rows = noise(np.random.default_rng(0), 20)
    rows["audio"][3, 3] = value
    with pytest.raises(EgocacheError, match="NaN or too large for float16"):
        write_cache(tmp_path / "c", {"r": ("train", rows, None)})
    assert not list(tmp_path.glob("c/recordings/r/features.zarr/audio/c/*"))


def test_info(tmp_path):
    write_text(
        "a.rttm", *(f"SPEAKER a 1 {span} <NA> <NA> {who}" for who, span in (("me", "0 1"), ("b", ".5 1"), ("c", "1 1")))
    )
    extract(write_text("m.csv", "audio,labels,wearer", f"{noise_wav('a.wav', 4)},a.rttm,me"), "cache", context=4)
    out = run("egocache", "info", "cache").out
    assert re.search(r"train +1 +20 +0.00 +25.0% +37.5% +50.0%", out)
    assert all(part in out for part in ("RANDOM WEIGHTS", "context=4", "state     finished"))
