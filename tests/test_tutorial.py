"""The tutorial's commands, run as they stand on the page, must print what the page shows."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import av
import pytest

import egocache.cli
import heads.cli
from egocache.backbones import RELEASES
from tests.support.conversations import RATE, read_sound, read_turns
from tests.support.media_files import write_text, write_wav
from tests.support.pages import assert_as_shown
from tests.support.paths import CHECKOUT

PAGE = (CHECKOUT / "docs" / "tutorial.md").read_text()
_, FIRST_FORECAST, MIMI, SYNTHETIC = re.split(r"^## \d\. ", PAGE, flags=re.MULTILINE)
needs_labels = pytest.mark.skipif(not find_spec("silero_vad"), reason="needs silero-vad, from the `labels` extra")
PROGRAMS = {"egocache": egocache.cli.main, "heads": heads.cli.main}


@pytest.fixture
def follow(capsys, monkeypatch):
    def follow(part):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)  # the reader is at a terminal
        steps = re.findall(r"```sh\n([^`]*)```[^`]*```text\n(.*?)```", part, re.DOTALL)
        assert len(steps) == part.count("```sh") > 0
        for commands, shown in steps:
            for command in commands.splitlines():
                if command.split()[0] not in PROGRAMS:
                    subprocess.run(command, shell=True, check=True)
                    continue
                monkeypatch.setattr(sys, "argv", shlex.split(command))
                with pytest.raises(SystemExit) as stopped:
                    PROGRAMS[sys.argv[0]]()
                assert not stopped.value.code, command
                out, err = capsys.readouterr()
            assert_as_shown(shown, out, err)

    return follow


@pytest.mark.slow
@needs_labels
def test_the_first_forecast_prints_what_the_page_shows(follow, data):
    write_wav("call.wav", read_sound(data / "ami/headsets/EN2002b_0149.flac")[: 2 * RATE], RATE)
    follow(FIRST_FORECAST)
    assert Path("call-forecast.png").is_file()


@pytest.mark.slow
@needs_labels
def test_mimi_is_set_against_the_baseline_as_the_page_shows(follow, data, download):
    download(RELEASES["mimi"].repository, RELEASES["mimi"].revision, ["config.json", "model.safetensors"])
    Path("calls").mkdir()
    for labels in sorted((data / "ami/headsets").glob("*.rttm")):
        write_wav(f"calls/{labels.stem}.wav", read_sound(labels.with_suffix(".flac"))[: 5 * RATE], RATE)
        turns = [(speaker, *span) for speaker, spans in read_turns(labels).items() for span in spans]
        rows = [f"{speaker},{start},{min(end, 5)}" for speaker, start, end in turns if start < 5]
        write_text(f"calls/{labels.stem}.csv", "speaker,start,end", *rows)
    follow(MIMI)


def test_the_readmes_commands_for_mimi_are_the_tutorials():
    readme = (CHECKOUT / "README.md").read_text()
    (example,) = (code for code in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL) if "mimi" in code)
    _, *after_preparing = (line.partition("#")[0].strip() for line in example.splitlines())
    assert set(after_preparing) <= set(MIMI.splitlines())


@pytest.mark.slow
def test_the_synthetic_part_prints_what_the_page_shows(follow):
    follow(SYNTHETIC)
    assert "SYNTHETIC DATA" in Path("report.html").read_text()
    for name in ("lunch.mp4", "forecast.mp4"):
        with av.open(name) as film:
            assert film.streams.audio
            end = max(frame.time for frame in film.decode(video=0))
            assert end == pytest.approx(5, abs=0.1)
