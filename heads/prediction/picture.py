"""Draws a forecast: the scores for the next 0.2 s above, and the wearer's, or anyone's, at every horizon below."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from egocache.constants import STEPS_PER_SECOND
from egocache.terminal.text import printable
from heads.labels.targets import HORIZONS, OTHERS, WEARER
from heads.live.controller import Controller
from heads.live.decision import Decision
from heads.reporting.figures import COLOURS, STYLE
from heads.reporting.rendering import styled

CLOSE_UP_SECONDS = 120  # more would run the turns together


def write_picture(path: Path, title: str, decisions: Sequence[Decision], controller: Controller, caveat: str) -> None:
    times = np.array([decision.time for decision in decisions])
    forecasts = np.stack([decision.forecast for decision in decisions])
    one_microphone = decisions[0].one_microphone
    if one_microphone:
        curves = {"speech": (np.stack([decision.speech for decision in decisions]), COLOURS[0])}
    else:
        curves = {"others": (forecasts[..., OTHERS], "0.6"), "wearer": (forecasts[..., WEARER], COLOURS[0])}
    with styled(STYLE | {"font.size": 9, "legend.fontsize": 9}):
        is_long = times[-1] > CLOSE_UP_SECONDS
        figure = Figure((10.5, 5.2 if is_long else 4), layout="constrained")
        heights = (3, 2, 1) if is_long else (3, 2)
        above, below, *overview = figure.subplots(len(heights), height_ratios=heights)
        above.sharex(below)
        above.tick_params(labelbottom=False)
        for kind, (scores, colour) in curves.items():
            above.plot(times, scores[:, 0], color=colour, drawstyle="steps-post", label=kind)
        if not one_microphone:
            _draw_actions(above, times, decisions, controller)
        above.set(title=printable(title), ylabel="score for the next 0.2 s", ylim=(0, 1))
        label = "score for speech" if one_microphone else "wearer's score"
        figure.colorbar(_draw_horizons(below, times, scores), ax=below, label=label, pad=0.01)
        if is_long:
            below.set_xlim(0, CLOSE_UP_SECONDS)
            _draw_horizons(overview[0], times, scores)
            overview[0].set_title(f"The whole recording, of which the first {CLOSE_UP_SECONDS} s are above")
        figure.legend(loc="outside lower center", ncols=5)
        figure.suptitle(textwrap.fill(caveat, 150), fontsize=8, color="#a40000")
        figure.savefig(path, dpi=150)


def _draw_actions(axes: Axes, times: np.ndarray, decisions: Sequence[Decision], controller: Controller) -> None:
    if controller.enter_at is None or controller.yield_at is None:
        return
    axes.axhline(controller.enter_at, color=COLOURS[2], linestyle="--", lw=0.8, label="entry threshold")
    axes.axhline(controller.yield_at, color=COLOURS[1], linestyle=":", lw=0.8, label="yield threshold")
    holding = np.array([decision.action == "enter" for decision in decisions])
    axes.fill_between(times, holding, step="post", color=COLOURS[2], alpha=0.15, lw=0, label="has the floor")


def _draw_horizons(axes: Axes, times: np.ndarray, scores: np.ndarray) -> AxesImage:
    """`scores` is [cutoffs, horizons]."""
    step = 1 / STEPS_PER_SECOND
    extent = (step, times[-1] + step, 0, HORIZONS * step)
    image = axes.imshow(scores.T, aspect="auto", origin="lower", extent=extent, vmin=0, vmax=1)
    axes.set(xlabel="time (s)", ylabel="horizon (s)")
    return image
