"""Trained weights and real media, where an error that is small beside a row can hide a wrong row."""

from itertools import product
from pathlib import Path

import av
import numpy as np
import pytest
import zarr

import egocache
from egocache import Execution, Inputs
from egocache.auditing.cache import ROW_LIMITS
from egocache.auditing.contrast import RowPairs, check_contrast
from egocache.backbones import RELEASES
from tests.support.commands import extract
from tests.support.media_files import grey, write_media, write_text, write_wav
from tests.support.trained import SMOLLM2, TrainedParts

MISSED = "change from row to row that is missed"
SPOILT = {
    "late": lambda rows: np.concatenate([rows[:1], rows[:-1]]),
    "constant": lambda rows: np.broadcast_to(rows.mean(0), rows.shape),
    "swapped": lambda rows: rows[[0, 1, 2, 3, 4, 6, 5, *range(7, len(rows))]],
}
pytestmark = pytest.mark.usefixtures("widened_products")


def failures(cache, manifest, weights, samples):
    quiet = Execution(progress=False)
    checks = egocache.audit(cache, Inputs(manifest=manifest), weights=weights, samples=samples, execution=quiet)
    return {check.name for check in checks if not check.passed}


def excerpt(path, seconds):
    """The start of a video, with just the frames that the slots show."""
    with av.open(str(path)) as media:
        frames = [(round(1000 * each.time), each) for each in media.decode(video=0) if each.time < seconds]
        shown = {-(-ms // 500): (ms, each) for ms, each in frames}.values()
        pictures = [(ms, each.to_ndarray(format="rgb24")) for ms, each in shown]
    with av.open(str(path)) as media:
        mono = av.AudioResampler("s16", "mono", 16_000)
        sound = np.hstack([part.to_ndarray()[0] for each in media.decode(audio=0) for part in mono.resample(each)])
    return write_media("excerpt.mkv", pictures, [(0, sound[: 16_000 * seconds])], 16_000)


@pytest.mark.slow
def test_a_true_16_bit_cache_passes_and_late_constant_or_swapped_rows_fail(download, data):
    """One test, so that the checkpoint is built once however tests are shared out."""
    whisper, files = RELEASES["whisper"], ["model.safetensors"]
    folders = download(SMOLLM2, "main", files), download(whisper.repository, whisper.revision, files)
    TrainedParts(*folders).save(weights := Path("weights"))
    manifest = write_text("m.csv", "id,video", f"nasa,{excerpt(data / 'media/multistream_nasa.mp4', 4)}")
    settings = {"backbone": "qwen3b", "weights": weights, "context": 2, "frame_tokens": 4, "streams": ["global"]}
    rounded = extract(manifest, "true", dtype="bfloat16", **settings).recordings["nasa"].read("global")
    assert failures("true", manifest, weights, samples=1) == set()

    exact = extract(manifest, "exact", **settings).recordings["nasa"].read("global")
    finer = extract(manifest, "finer", dtype="float16", **settings).recordings["nasa"].read("global")
    lengths = np.linalg.norm(exact, axis=(1, 2))
    assert np.median(np.linalg.norm(np.diff(exact, axis=0), axis=(1, 2)) / lengths[1:]) < 0.15  # the limit by length
    worst = [(np.linalg.norm(rows - exact, axis=(1, 2)) / lengths).max() for rows in (finer, rounded)]
    assert worst[0] < min(ROW_LIMITS["float16"] / 2, worst[1] / 3)
    for first, (dtype, made) in product((0, 10), {"bfloat16": rounded, "float16": finer}.items()):
        stored, true = (rows[first : first + 10].reshape(10, -1) for rows in (made, exact))
        for name, spoil in {"true": np.copy, **SPOILT}.items():
            passed = [check.passed for check in check_contrast("global", [RowPairs(spoil(stored), true, "")], dtype)]
            assert all(passed) == (name == "true"), (name, first, dtype)

    zarr.open_array("true/recordings/nasa/features.zarr/global")[:] = SPOILT["late"](rounded)
    assert MISSED in failures("true", manifest, weights, samples=1)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_rows_that_truly_are_constant_pass(dtype):
    write_text("m.csv", "video,audio", f"{write_media('v.mkv', [(ms, grey(90)) for ms in range(0, 4000, 250)])},a.wav")
    write_wav("a.wav", np.zeros(4 * 48_000, np.int16))
    extract("m.csv", "cache", dtype=dtype)
    assert failures("cache", "m.csv", None, samples=2) == set()
