"""The guide "Your own idea", followed from an installed wheel on real meetings."""

import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import heads
from tests.support.commands import run
from tests.support.pages import assert_as_shown
from tests.support.paths import CHECKOUT

PAGE = (CHECKOUT / "docs" / "your-own-idea.md").read_text()
OBJECTIVE, OWN_IDEA, END_OF_TURN = re.split("## A new feature, and a head|## An end-of-turn classifier", PAGE)


def run_in_bash(commands, *folders, **variables):
    programs = os.pathsep.join([*map(str, folders), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | variables | {"PATH": programs}
    done = subprocess.run(["bash", "-ec", commands], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def follow(page, shell):
    printed = None
    for name, language, block in re.findall(r"(?:Save this as\s`(.*)`:\n\n)?```(\w+)\n((?s:.*?))```", page):
        if name:
            Path(name).write_text(block)
        elif language == "sh":
            printed = shell(block)
        else:
            assert_as_shown(block, *printed)


@pytest.mark.slow
def test_the_experiment_works_as_typed_on_the_start_of_a_few_meetings(data):
    with tarfile.open(data / "ami" / "diarization-setup.tar.gz") as archive:
        archive.extractall("data", filter="data")
    root = Path("data/AMI-diarization-setup").rename("data/ami")
    for listed in root.glob("lists/*.meetings.txt"):
        listed.write_text("\n".join(listed.read_text().split()[::4][:3]))
    for extent in root.glob("uems/*/*.uem"):
        extent.write_text(f"{extent.stem} 1 0 200")
    for labels in root.glob("only_words/rttms/*/*.rttm"):
        early = [line for line in labels.read_text().splitlines() if sum(map(float, line.split()[3:5])) < 200]
        labels.write_text("\n".join(early))

    def shell(commands):
        lines = commands.replace("\\\n", "").replace("--hours 20", "--hours 0.3").splitlines()
        results = [run(*shlex.split(line)) for line in lines]
        assert not any(result.status for result in results), results
        return results[-1].out, results[-1].err

    follow(OBJECTIVE, shell)
    plain, projection = heads.open_run("runs/plain"), heads.open_run("runs/vap")
    assert projection.learning_curve[0]["loss"] > plain.learning_curve[0]["loss"] + 1
    assert projection.metrics["mean_map"] != plain.metrics["mean_map"]
    assert min(projection.metrics["mean_map"], plain.metrics["mean_map"]) > 50


@pytest.mark.slow
def test_the_guide_works_as_typed(data, tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site
    subprocess.run([sys.executable, *install, *tmp_path.glob("*.whl")], check=True)

    def shell(commands):
        return run_in_bash(commands, site / "bin", PYTHONPATH=str(site))

    assert shell("python -c 'import heads; print(heads.__file__)'")[0].startswith(str(site))
    Path("clips").symlink_to(data / "ami" / "clips")
    follow(OWN_IDEA, shell)
    mine = heads.open_run("runs/mine")
    assert mine.streams.keys() == {"audio", "audio_2"}
    assert mine.metrics["ap"]["background"][0] > mine.metrics["share"]["background"][0] + 10
    assert heads.compare("runs/audio", "runs/theirs").measures["wearer_ap_0.2"].low is not None
    assert Path("studies/pitch-sweep/report.html").exists()
    assert Path("trn07-forecast.png").exists()


@pytest.mark.slow
def test_smart_turn_is_scored_as_typed(data):
    pytest.importorskip("onnxruntime")
    download = re.search("python -m pip download .*", END_OF_TURN)[0]
    if run_in_bash(f"{download} --retries 0 --quiet || echo failed")[0].endswith("failed\n"):
        pytest.skip("Smart Turn's wheel can't be downloaded")
    Path("clips").symlink_to(data / "ami" / "clips")
    follow(END_OF_TURN.replace(download, ""), run_in_bash)
    table = pyarrow.csv.read_csv("smart-turn.csv")
    assert table.select([0, 1]) == pyarrow.csv.read_csv("pauses.csv").select([0, 1])
    assert np.ptp(table["p_wearer"].to_numpy()) > 0.5
    assert None not in heads.open_run("runs/smart-turn").metrics["pauses"]["mean"].values()
