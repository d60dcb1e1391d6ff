import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import typer

import egocache
import egocache.cli
from egocache.backbones import BACKBONES
from egocache.datasets import BOX_KINDS, DATASETS
from egocache.extraction import running
from tests.support import commands
from tests.support.commands import SMALL_FLAGS, run
from tests.support.media_files import noise_wav, write_text
from tests.support.paths import CHECKOUT


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbone huge", "--backbone huge: choose from qwen3b, qwen7b, minicpmo, tiny"),
        ("--context 13", "--context 13: give a whole number from 2 to 12"),
        ("--streams global,smell", "--streams smell: choose from"),
        ("--layers 37", "from 1 to the model's 36"),
        ("--query caf\udce9", "is not UTF-8"),
        ("--dtype float8", "choose from bfloat16, float16, float32"),
        ("--device cuda:99", "PyTorch finds"),
        ("--shard 2/2", "shares count from 0"),
        ("--channel 7", "has 6 channels, so no channel 7"),
        ("--boxes hands", "choose from face, head"),
        ("--manifest m.csv", "give either --dataset or --manifest"),
        ("--root nowhere", "nowhere: no EasyCom here"),
        ("--weights nowhere", "nowhere: has no config.json"),
        ("--partition gpu", "go with --slurm"),
        ("--out /", "holds other files and no cache"),
    ],
)
def test_extract_checks_everything_before_the_weights(sample, monkeypatch, flags, message):
    monkeypatch.setattr(running, "begin_caches", None)
    result = run(
        "egocache", "extract", "--dataset", "easycom", "--root", sample, "--backbone", "qwen3b", *flags.split()
    )
    assert result.status == 1
    assert message in result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fusion best", "--fusion best: choose from global, audio"),
        ("--seeds 0,x", "give whole numbers"),
        ("--seeds 1,1", "different whole numbers"),
        ("--epochs 0", "give at least 1"),
        ("--lr nan", "give a positive number"),
        ("--lr 1e300", "up to 1000"),
        ("--batch-size 99999999999999999999", "at most 100,000"),
        ("--lr 1000 --batch-size 8", "the training diverged"),
        ("--layers 5", "holds only the last 4"),
        ("--fusion audio --hold", "which audio doesn't read"),
        ("--visual-from .", "reads no visual stream"),
        ("--device tpu", "give cpu, cuda"),
        ("--device cpu --memory 1e-6", "too little memory"),
        ("--features nowhere", "nowhere: is not a cache"),
    ],
)
def test_fit_refuses_bad_options(sample_cache, flags, message):
    result = run("heads", "fit", "--features", sample_cache.path, "--fusion", "global", "--out", "run", *flags.split())
    assert result.status == 1
    assert message in result.err
    assert not list(Path().iterdir())


def test_a_dry_run_predicts_the_size_of_the_arrays(sample, sample_cache):
    inputs, settings = (
        egocache.Inputs(dataset="easycom", root=sample),
        egocache.Settings(backbone="tiny", frame_tokens=8),
    )
    stored = sum(each.read(array).nbytes for each in sample_cache.recordings.values() for array in each.arrays)
    assert egocache.extract(inputs, settings, dry_run=True).size == stored


def test_sample_overwrites_nothing():
    Path("notes.txt").touch()
    assert "is not empty" in run("egocache", "sample", ".").err
    assert "give a multiple of 36" in run("egocache", "sample", "new", "--height", 100).err


