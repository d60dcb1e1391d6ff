"""A dry run, or a mistake in the inputs, is answered without importing what only the real work needs."""

import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from media_files import noise_wav, write_text
from planted import talking, write_cache

from egocache import hardware
from heads import Settings
from heads.fusions import FUSIONS
from heads.studies.disk import head_size

HEAVY = ("torch", "transformers", "matplotlib", "scipy.signal")
# One new process runs the commands in turn, and after each prints its error and the heavy modules so far.
PROGRAM = f"""
import contextlib, importlib, io, json, sys
for program, *arguments in json.loads(sys.argv[1]):
    sys.argv = [program, *arguments]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            importlib.import_module(program + ".cli").main()
    except SystemExit as exit:
        print(json.dumps([exit.code or "", [name for name in {HEAVY} if name in sys.modules]]))
"""


def would_look_for_a_gpu():
    """As in a process that hasn't imported PyTorch yet."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        return hardware._should_look_for_a_gpu()


without_a_driver = pytest.mark.skipif(would_look_for_a_gpu(), reason="this machine has a GPU's driver")


@without_a_driver
def test_dry_runs_and_mistakes_import_nothing_heavy(sample, weights, talks):
    write_text("lost.csv", "audio", "nowhere.wav")
    write_text("split.csv", "audio,split", f"{noise_wav('a.wav', 1)},tset")
    write_text("unlabelled.csv", "audio", "a.wav")
    write_text("odd.toml", "[arms.a]", 'fusion = "audio"', "epoch = 2")
    write_text("plain.toml", "[arms.a]", 'fusion = "audio"')
    write_cache(Path("untested"), {"a": ("train", *talking([0], 20))})
    extract = f"egocache extract --dataset easycom --root {sample} --dry-run"
    errors = {
        f"{extract} --backbone qwen3b --context 2,4 --audio-encoder whisper": "",
        f"{extract} --backbone qwen3b --weights {weights} --device cpu": "",
        f"{extract} --backbone minicpmo --slurm": "",
        "egocache extract --backbone qwen3b --manifest lost.csv": "nowhere.wav",
        "egocache extract --backbone qwen3b --manifest split.csv": "tset",
        f"heads study paper --root {sample} --dry-run": "",
        f"heads study plain.toml --features {talks} --dry-run": "",
        f"heads study odd.toml --root {sample}": "epoch",
        "heads study plain.toml --manifest unlabelled.csv": "recordings with speech labels",
        f"heads fit --features {talks} --fusion audio --folds 9": "--folds 9",
        "heads fit --features untested --fusion audio": "test",
    }
    commands = json.dumps([command.split() for command in errors])
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, commands], text=True).splitlines()
    for (command, expected), (error, imported) in zip(errors.items(), map(json.loads, lines), strict=True):
        assert (expected in error, bool(error), imported) == (True, bool(expected), []), (command, error)


@without_a_driver
@pytest.mark.parametrize("sign", ["library", "tool", "device"])
def test_any_sign_of_a_driver_has_pytorch_look_for_the_card(monkeypatch, tmp_path, sign):
    if sign == "library":
        monkeypatch.setattr(hardware, "NVIDIA_DRIVER", ctypes.util.find_library("c"))
    elif sign == "tool":
        Path("nvidia-smi").touch(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(hardware, "AMD_DRIVERS", [os.devnull])
    assert would_look_for_a_gpu()


@pytest.mark.parametrize("fusion", FUSIONS)
def test_the_estimate_of_a_head_s_size_is_near_the_truth(fusion):
    for gated in {False, "gated" in FUSIONS[fusion].options}:
        for width in (64, 3584):
            settings = Settings(fusion=fusion, adapter=gated)
            shapes = {array: (4, width) if array == "global" else (width,) for array in settings.arrays}
            with torch.device("meta"):
                true = sum(each.nbytes for each in settings.row.model(settings, shapes).state_dict().values())
            assert head_size(settings, shapes) == pytest.approx(true, rel=0.05, abs=2e6)
