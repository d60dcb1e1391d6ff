"""The tutorial's commands, run as they stand on the page, must print what the page shows."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import av
import pytest

import egocache.cli
import heads.cli
from tests.support.pages import assert_as_shown
from tests.support.paths import CHECKOUT

PAGE = CHECKOUT / "docs" / "tutorial.md"
PROGRAMS = {"egocache": egocache.cli.main, "heads": heads.cli.main}


@pytest.mark.slow
def test_the_commands_print_what_the_page_shows(capsys, monkeypatch):
    page = PAGE.read_text()
    steps = re.findall(r"```sh\n([^`]*)```[^`]*```text\n(.*?)```", page, re.DOTALL)
    assert len(steps) == page.count("```sh") > 0
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)  # the reader is at a terminal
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
    assert "SYNTHETIC DATA" in Path("report.html").read_text()
    for name in ("lunch.mp4", "forecast.mp4"):
        with av.open(name) as film:
            assert film.streams.audio
            end = max(frame.time for frame in film.decode(video=0))
            assert end == pytest.approx(5, abs=0.1)
