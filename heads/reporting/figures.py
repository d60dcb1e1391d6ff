"""Builds the report's figures."""

import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from egocache.constants import SLOTS_PER_SECOND
from egocache.terminal.text import printable
from heads.labels.events import PROTOCOL, STEP_MS, Span, bridge
from heads.labels.targets import CLASSES
from heads.labels.truth import Truth
from heads.reporting.attention import AttentionSummary
from heads.reporting.moments import Moment
from heads.reporting.overview import by_epoch
from heads.reporting.score_tables import Runs, ap_curve, statistics_of
from heads.reporting.thresholded import ThresholdedScores
from heads.runs.run import Run
from heads.scores.entries import entries
from heads.scores.measure import Place
from heads.scores.measures import shown_in

WIDTH = 3.03  # inches, which is a column of a two-column paper
LANE = 0.15  # inches for each person in a timeline
MARGIN_MS = 4000  # shown on each side of a moment
SLOT_MS = 1000 // SLOTS_PER_SECOND
LONGEST_NAME = 80
LEGEND_WIDTH = 44  # characters
LEGEND_LINE = 0.135  # inches
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # from Okabe and Ito's palette
STYLE = {
    "text.parse_math": False,  # names stay text
    "svg.fonttype": "none",
    "svg.hashsalt": "heads",
    "pdf.fonttype": 42,
    "font.size": 8,
    "axes.titlesize": "medium",
    "legend.fontsize": 7,
    "legend.labelspacing": 0.3,
    "legend.borderaxespad": 0,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def _styles(group: Sequence[str], first: str) -> dict[str, dict[str, Any]]:
    """A colour for each run of the group. The report's first run appears in every figure, in grey if need be."""
    styles: dict[str, dict[str, Any]] = {name: {"color": colour} for name, colour in zip(group, COLOURS, strict=False)}
    styles.setdefault(first, {"color": "0.75", "linewidth": 3, "zorder": 1})
    return styles


def _band(
    axes: Axes,
    x: Sequence[float],
    mean: np.ndarray,
    sd: np.ndarray,
    colour: str,
    within: tuple[float, float] = (0, 100),
) -> None:
    lowest, highest = within
    axes.fill_between(x, (mean - sd).clip(lowest), (mean + sd).clip(max=highest), alpha=0.15, linewidth=0, color=colour)


def share_scales(alike: Sequence[Figure]) -> None:
    """Give each panel one vertical scale in all the figures."""
    by_title: dict[str, list[Axes]] = {}
    for figure in alike:
        for axes in figure.axes:
            by_title.setdefault(axes.get_title(), []).append(axes)
    for panels in by_title.values():
        lows, highs = zip(*(axes.get_ylim() for axes in panels), strict=True)
        for axes in panels:
            axes.set_ylim(min(lows), max(highs))


def _short(name: str) -> str:
    """Cut the middle out of a long name. The end is kept, since it may say "(not deployable)"."""
    half = LONGEST_NAME // 2
    return printable(name if len(name) <= LONGEST_NAME else f"{name[:half]}...{name[-half:]}")


def _label(name: str) -> str:
    return textwrap.fill(_short(name), LEGEND_WIDTH)


def _legend_columns(names: Collection[str]) -> int:
    return 2 if max(map(len, names)) <= LEGEND_WIDTH // 3 else 1


def _with_legend(height: float, names: Collection[str]) -> Figure:
    """A figure of this height, and room under it for a legend of these names."""
    lines = sum(len(_label(name).splitlines()) for name in names)
    return Figure((WIDTH, height + LEGEND_LINE * math.ceil(lines / _legend_columns(names))), layout="constrained")


def _legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    labels = list(map(_label, lines))
    figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=_legend_columns(lines))


def _in_two_columns(panels: int, row_height: float, below: float = 0) -> Figure:
    rows = math.ceil(panels / 2)
    figure = Figure((WIDTH, rows * row_height + below), layout="constrained")
    for number in range(1, panels + 1):
        figure.add_subplot(rows, min(panels, 2), number)
    return figure


def _panel_title(text: str) -> str:
    return textwrap.fill(text, 18)


