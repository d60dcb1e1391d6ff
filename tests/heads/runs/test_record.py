"""Every format is read into the same record, and that record is written as format 4 has it."""

import json
import shutil
from pathlib import Path

import pytest

import heads
from heads.runs.folder import record_hashes
from heads.runs.record import FolderHolds, stored_form
from tests.support.commands import fit
from tests.support.paths import RELEASED
from tests.support.planted import talking, write_cache


@pytest.mark.parametrize("name", ["own-head", "predictions"])
def test_a_format_4_record_is_written_as_it_was_read(name):
    folder = RELEASED / "format-4" / name
    stored = json.loads((folder / "run.json").read_text())
    del stored["files"], stored["checksum"]
    assert stored_form(heads.open_run(folder).record) == stored


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("format-1/run", FolderHolds(timelines=False, every_hash=False, event_scores=False)),
        ("format-2/run", FolderHolds(timelines=True, every_hash=False, event_scores=False)),
        ("format-3/own-head", FolderHolds(timelines=True, every_hash=True, event_scores=False)),
    ],
)
def test_an_older_record_gets_what_its_format_left_out(name, holds):
    record = heads.open_run(RELEASED / name).record
    assert record.holds == holds
    assert list(record.inputs["heard"]) == ["audio"]
    assert ("seed-0/head.safetensors" in record.files) == (name != "format-1/run")


def test_a_run_cannot_say_what_its_folder_holds():
    folder = shutil.copytree(RELEASED / "format-3/run", Path("run"))
    stored = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(stored | {"holds": {"every_hash": False}}))
    record_hashes(folder)
    assert heads.open_run(folder).record.holds.every_hash


def test_a_gated_run_that_says_adapter_opens_and_is_the_same_run(narrow):
    talks = {split: (split, *talking(0, 20)) for split in ("train", "dev", "test")}
    cache = write_cache(Path("cache"), talks)
    folder = fit(cache, epochs=1, gated=True).path
    stored = json.loads((folder / "run.json").read_text())
    stored["settings"]["adapter"] = stored["settings"].pop("gated")
    (folder / "run.json").write_text(json.dumps(stored))
    record_hashes(folder)
    assert heads.open_run(folder).settings.gated
    assert fit(cache, epochs=1, gated=True).path == folder
    assert fit(cache, epochs=1).path != folder
