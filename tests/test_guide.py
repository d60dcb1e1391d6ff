"""The guide "Your own idea", followed from an installed wheel on real meetings."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import heads
from tests.support.pages import assert_as_shown
from tests.support.paths import CHECKOUT


@pytest.mark.slow
def test_the_guide_works_as_typed(data, tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site
    subprocess.run([sys.executable, *install, *tmp_path.glob("*.whl")], check=True)
    programs = os.pathsep.join([str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])

    def shell(commands):
        environment = os.environ | {"PYTHONPATH": str(site), "PATH": programs}
        done = subprocess.run(["bash", "-ec", commands], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr

    assert shell("python -c 'import heads; print(heads.__file__)'")[0].startswith(str(site))
    Path("clips").symlink_to(data / "ami" / "clips")
    page = (CHECKOUT / "docs" / "your-own-idea.md").read_text()
    printed = None
    for name, language, block in re.findall(r"(?:Save this as\s`(.*)`:\n\n)?```(\w+)\n((?s:.*?))```", page):
        if name:
            Path(name).write_text(block)
        elif language == "sh":
            printed = shell(block)
        else:
            assert_as_shown(block, *printed)
    mine = heads.open_run("runs/mine")
    assert mine.streams.keys() == {"audio", "audio_2"}
    assert mine.metrics["ap"]["background"][0] > mine.metrics["share"]["background"][0] + 10
    assert heads.compare("runs/audio", "runs/theirs").measures["wearer_ap_0.2"].low is not None
    assert Path("studies/pitch-sweep/report.html").exists()
    assert Path("trn07-forecast.png").exists()