def ap_by_horizon(runs: Runs, group: Sequence[str]) -> Figure:
    styles = _styles(group, next(iter(runs)))
    figure = _with_legend(2.9, styles)
    lines = {}
    for axes, kind in zip(figure.subplots(2, 2, sharex=True).flat, ("mAP", *CLASSES), strict=True):
        for name, style in styles.items():
            run = runs[name]
            mean, sd = np.array(ap_curve(run, kind), float)
            (lines[name],) = axes.plot(run.metrics["horizons"], mean, marker=".", **style)
            if name in group:
                _band(axes, run.metrics["horizons"], mean, sd, style["color"])
        axes.set(title=kind, xticks=[0.2, 1, 2])
    for axes in figure.axes[::2]:
        axes.set_ylabel("AP (%)")
    for axes in figure.axes[2:]:
        axes.set_xlabel("horizon (s)")
    _legend(figure, lines)
    return figure


def learning_curves(runs: Runs, group: Sequence[str]) -> Figure:
    styles = {name: style for name, style in _styles(group, next(iter(runs))).items() if runs[name].learning_curve}
    figure = _with_legend(1.9, styles)
    lines = {}
    titles = {"loss": "training loss"}
    if any(np.isfinite(by_epoch(runs[name], "dev_mean_map")).any() for name in styles):
        titles["dev_mean_map"] = "dev mean mAP (%)"
    for axes, (key, title) in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles.items(), strict=True):
        for name, style in styles.items():
            values = by_epoch(runs[name], key)
            epochs = range(1, len(values) + 1)
            mean = values.mean(1)
            (lines[name],) = axes.plot(epochs, mean, marker=".", **style)
            if name in group and values.shape[1] > 1:
                _band(axes, epochs, mean, values.std(1, ddof=1), style["color"])
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    _legend(figure, lines)
    return figure


def entries_by_recall(curves: Mapping[str, np.ndarray], runs: Runs, group: Sequence[str]) -> Figure:
    """`curves` holds the `trade_off` of each run and each control."""
    controls = [name for name in curves if name not in runs]
    styles = _styles(group, next(iter(runs)))
    for number, name in enumerate(controls):
        dash = 1 + 2 * number
        styles[name] = {"color": "0.5", "linestyle": (0, (dash, 2))}
    figure = _with_legend(2.4, styles)
    lines = {}
    axes = figure.subplots()
    for name, style in styles.items():
        (lines[name],) = axes.plot(*curves[name].T, marker=".", markersize=2, **style)
        if name in group:
            mean = runs[name].metrics["events"]["mean"]
            recalls = np.array([mean[f"onset_recall_{aim}"] for aim in PROTOCOL.recalls], float)
            rates = np.array([mean[f"false_entries_{aim}"] for aim in PROTOCOL.recalls], float)
            axes.plot(recalls, rates, "o", markersize=5, markerfacecolor="none", color=style["color"])
    axes.set(xlabel="onset recall (%)", ylabel="false entries a minute of exchange", xlim=(0, 102))
    axes.set_ylim(bottom=0)
    _legend(figure, lines)
    return figure


def by_amount(points: Mapping[float, Run], unit: str) -> Figure:
    amounts = sorted(points)
    by_point = [statistics_of(points[amount]) for amount in amounts]
    measures = [
        measure
        for measure in shown_in(Place.CURVES)
        if any(point["mean"][measure.name] is not None for point in by_point)
    ]
    figure = _in_two_columns(len(measures), 1.35, below=0.2)
    for axes, measure in zip(figure.axes, measures, strict=True):
        mean = np.array([point["mean"][measure.name] for point in by_point], float)
        sd = np.array([point["std"][measure.name] for point in by_point], float)
        axes.plot(amounts, mean, marker=".", color=COLOURS[0])
        _band(axes, amounts, mean, sd, COLOURS[0], measure.range)
        axes.set(title=_panel_title(measure.heading(Place.CURVES)))
    figure.supxlabel(unit, fontsize="medium")
    return figure


def by_hours(curves: Mapping[str, Mapping[float, Run]], group: Sequence[str]) -> Figure:
    styles = _styles(group, next(iter(curves)))
    figure = _with_legend(2.1, styles)
    lines = {}
    axes = figure.subplots()
    for name, style in styles.items():
        hours = sorted(curves[name])
        mean = np.array([curves[name][amount].metrics["mean_map"] for amount in hours], float)
        sd = np.array([curves[name][amount].metrics["mean_map_std"] for amount in hours], float)
        (lines[name],) = axes.plot(hours, mean, marker=".", **style)
        _band(axes, hours, mean, sd, style["color"])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.set(xlabel="hours of training data", ylabel="mean mAP (%)")
    _legend(figure, lines)
    return figure