@pytest.mark.parametrize("program", ["egocache", "heads"])
def test_version_and_completion(program, monkeypatch):
    assert run(program, "--version") == (0, f"{program} {version('egocache')}\n", "")
    assert "--install-completion" in run(program, "--help").out
    monkeypatch.setenv(f"_{program.upper()}_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"{program} inf")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert run(program).out.split() == ["info"]


def test_every_help_text_is_a_sentence_and_lists_its_choices():
    known = typer.main.get_command(egocache.cli.app).commands
    for command in known.values():
        assert {"quiet", "as_json"} <= {each.name for each in command.params}
        for each in command.params:
            assert re.fullmatch(r"[A-Z]\S*( \S+){3,}\.", each.help), (command.name, each.name)
    texts = {each.name: each.help for each in known["extract"].params}
    for name, table in {"dataset": DATASETS, "boxes": (*BOX_KINDS["easycom"], "detect"), "backbone": BACKBONES}.items():
        assert texts[name].endswith(f"Choose from {', '.join(table)}.")


def printed_json(*arguments, status=0):
    result = run("egocache", *arguments, "--json")
    assert result.status == status
    return json.loads(result.out, parse_constant=pytest.fail)


def test_json_is_all_that_a_command_prints():
    assert printed_json("sample", "easycom", "--minutes", 0.1, "--height", 144)["synthetic"]
    flags = "extract", "--dataset", "easycom", "--root", "easycom", *SMALL_FLAGS, "--out", "cache"
    planned, done = printed_json(*flags, "--dry-run"), printed_json(*flags)
    assert (planned["extracted"], done["extracted"], done["cache"], done["synthetic"]) == (0, 30, "cache", True)
    about = printed_json("info", "cache")
    assert about["random_weights"] and about["streams"]["global"]["width"] == 64
    assert sum(each["cutoffs"] for each in about["recordings"]) == 30
    assert {split: own["cutoffs"] for split, own in about["splits"].items()} == done["cutoffs_by_split"]
    assert printed_json("copy", "cache", "part", "--streams", "audio")["streams"] == ["audio"]
    assert printed_json("merge", "cache", "part", "--out", "both")["recordings"] == done["recordings"]
    assert printed_json("audit", "part", "--root", "easycom", "--samples", 1)["passed"]
    assert printed_json("verify", "cache")["passed"]
    next(Path("cache").rglob("speech.parquet")).unlink()
    assert "speech.parquet: is missing" in printed_json("verify", "cache", status=1)["problems"][0]


def test_json_is_strict_and_ascii(capsys):
    egocache.CommandLine.print_json({"path": Path("caf\udce9"), "é": np.float32("nan"), "rows": np.arange(2)})
    printed = capsys.readouterr().out
    assert printed.isascii() and json.loads(printed) == {"path": "caf\udce9", "é": None, "rows": [0, 1]}


def test_info_lists_the_recordings_when_asked(sample_cache):
    assert "session-01" not in run("egocache", "info", sample_cache.path).out
    rows = [line.split() for line in run("egocache", "info", sample_cache.path, "--recordings").out.splitlines()]
    assert [sample_cache.expected[0], "test", "0.10", "yes", "yes", "yes", "session-01"] in rows


@pytest.mark.parametrize("terminal", [False, True])
def test_bars_are_for_a_terminal_and_quiet_hides_them_with_the_notices(monkeypatch, terminal):
    monkeypatch.setattr(commands.Screen, "isatty", lambda _: terminal)
    monkeypatch.setattr(running, "SECONDS_A_LINE", 0)
    flags = "extract", "--manifest", write_text("m.csv", "audio", noise_wav("a.wav", 1)), *SMALL_FLAGS, "--out"
    loud = run("egocache", *flags, "loud")
    assert "note: the weights are random" in loud.err
    assert ("%|" in loud.err, "5 cutoffs are done, and 0 are left" in loud.err) == (terminal, not terminal)
    for quiet in (run("egocache", *flags, "after", "--quiet"), run("egocache", "--quiet", *flags, "before")):
        assert quiet.err == "" and "Extracted 5 cutoffs" in quiet.out
    assert "error: nowhere" in run("egocache", "info", "nowhere", "--quiet").err


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("empty", "It is a folder"),
        ("videos", "It is a folder of recordings. `egocache prepare"),
        ("videos/a.MP4", "It is a recording"),
        ("study", "If study/m.csv lists your recordings"),
        ("runs/one", "It is a run. `heads info`"),
        ("runs", "runs/one in it is a run"),
        ("runs/one/run.json", "its folder is a run"),
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        "info",
        "extract --backbone tiny --manifest",
        "extract --backbone tiny --dataset easycom --root",
        "extract --backbone tiny --dataset ego4d --root",
        "extract --backbone tiny --dataset easycom --weights",
    ],
)
def test_a_path_in_the_wrong_place_is_told_what_it_is(command, path, said):
    Path("empty").mkdir()
    for name in ("videos/a.MP4", "study/m.csv", "runs/one/run.json"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    result = run("egocache", *command.split(), path)
    assert result.status == 1
    assert result.err.startswith(f"error: {path}: ") and said in result.err


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    assert python("-c", "import egocache; print(egocache.__file__)").startswith(str(tmp_path))
    assert "Carletta" in python("-m", "heads", "info", "timing")
    python("-m", "egocache", "sample", "data/easycom", "--minutes", "0.1", "--height", "144")
    assert "Extracted 30 cutoffs" in python("-m", "egocache", "extract", "--dataset", "easycom", *SMALL_FLAGS)
    assert "Mean mAP" in python("-m", "heads", "fit", "--features", "caches/easycom-tiny", "--fusion", "sva")
