"""Trained weights and real media, where an error that is small beside a row can hide a wrong row."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from commands import extract, run
from media_files import grey, write_media, write_text, write_wav
from trained import SMOLLM2, TrainedParts

import egocache
from egocache import Execution, Inputs
from egocache.auditing.contrast import RowPairs, check_contrast
from egocache.backbones import RELEASES

MISSED = "change from row to row that is missed"
SPOILT = {
    "late": lambda rows: np.concatenate([rows[:1], rows[:-1]]),
    "constant": lambda rows: np.broadcast_to(rows.mean(0), rows.shape),
    "swapped": lambda rows: rows[[0, 1, 2, 3, 4, 6, 5, *range(7, len(rows))]],
}


def failures(cache, manifest, weights, samples):
    quiet = Execution(progress=False)
    checks = egocache.audit(cache, Inputs(manifest=manifest), weights=weights, samples=samples, execution=quiet)
    return {check.name for check in checks if not check.passed}


def test_a_true_bfloat16_cache_passes_and_late_constant_or_swapped_rows_fail(download, data):
    """One test, so that the checkpoint is built once however tests are shared out."""
    whisper, files = RELEASES["whisper"], ["model.safetensors"]
    folders = download(SMOLLM2, "main", files), download(whisper.repository, whisper.revision, files)
    TrainedParts(*folders).save(weights := Path("weights"))
    manifest = write_text("m.csv", "id,video", f"nasa,{data / 'media/multistream_nasa.mp4'}")
    settings = {"backbone": "qwen3b", "weights": weights, "context": 4, "streams": ["global"]}
    rounded = extract(manifest, "true", {"audit": True}, dtype="bfloat16", **settings).recordings["nasa"].read("global")
    assert "audit     passed" in run("egocache", "info", "true").out
    assert failures("true", manifest, weights, samples=2) == set()

    exact = extract(manifest, "exact", **settings).recordings["nasa"].read("global")
    lengths = np.linalg.norm(exact, axis=(1, 2))
    assert np.median(np.linalg.norm(np.diff(exact, axis=0), axis=(1, 2)) / lengths[1:]) < 0.15  # the limit by length
    for first in range(0, 60, 10):
        stored, true = (rows[first : first + 10].reshape(10, -1) for rows in (rounded, exact))
        for name, spoil in {"true": np.copy, **SPOILT}.items():
            passed = [
                check.passed for check in check_contrast("global", [RowPairs(spoil(stored), true, "")], "bfloat16")
            ]
            assert all(passed) == (name == "true"), (name, first)

    for name, spoil in SPOILT.items():
        shutil.copytree("true", name)
        zarr.open_array(f"{name}/recordings/nasa/features.zarr/global")[:] = spoil(rounded)
        assert MISSED in failures(name, manifest, weights, samples=1), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_truly_are_constant_pass(dtype):
    write_text("m.csv", "video,audio", f"{write_media('v.mkv', [(ms, grey(90)) for ms in range(0, 7000, 250)])},a.wav")
    write_wav("a.wav", np.zeros(7 * 48_000, np.int16))
    extract("m.csv", "cache", dtype=dtype)
    assert failures("cache", "m.csv", None, samples=4) == set()