def timeline(truth: Truth, moment: Moment, scores: Mapping[str, ThresholdedScores]) -> Figure:
    rows = truth.rows_of(moment.recording)
    whole = Span(0, truth.timelines[moment.recording].cutoffs * STEP_MS)
    shown = Span(moment.span.start - MARGIN_MS, moment.span.stop + MARGIN_MS).within(whole)
    figure = _with_legend(1.8, scores)
    lines = {}
    panels = figure.add_gridspec(2)
    above = figure.add_subplot(panels[0])
    below = figure.add_subplot(panels[1], sharex=above)
    above.tick_params(labelbottom=False)
    _draw_people(above, truth, moment.recording, shown)
    lanes_height = LANE * len(above.get_yticks())
    figure.set_figheight(figure.get_figheight() + lanes_height)
    panels.set_height_ratios([lanes_height, 1.1])
    times = truth.cutoff * STEP_MS / 1000
    near = rows.start + np.array(Span(max(1, shown.start), shown.stop).rows)
    for number, (name, scorer) in enumerate(scores.items()):
        q = scorer.scores[0]
        colour = COLOURS[number]
        (lines[name],) = below.plot(times[near], q[near], color=colour, drawstyle="steps-post")
        below.axhline(scorer.thresholds[0, rows.start], color=colour, linestyle="--", linewidth=0.8)
        false = np.intersect1d(entries(truth.exchange_rows, scorer.margins[0], 0), near)
        below.plot(times[false], q[false], "x", color=colour)
    for axes in (above, below):
        axes.axvspan(moment.span.start / 1000, moment.span.stop / 1000, color="#f0e442", alpha=0.22, lw=0, zorder=0)
    below.set(xlabel="time in the recording (s)", ylabel="wearer's score", xlim=np.divide(shown, 1000))
    _legend(figure, lines)
    return figure


def _draw_people(axes: Axes, truth: Truth, number: int, shown: Span) -> None:
    recording = truth.timelines[number]
    speech = truth.events[number].segments
    in_view: dict[int, list[Span]] = {}
    if recording.sightings is not None:
        for slot, person in recording.sightings[["slot", "person"]].tolist():
            in_view.setdefault(person, []).append(Span(slot * SLOT_MS, (slot + 1) * SLOT_MS))

    def bars(spans: Sequence[Span]) -> list[tuple[float, float]]:
        near = (span for span in bridge(spans, 0) if span.start < shown.stop and span.stop > shown.start)
        return [(span.start / 1000, span.length / 1000) for span in near]

    people = [recording.wearer]
    names = ["wearer"]
    for person in sorted((speech.keys() | in_view.keys()) - {recording.wearer}):
        if bars([*speech.get(person, []), *in_view.get(person, [])]):
            kind = "track" if recording.untied and person in in_view else "person"
            people.append(person)
            names.append(f"{kind} {person}" if person >= 0 else "unknown")
    for lane, person in enumerate(people):
        axes.broken_barh(bars(in_view.get(person, [])), (lane - 0.42, 0.84), color="0.5", alpha=0.2, lw=0)
        axes.broken_barh(bars(speech.get(person, [])), (lane - 0.25, 0.5), color="0.45" if lane else "black", lw=0)
    axes.set(yticks=range(len(people)), yticklabels=names, ylim=(len(people) - 0.4, -0.6))


def attention_maps(attention: AttentionSummary) -> Figure:
    rows, columns = next(iter(attention.maps.values())).shape
    map_width = WIDTH / min(len(attention.maps), 2) - 0.1
    figure = _in_two_columns(len(attention.maps), map_width * rows / columns + 0.35, below=0.65)
    panels = figure.axes
    highest = max(values.max() for values in attention.maps.values())
    scale = Normalize(0, max(2, highest))
    for axes, (when, values) in zip(panels, attention.maps.items(), strict=True):
        image = axes.pcolormesh(values, norm=scale, cmap="viridis")
        axes.set(title=_panel_title(when), xticks=[], yticks=[], ylim=(len(values), 0))
    figure.colorbar(image, ax=list(panels), label="times an even share", shrink=0.8, location="bottom")
    return figure
