"""What `predict`, `live` and a study's dry run print."""

import json
import re
from pathlib import Path

import pytest

from tests.support.commands import SMALL_FLAGS, Screen, run
from tests.support.media_files import noise_wav
from tests.support.paths import RELEASED

RUN = RELEASED / "format-2/run"


@pytest.fixture
def live():
    return "heads", "live", RUN, noise_wav("a.wav", 1), "--speed", 0


def test_live_prints_json_lines_into_a_pipe(live):
    result = run(*live)
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert "loading" in result.err.splitlines()[0]
    assert [line["time"] for line in lines] == [0.2, 0.4, 0.6, 0.8, 1]
    assert lines[0].keys() == {"time", "action", "lag", "random_weights", "next", "forecast"}
    assert lines[0]["next"] == dict(zip(("background", "wearer", "others"), lines[0]["forecast"][0], strict=True))


def test_live_labels_its_numbers_on_a_terminal_unless_json_is_asked_for(live, monkeypatch):
    monkeypatch.setattr(Screen, "isatty", lambda _: True)
    labelled, asked = run(*live).out.splitlines()[0], run(*live, "--json", "--quiet")
    wearer = json.loads(asked.out.splitlines()[0])["next"]["wearer"]
    assert re.fullmatch(
        rf" +0.2 s  \S+ +background \S+  wearer {wearer:.2f}  others \S+  lag \S+ s  .random weights.", labelled
    )
    assert asked.err == ""


def test_predict_as_json():
    printed = json.loads(run("heads", "predict", RUN, noise_wav("a.wav", 1), "--json").out)
    assert (printed["cutoffs"], printed["random_weights"], printed["deployable"]) == (5, True, True)
    assert all(Path(printed[file]).is_file() for file in ("table", "picture"))


def test_a_study_s_dry_run_as_json(sample):
    command = "heads", "study", "visual", "--root", sample, *SMALL_FLAGS, "--dry-run"
    printed = json.loads(run(*command, "--json").out)
    assert printed["size"] == sum(task["size"] for task in printed["tasks"]) > 0
    assert printed["tasks"][0]["task"].startswith("extract ")
    assert not list(Path().iterdir())


def test_predict_leaves_alone_a_table_that_no_listing_names():
    command = "heads", "predict", RUN, noise_wav("a.wav", 1)
    assert run(*command).status == 0
    Path(".a-forecast.csv.written.json").unlink()
    assert "a-forecast.csv: is not a file that this command wrote" in run(*command).err
