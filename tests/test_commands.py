import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from commands import run

import egocache
import heads
from egocache.extraction import job

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbone huge", "--backbone huge: choose from qwen3b, qwen7b, minicpmo, tiny"),
        ("--context 13", "--context 13: give a whole number from 2 to 12"),
        ("--streams global,smell", "--streams smell: choose from"),
        ("--layers 37", "from 1 to the model's 36"),
        ("--query caf\udce9", "is not UTF-8"),
        ("--dtype float16", "choose from bfloat16, float32"),
        ("--device cuda:99", "PyTorch finds"),
        ("--shard 2/2", "shares count from 0"),
        ("--channel 7", "has 6 channel(s), so no channel 7"),
        ("--boxes hands", "choose from face, head"),
        ("--manifest m.csv", "give either --dataset or --manifest"),
        ("--root nowhere", "nowhere: no EasyCom here"),
        ("--weights nowhere", "nowhere: has no config.json"),
        ("--partition gpu", "go with --slurm"),
        ("--out /", "holds other files and no cache"),
    ],
)
def test_extract_checks_everything_before_the_weights(sample, monkeypatch, flags, message):
    monkeypatch.setattr(job, "begin_cache", None)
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


def test_reading_a_cache_or_a_run_imports_nothing_heavy():
    code = "import sys, egocache.cli, heads.cli; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "av", "transformers", "zarr", "sklearn"} & set(imported)


def test_heads_knows_only_the_public_api_and_egocache_knows_no_heads():
    for package, forbidden in (
        (heads, ("from egocache.", "import egocache.")),
        (egocache, ("from heads", "import heads")),
    ):
        for path in Path(package.__file__).parent.rglob("*.py"):
            assert not any(words in path.read_text() for words in forbidden), path


def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    assert python("-c", "import egocache; print(egocache.__file__)").startswith(str(tmp_path))
    python("-m", "egocache", "sample", "data/easycom", "--minutes", "0.1")
    assert "Extracted 30 cutoffs" in python("-m", "egocache", "extract", "--dataset", "easycom", "--backbone", "tiny")
    assert "mean mAP" in python("-m", "heads", "fit", "--features", "caches/easycom-tiny", "--fusion", "sva")
