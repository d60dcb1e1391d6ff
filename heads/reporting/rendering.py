"""Writes figures as SVG and PDF, which is most of a report's work. Many figures are shared among processes."""

import io
import os
import pickle
import subprocess
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib.style
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from egocache.terminal.cores import usable_cores
from egocache.terminal.text import printable
from heads.scores.threads import in_threads

FEWEST_IN_A_PROCESS = 5  # figures, since starting a process takes as long as rendering two or three
WARNING_WIDTH = 53  # characters


@dataclass(frozen=True)
class Drawing:
    """A figure that is built, and not yet rendered."""

    figure: Figure
    name: str  # the stem of its file, and its id in the page
    title: str
    note: str


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    title: str
    note: str
    svg: bytes
    pdf: bytes


@contextmanager
def styled(style: Mapping[str, Any]) -> Iterator[None]:
    """A figure must be both built and rendered inside this context."""
    with matplotlib.style.context(["default", dict(style)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def render_all(drawings: Sequence[Drawing], style: Mapping[str, Any], caveats: str) -> dict[str, RenderedFigure]:
    """Each rendered figure, by its name. Threads wouldn't help, since Matplotlib holds the interpreter's lock."""
    processes = min(usable_cores(), len(drawings) // FEWEST_IN_A_PROCESS)
    if processes <= 1:
        return _render_here(drawings, style, caveats)
    shares = [drawings[first::processes] for first in range(processes)]
    rendered = {}
    for share in in_threads(partial(_render_elsewhere, style=style, caveats=caveats), shares):
        rendered.update(share)
    return rendered


def _render_here(drawings: Sequence[Drawing], style: Mapping[str, Any], caveats: str) -> dict[str, RenderedFigure]:
    with styled(style):
        return {drawing.name: _render(drawing, caveats) for drawing in drawings}


def _render_elsewhere(drawings: Sequence[Drawing], style: Mapping[str, Any], caveats: str) -> dict[str, RenderedFigure]:
    """`multiprocessing` would start by running the user's script again, and few scripts guard against that."""
    finished = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        input=pickle.dumps((drawings, style, caveats)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if finished.returncode:
        cause = finished.stderr.decode(errors="replace")
        raise RuntimeError(f"a process that renders figures ended with status {finished.returncode}\n{cause}")
    return pickle.loads(finished.stdout)


def serve() -> None:
    """The other end of `_render_elsewhere`."""
    rendered = _render_here(*pickle.load(sys.stdin.buffer))
    pickle.dump(rendered, sys.stdout.buffer)


def _render(drawing: Drawing, caveats: str) -> RenderedFigure:
    """The PDF may be used without the page, so the caveats are printed on it."""
    figure = drawing.figure
    svg = io.BytesIO()
    # `savefig` would draw it twice, once for the layout.
    FigureCanvasSVG(figure).print_svg(svg, metadata={"Date": None})
    figure.set_layout_engine(None)  # the PDF reuses that layout
    width, height = figure.get_size_inches()
    if caveats:
        text = textwrap.fill(printable(caveats), WARNING_WIDTH)
        figure.text(0.5, 1, text, fontsize=7, color="#a40000", horizontalalignment="center", verticalalignment="bottom")
        height += 0.04 + 0.12 * len(text.splitlines())
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None}, bbox_inches=Bbox([[0, 0], [width, height]]))
    return RenderedFigure(drawing.name, drawing.title, drawing.note, svg.getvalue(), pdf.getvalue())
