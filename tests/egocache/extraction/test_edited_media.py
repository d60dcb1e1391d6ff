"""Media that is edited in place, with its size, its time and its glimpsed pieces kept."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs
from egocache.files.hashes import SAMPLED_BYTES
from tests.support.commands import assert_same_arrays, extract, run, summary
from tests.support.media_files import rttm_line, write_text, write_wav

LEVEL = {"backbone": None, "frame_tokens": 144, "audio_encoder": "mine.py:level"}
FLAGS = "--manifest", "m.csv", "--audio-encoder", "mine.py:level"


@pytest.fixture(autouse=True)
def recordings(monkeypatch, tmp_path):
    monkeypatch.setenv("EGOCACHE_HOME", str(tmp_path / "home"))
    write_text("mine.py", "def level(samples): return [samples.std()]")
    rows = []
    for seconds, split in ((10, "train"), (11, "test")):
        sound = np.random.default_rng(seconds).integers(-3000, 3000, 16_000 * seconds, np.int16)
        labels = write_text(f"{split}.rttm", rttm_line("me", 1, 2), rttm_line("you", 4, 2))
        rows.append(f"{write_wav(f'{split}.wav', sound, 16_000)},{labels},me,{split}")
    write_text("m.csv", "audio,labels,wearer,split", *rows)


def edit_in_place(name="train.wav"):
    before = Path(name).stat()
    with Path(name).open("r+b") as file:
        file.seek(SAMPLED_BYTES + 100)
        file.write(bytes(8000))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_it_is_refused_until_it_is_extracted_again():
    extract("m.csv", "cache", **LEVEL)
    edit_in_place()
    planned = run("egocache", "extract", *FLAGS, "--out", "cache", "--dry-run").out
    assert "train would be extracted again, because its media changed" in planned and "test would" not in planned
    assert "was made from other media" in run("egocache", "audit", "cache", *FLAGS).err
    assert "was made from other media" in run("egocache", "view", "cache", "train", "--manifest", "m.csv").err
    assert [summary("m.csv", "cache", **LEVEL).extracted for _ in range(2)] == [50, 0]
    assert not egocache.verify("cache")
    assert_same_arrays(egocache.open_cache("cache"), extract("m.csv", "fresh", **LEVEL))


def test_a_share_that_has_not_come_to_it_leaves_it_unfinished():
    extract("m.csv", "cache", **LEVEL)
    edit_in_place()
    assert extract("m.csv", "cache", {"shard": (0, 2)}, **LEVEL).unfinished() == ("train",)
    assert extract("m.csv", "cache", {"shard": (1, 2)}, **LEVEL).unfinished() == ()


def test_an_edit_during_the_extraction_fails_the_recording():
    def level(samples):
        if len(samples) == 6400 and not Path("edited").exists():
            Path("edited").touch()
            edit_in_place("test.wav")
            Path("train.wav").chmod(0o600)
        return [samples.std()]

    faults = summary("m.csv", "cache", **LEVEL | {"audio_encoder": level}).faults
    assert list(faults) == ["test"] and "changed while it was being extracted" in faults["test"]


def test_a_study_plans_to_extract_and_fit_again(standard_fonts):
    write_text("s.toml", "[arms.A]", 'fusion = "audio"', 'audio_encoder = "mine.py:level"', "epochs = 1", "seeds = [0]")
    options = {"allow_code": True, "execution": heads.Execution(device="cpu", progress=False)}
    heads.run_study("s.toml", Inputs(manifest="m.csv"), **options)
    edit_in_place()
    planned = heads.run_study("s.toml", Inputs(manifest="m.csv"), dry_run=True, **options)
    assert [task.task for task in planned.tasks] == ["extract audio", "fit audio, 1 seed"]


def test_tuning_refuses_it():
    cache = extract("m.csv", "cache", streams=["global"], context=2)
    edit_in_place()
    with pytest.raises(EgocacheError, match="train was made from other media"):
        egocache.Tunable(cache, Inputs(manifest="m.csv"), ["train"])


def test_a_file_is_hashed_once_on_each_machine_and_a_copy_is_not_extracted_again(monkeypatch):
    extract("m.csv", "cache", **LEVEL)
    hashed = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or file_digest(file, kind))
    assert (summary("m.csv", "cache", **LEVEL).extracted, hashed) == (0, [])
    shutil.copytree(".", "../elsewhere-" + Path.cwd().name, copy_function=shutil.copy, ignore=lambda *_: ["home"])
    monkeypatch.chdir("../elsewhere-" + Path.cwd().name)
    copied = summary("m.csv", "cache", **LEVEL)
    assert (copied.extracted, copied.outdated, len(hashed)) == (0, {}, 2)
