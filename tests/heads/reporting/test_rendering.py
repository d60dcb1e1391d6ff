"""Figures that are shared among processes."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from heads.reporting import figures, rendering
from heads.reporting.rendering import Drawing


@pytest.fixture
def two_processes(monkeypatch):
    monkeypatch.setattr(rendering, "FEWEST_IN_A_PROCESS", 1)
    monkeypatch.setattr(rendering, "usable_cores", lambda: 2)


def test_other_processes_give_the_same_bytes(deaf_and_keen, standard_fonts, two_processes):
    runs = dict(zip(["$deaf$", "keen"], deaf_and_keen, strict=True))
    groups = {"first": ["$deaf$"], "second": ["keen"], "both": list(runs)}

    def draw(name):
        with rendering.styled(figures.STYLE):
            return Drawing(figures.ap_by_horizon(runs, groups[name]), name, "Title", "Note")

    Path("matplotlib.py").write_text("raise SystemExit('a file in the working folder was imported')")
    shared = rendering.render_all([draw(name) for name in groups], figures.STYLE, "A caveat.")
    alone = {name: rendering.render_all([draw(name)], figures.STYLE, "A caveat.")[name] for name in groups}
    assert shared == alone


def test_a_failure_in_another_process_shows_its_cause(two_processes):
    figure = Figure()
    figure.text(0, 0, r"$\nosuchsymbol$", parse_math=True)
    drawings = [Drawing(figure, name, "Title", "") for name in "ab"]
    with pytest.raises(RuntimeError, match="nosuchsymbol"):
        rendering.render_all(drawings, figures.STYLE, "")
