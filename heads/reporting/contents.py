"""The sections of a report, and the tables, figures and paragraphs in each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from egocache import counted
from heads.batches.counterfactuals import COUNTERFACTUALS
from heads.comparison import Comparison, compare_estimates
from heads.labels.castings import recording_of
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import DEFAULT_RECALL
from heads.reporting import differences, figures, score_tables
from heads.reporting.attention import attention_table, read_attention
from heads.reporting.error_tables import error_tables
from heads.reporting.grouping import even_parts, in_groups
from heads.reporting.hours import curves_by_hours
from heads.reporting.moments import choose_moments
from heads.reporting.page import Page, PagePart
from heads.reporting.rendering import Drawing, render_all, styled
from heads.reporting.table import Cell, Table
from heads.reporting.thresholded import ThresholdedScores, trade_off, with_thresholds
from heads.runs.caveats import about_stand_ins, caveats, counterfactual_of, marked, scored_part
from heads.runs.comparable import READ_AT_ONCE, LoadedRun
from heads.runs.run import Run
from heads.scores.intervals import Bootstrap
from heads.scores.threads import in_threads
from heads.settings import Settings

BASICS = (
    "Every 0.2 s, a run forecasts whether the wearer, other people or nobody (background) will be speaking "
    "0.2 to 2 s ahead. AP is average precision, mAP is its mean over those three classes, and mean mAP also averages "
    "over the ten horizons. The Events section explains false entries, onsets and yields."
)
TERMS = (
    "These measures use the score for the wearer speaking in the next 0.2 s. An onset is the wearer starting to "
    "speak, and it is hit if the score reaches a threshold in the second before. An exchange is two or more other "
    "people talking among themselves. A false entry is the score reaching the threshold during an exchange, counted "
    "at most once a second. A yield is the wearer handing over to someone else, and it is hit if the score falls "
    "below another threshold in the second before. Onset AP and offset AP score the wearer's starts and stops at the "
    "last cutoff before each. The controls are simple rules that a head should beat."
)
TIMELINE_KEY = (
    "Dark bars are speech, and light grey shows when a person is in view. Dashed lines are thresholds, crosses are "
    "false entries, and the chosen stretch is yellow."
)
UNTIED_KEY = " Detected tracks are not tied to speakers, so they have rows of their own."

Part = PagePart | Drawing
Section = tuple[str, list[Part]]  # with its heading


@dataclass(frozen=True)
class Results:
    """One table of runs at the top of a report, and what goes under it."""

    name: str  # a word for the list of sections
    title: str
    rows: Mapping[str, str]  # for each row's name, that run's name in the whole report
    pairs: Sequence[tuple[str, str]] = ()  # names of rows A and B; by default the first row is A to each of the rest
    extras: Sequence[Table | str] = ()  # shown after the differences


@dataclass(frozen=True)
class Outline:
    """What a study adds to the report of its runs."""

    title: str = "Speech forecasts and interruptions"
    results: Sequence[Results] = ()  # by default, one table has every run
    caveats: Sequence[str] = ()
    choices: Sequence[Table] = ()  # the candidates of each arm that chose its settings
    chosen: Mapping[str, Sequence[str]] = field(default_factory=dict)  # which settings those were, by the arm's name


class Pair(NamedTuple):
    """The names of two runs, or of their rows."""

    a: str
    b: str


class Curve(NamedTuple):
    """What the runs on one curve share."""

    heads: str  # a hash of their weights
    kind: str  # of counterfactual


class Contents:
    """Builds the page of some runs. `named` has each run with its stored predictions, by its name."""

    def __init__(self, named: Mapping[str, LoadedRun], outline: Outline, bootstrap: Bootstrap) -> None:
        self._shown = {name: marked(name, loaded.run) for name, loaded in named.items()}
        saved = {self._shown[name]: loaded for name, loaded in named.items()}
        self._saved = saved
        self._outline = outline
        self._bootstrap = bootstrap
        self._runs = {name: loaded.run for name, loaded in saved.items()}
        first = next(iter(saved))
        self._first = self._runs[first]
        self._truth = saved[first].truth
        self._tables = outline.results or [Results("main", outline.title, {name: name for name in named})]
        self._pairs = list(dict.fromkeys(pair for table in self._tables for pair in self._pairs_of(table).values()))
        self._caveats = [*caveats(self._runs.values()), *outline.caveats]
        self._groups = in_groups(self._runs)
        self._about_thresholds = score_tables.about_thresholds(self._runs)

        self._scores: dict[str, ThresholdedScores] = {}
        for name, loaded in saved.items():
            by_seed = dict(zip(loaded.run.settings.seeds, loaded.scores, strict=True))
            self._scores[name] = with_thresholds(loaded.truth, by_seed, loaded.run)
        self._controls: dict[str, ThresholdedScores] = {}
        for name in CONTROLS:
            scores = {name: control_scores(name, self._truth)}
            self._controls[score_tables.control_name(name)] = with_thresholds(self._truth, scores, self._first)

    def page(self) -> Page:
        runs = self._runs
        truth = self._truth
        with styled(figures.STYLE):
            sections: dict[str, list[Part]] = {
                "Choices": [*self._outline.choices],
                "Horizons": [*self._horizons(), score_tables.horizon_table(runs)],
                "Events": [TERMS, *self._trade_off(), score_tables.entry_table(runs), score_tables.yield_table(runs)],
                "Training": [*self._by_hours(), *self._learning()],
                "Counterfactuals": self._curves(),
                "Conversations": [score_tables.conversation_table(runs)],
                "Errors": [*error_tables(truth, self._scores, self._groups, self._about_thresholds)],
                "Timelines": self._timelines(),
                "Attention": self._attention(),
                "Data and runs": [score_tables.count_table(truth.counts(), truth.excluded()), run_table(runs)],
            }
        rendered = self._rendered([*self._results(), *sections.items()])
        return Page(self._outline.title, self._about(), self._caveats, rendered)

    def _rendered(self, sections: Sequence[Section]) -> list[tuple[str, list[PagePart]]]:
        drawings = [part for _, parts in sections for part in parts if isinstance(part, Drawing)]
        rendered = render_all(drawings, figures.STYLE, " ".join(about_stand_ins(self._runs.values())))
        return [
            (heading, [rendered[part.name] if isinstance(part, Drawing) else part for part in parts])
            for heading, parts in sections
        ]

    def _about(self) -> str:
        timelines = self._truth.timelines
        recordings = {recording_of(timeline.id) for timeline in timelines}
        groups = {timeline.group for timeline in timelines}
        return (
            f"This page shows {counted(len(self._runs), 'run')} on {self._first.record.dataset} data, "
            f"scored on {scored_part(self._first)}: {counted(len(recordings), 'recording')} "
            f"from {counted(len(groups), 'conversation')}, "
            f"{self._truth.counts()['minutes']:,.1f} minutes in all. {BASICS}"
        )

    def _rows_of(self, results: Results) -> dict[str, str]:
        """The same as `results.rows`, with the names as they are shown."""
        shown = {row: self._shown[name] for row, name in results.rows.items()}
        return {marked(row, self._runs[name]): name for row, name in shown.items()}

    def _pairs_of(self, results: Results) -> dict[Pair, Pair]:
        """For each pair of rows that the table compares, the pair of runs."""
        rows = self._rows_of(results)
        shown = dict(zip(results.rows, rows, strict=True))
        first, *others = results.rows
        pairs = results.pairs or [(first, row) for row in others]
        return {Pair(shown[a], shown[b]): Pair(rows[shown[a]], rows[shown[b]]) for a, b in pairs}

    def _results(self) -> list[Section]:
        """A lone table is the main one. Several get a section each, and the main table of every run comes last."""
        compared = self._compare()
        rest = [score_tables.pause_table(self._runs), score_tables.further_table(self._runs)]
        if len(self._tables) == 1:
            return [("Results", [*self._table_and_differences(self._tables[0], compared), *rest])]
        sections: list[Section] = []
        for number, results in enumerate(self._tables, 1):
            main, *under = self._table_and_differences(results, compared)
            assert isinstance(main, Table)
            parts: list[Part] = [replace(main, name=f"table-{number}", title=results.title)]
            for part in under:
                parts.append(replace(part, name=f"{part.name}-{number}") if isinstance(part, Table) else part)
            sections.append((f"Table: {results.name}", parts))
        return [*sections, ("All runs", [replace(score_tables.main_table(self._runs), folded=True), *rest])]

    def _table_and_differences(self, results: Results, compared: Mapping[Pair, Comparison]) -> list[Table | str]:
        runs = {row: self._runs[name] for row, name in self._rows_of(results).items()}
        tables = [replace(score_tables.main_table(runs), folded=False)]
        own = {(rows.a, rows.b): compared[pair] for rows, pair in self._pairs_of(results).items()}
        if own:
            tables += [differences.finding_table(own), differences.difference_table(own)]
        warnings = [*caveats(runs.values()), *self._outline.caveats]
        return [*(replace(table, caveats=warnings) for table in tables), *results.extras]

    def _compare(self) -> dict[Pair, Comparison]:
        paired = dict.fromkeys(name for pair in self._pairs for name in pair)
        estimates = {name: self._saved[name].estimates(self._bootstrap) for name in paired}
        return {
            Pair(a, b): compare_estimates(self._bootstrap, self._runs[a], estimates[a], self._runs[b], estimates[b])
            for a, b in self._pairs
        }

    def _for_each_group(
        self, draw: Callable[[list[str]], Figure], name: str, title: str, note: str, groups: list[list[str]]
    ) -> list[Part]:
        drawn = list(map(draw, groups))
        if len(drawn) == 1:
            return [Drawing(drawn[0], name, title, note)]
        figures.share_scales(drawn)
        note += " These figures share their scales, and the first run is repeated in light grey."
        return [
            Drawing(figure, f"{name}-{number}", f"{title}, {number} of {len(drawn)}", note)
            for number, figure in enumerate(drawn, 1)
        ]

    def _horizons(self) -> list[Part]:
        draw = partial(figures.ap_by_horizon, self._runs)
        note = "A band is one standard deviation over seeds."
        return self._for_each_group(draw, "ap-by-horizon", "AP against horizon", note, self._groups)

    def _by_hours(self) -> list[Part]:
        chosen = {self._shown[name]: keys for name, keys in self._outline.chosen.items()}
        curves = curves_by_hours(self._runs, chosen)
        if not curves:
            return []
        varying = "--hours, and in any settings chosen on dev" if chosen else "--hours"
        note = f"The runs on a line differ only in {varying}. A band is one standard deviation over seeds."
        draw = partial(figures.by_hours, curves)
        return self._for_each_group(draw, "by-hours", "Mean mAP against training data", note, even_parts(list(curves)))

    def _learning(self) -> list[Part]:
        groups = [group for group in self._groups if any(self._runs[name].learning_curve for name in group)]
        if not groups:
            return []
        note = (
            "The loss is the mean over an epoch. Dev is scored only where it is held out. The last epoch is always "
            "kept. A band is one standard deviation over seeds and folds."
        )
        draw = partial(figures.learning_curves, self._runs)
        return self._for_each_group(draw, "learning", "Training by epoch", note, groups)

    def _trade_off(self) -> list[Part]:
        if not (self._truth.exchange_rows.size and self._truth.onsets.rows.size):
            return ["There is no curve of false entries against recall: it needs an exchange and an onset."]
        scorers = self._scores | self._controls
        curves = {name: trade_off(self._truth, scorer.scores) for name, scorer in scorers.items()}
        note = (
            "Lower is better. The lines sweep the threshold on the scored recordings, so no agent could have chosen a "
            "point on them. Rings mark the held-out thresholds of the tables, for 70, 80 and 90% recall."
        )
        draw = partial(figures.entries_by_recall, curves, self._runs)
        return self._for_each_group(draw, "entries-by-recall", "False entries against onset recall", note, self._groups)

    def _curves(self) -> list[Part]:
        curves: dict[Curve, dict[float, Run]] = {}
        for run in self._runs.values():
            change = counterfactual_of(run)
            if run.record.evaluation and change and change.amount is not None:
                curve = Curve(run.record.evaluation.heads, change.kind)
                curves.setdefault(curve, {})[change.amount] = run
        note = f"The same heads are scored at each amount. A band is one SD over seeds. {self._about_thresholds}"
        parts: list[Part] = []
        for number, (curve, points) in enumerate(curves.items(), 1):
            if len(points) > 1:
                figure = figures.by_amount(points, str(COUNTERFACTUALS[curve.kind].unit))
                fusion = next(iter(points.values())).settings.fusion
                parts.append(Drawing(figure, f"curve-{number}-{curve.kind}", f"{fusion} under {curve.kind}", note))
        return parts

    def _timelines(self) -> list[Part]:
        if self._pairs:
            a, b = self._pairs[0]
        else:
            a = score_tables.control_name("recency")
            b = next(iter(self._runs))
        first, second = (self._scores.get(name) or self._controls[name] for name in (a, b))
        parts: list[Part] = [
            f"A is {a} and B is {b}, each with its first seed, at {DEFAULT_RECALL}% recall. A fixed rule chose these "
            f"moments. They illustrate the totals and prove nothing alone. {self._about_thresholds}"
        ]
        for title, moment in choose_moments(self._truth, first, second).items():
            if isinstance(moment, str):
                parts.append(f"{title} is not drawn. {moment}")
                continue
            figure = figures.timeline(self._truth, moment, {f"A: {a}": first, f"B: {b}": second})
            recording = self._truth.timelines[moment.recording]
            note = f"{recording.id}. {moment.outcome} {TIMELINE_KEY}"
            if recording.untied:
                note += UNTIED_KEY
            name = "timeline-" + title.removeprefix("A ").lower().replace(" ", "-")
            parts.append(Drawing(figure, name, title, note))
        return parts

    def _attention(self) -> list[Part]:
        summaries = in_threads(read_attention, self._saved.values(), most=READ_AT_ONCE)
        found = {name: summary for name, summary in zip(self._saved, summaries, strict=True) if summary}
        note = (
            "Each map covers the picture. It is the mean over seeds and attention heads, in the commonest token grid."
        )
        parts: list[Part] = [attention_table(found)]
        for number, (name, summary) in enumerate(found.items(), 1):
            if summary.maps:
                figure = figures.attention_maps(summary)
                parts.append(Drawing(figure, f"attention-{number}", f"Attention of {name}", note))
        return parts


def run_table(runs: Mapping[str, Run]) -> Table:
    rows: list[list[Cell]] = []
    for name, run in runs.items():
        streams = ", ".join(f"{stream} {identity[:8]}" for stream, identity in run.streams.items())
        changed = "; ".join(_changed_settings(run))
        rows.append([name, run.settings.fusion, streams or "none", changed or "none"])
    header = ["Run", "Fusion", "Streams, by id", "Settings other than the defaults"]
    return Table("runs", "The runs", header, rows)


def _changed_settings(run: Run) -> list[str]:
    defaults = asdict(Settings(fusion=run.settings.fusion))
    changed = [f"{key} {value}" for key, value in asdict(run.settings).items() if value != defaults[key]]
    change = counterfactual_of(run)
    if change:
        changed.append(f"counterfactual {change}")
    for key, value in run.record.tuning_options.items():
        if value and key not in ("seed", "calibrate"):
            changed.append(f"LoRA {key} {value}")
    changed += [f"{other.option} {other.name}" for other in run.record.learnt_from]
    if run.settings.row.source:
        changed.append(f"code {run.settings.row.source[:8]}")
    return changed
