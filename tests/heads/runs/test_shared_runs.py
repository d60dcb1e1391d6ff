"""A run that was changed or damaged is refused, in every released format as far as that format allows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import egocache
import heads
from egocache import EgocacheError
from egocache.backbones.weights.lora import TENSORS, Adapter
from tests.support.commands import fit, run
from tests.support.paths import RELEASED
from tests.support.tampering import edit, flip, reseal


def replace_scores(path, change):
    table = pq.read_table(path)
    scores = pa.array(change(table["p_wearer"].to_numpy()), pa.float32())
    pq.write_table(table.set_column(table.column_names.index("p_wearer"), "p_wearer", scores), path)


@pytest.fixture
def copy(deaf_and_keen):
    return shutil.copytree(deaf_and_keen[1].path, Path("copy"))


def test_a_flipped_bit_or_a_missing_file_is_named_on_opening(copy):
    paths = [path for path in copy.rglob("*") if path.is_file()]
    assert len(paths) == 9
    (copy / "notes.txt").write_text("A file of the user's is no damage.")
    for path in paths:
        original = path.read_bytes()
        for spoil in (lambda path: flip(path, path.stat().st_size // 2), Path.unlink):
            spoil(path)
            with pytest.raises(EgocacheError, match=f"^{path}: "):
                heads.open_run(copy)
        path.write_bytes(original)
    assert heads.open_run(copy).thresholds


def test_predictions_that_were_replaced_after_opening_are_refused(copy):
    opened = heads.open_run(copy)
    shutil.copy(copy / "seed-1/predictions.parquet", copy / "seed-0")
    with pytest.raises(EgocacheError, match=r"seed-0/predictions\.parquet: doesn't match"):
        heads.write_report([opened])


@pytest.mark.parametrize("version", [2, 3])
def test_an_edited_record_is_refused_whatever_format_it_claims(copy, version):
    edit(copy / "run.json", "stream_settings", "global", "context", to=4)
    edit(copy / "run.json", "format_version", to=version)
    with pytest.raises(EgocacheError, match=r"run\.json: doesn't match its checksum"):
        heads.open_run(copy)


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("run.json", ("calibration", "thresholds", "0", "entry_80"), "0.5", "got `str`"),
        ("run.json", ("calibration", "thresholds", "0", "entry_80"), np.nan, "it holds NaN"),
        ("run.json", ("files", "../notes.txt"), "0", "$.files"),
        ("run.json", ("files",), {}, "files has no 'metrics.json'"),
        ("metrics.json", ("mean_map",), np.nan, "it holds NaN"),
    ],
)
def test_matching_hashes_do_not_make_a_wrong_entry_right(copy, name, keys, value, message):
    edit(copy / name, *keys, to=value)
    reseal(copy)
    for command in (("eval", copy), ("compare", copy, copy), ("report", copy), ("predict", copy, "a.wav")):
        result = run("heads", *command)
        assert (result.status, f"{copy / name}: " in result.err, message in result.err) == (1, True, True), result.err


def test_scores_that_are_nan_are_no_gain(deaf_and_keen, copy):
    replace_scores(copy / "seed-0/predictions.parquet", lambda scores: scores * np.nan)
    reseal(copy)
    assert "scores that are NaN" in run("heads", "compare", deaf_and_keen[0].path, copy).err


def test_a_format_2_run_is_checked_against_itself():
    folder = shutil.copytree(RELEASED / "format-2/run", Path("run"))
    replace_scores(folder / "seed-0/predictions.parquet", lambda scores: 1 - scores)
    assert "its predictions don't give the scores" in run("heads", "report", folder).err
    flip(folder / "seed-0/head.safetensors", -4)
    assert "head.safetensors: doesn't match" in run("heads", "eval", folder).err
    edit(folder / "run.json", "stream_settings", "audio", "channel", to=2)
    assert "don't match the stream's id" in run("heads", "eval", folder).err


@pytest.mark.parametrize("version", [1, 2])
def test_refitting_a_run_that_has_no_hashes_keeps_its_files(version):
    folder = shutil.copytree(RELEASED / f"format-{version}/run", Path("run"))
    (folder / "metrics.json").write_text(mine := (folder / "metrics.json").read_text() + "\n")
    fit(RELEASED / "format-1/cache", folder, "audio")
    assert (folder / "metrics.json.old").read_text() == mine
    assert json.loads((folder / "run.json").read_text())["format_version"] == 4


def test_the_format_3_run_and_its_adapter_open_whole():
    stored = heads.open_run(RELEASED / "format-3/run")
    expected = json.loads((RELEASED / "format-3/expected.json").read_text())
    again = heads.evaluate(stored, egocache.open_cache(RELEASED / "format-1/cache").path, "again")
    assert [stored.metrics["mean_map"], heads.compare(stored, again).measures["mean_map"].b] == pytest.approx(
        [expected["mean_map"]] * 2
    )
    folder = shutil.copytree(RELEASED / "format-3/adapter", Path("adapter"))
    assert Adapter(folder).digest == expected["adapter"]
    flip(folder / TENSORS, -4)
    with pytest.raises(EgocacheError, match="doesn't match its hash"):
        Adapter(folder)
