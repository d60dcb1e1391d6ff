"""The sections of a report, and the tables, figures and paragraphs in each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from matplotlib.figure import Figure

from egocache import counted
from heads.batches.counterfactuals import KINDS
from heads.comparison import compare_estimates
from heads.labels.castings import recording_of
from heads.labels.controls import CONTROLS, control_scores
from heads.labels.events import DEFAULT_RECALL
from heads.reporting import differences, figures, score_tables
from heads.reporting.attention import attention_table, read_attention
from heads.reporting.error_tables import error_tables
from heads.reporting.grouping import in_groups
from heads.reporting.moments import choose_moments
from heads.reporting.page import Page, PagePart
from heads.reporting.table import Cell, Table
from heads.reporting.thresholded import trade_off, with_thresholds
from heads.runs.caveats import caveats, counterfactual_of, scored_part
from heads.runs.folder import record_of
from heads.runs.reader import LoadedRun
from heads.runs.run import Run
from heads.scores.intervals import Bootstrap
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


@dataclass(frozen=True)
class Outline:
    """What a study adds to the report of its runs."""

    title: str = "Speech forecasts and interruptions"
    pairs: Sequence[tuple[str, str]] = ()  # names of runs A and B; by default the first run is A to each of the rest
    extras: Sequence[PagePart] = ()  # shown after the main table
    caveats: Sequence[str] = ()


class Contents:
    def __init__(self, saved: Mapping[str, LoadedRun], outline: Outline, bootstrap: Bootstrap) -> None:
        self._saved, self._outline, self._bootstrap = saved, outline, bootstrap
        self._runs = {name: each.run for name, each in saved.items()}
        (first, self._first), *others = saved.items()
        self._pairs = list(outline.pairs) or [(first, name) for name, _ in others]
        self._truth, self._caveats = self._first.truth, [*caveats(self._runs.values()), *outline.caveats]
        self._groups = in_groups(self._runs)
        self._about_thresholds = score_tables.about_thresholds(self._runs)
        self._scores, self._controls = {}, {}
        for name, each in saved.items():
            by_seed = dict(zip(each.run.settings.seeds, each.scores, strict=True))
            self._scores[name] = with_thresholds(each.truth, by_seed, each.run)
        for name in CONTROLS:
            scores = {name: control_scores(name, self._truth)}
            self._controls[score_tables.control_name(name)] = with_thresholds(self._truth, scores, self._first.run)

    def page(self) -> Page:
        runs, truth, compared = self._runs, self._truth, self._compare()
        with figures.styled():
            sections: dict[str, list[PagePart]] = {
                "Results": [
                    *([differences.finding_table(compared)] if compared else []),
                    score_tables.main_table(runs),
                    *self._outline.extras,
                    score_tables.pause_table(runs),
                    *([differences.difference_table(compared)] if compared else []),
                ],
                "Horizons": [*self._horizons(), score_tables.horizon_table(runs)],
                "Events": [TERMS, *self._trade_off(), score_tables.entry_table(runs), score_tables.yield_table(runs)],
                "Training": self._learning(),
                "Counterfactuals": self._curves(),
                "Conversations": [score_tables.conversation_table(runs)],
                "Errors": [*error_tables(truth, self._scores, self._groups, self._about_thresholds)],
                "Timelines": self._timelines(),
                "Attention": self._attention(),
                "Data and runs": [score_tables.count_table(truth.counts(), truth.excluded()), run_table(runs)],
            }
        recordings = {recording_of(each.id) for each in truth.timelines}
        about = (
            f"This page shows {counted(len(runs), 'run')} on {record_of(self._first.run)['dataset']} data, scored on "
            f"{scored_part(self._first.run)}: {counted(len(recordings), 'recording')} from "
            f"{counted(len({each.group for each in truth.timelines}), 'conversation')}, "
            f"{truth.counts()['minutes']:,.1f} minutes in all. {BASICS}"
        )
        return Page(self._outline.title, about, self._caveats, sections)

    def _compare(self) -> differences.Comparisons:
        paired = dict.fromkeys(name for pair in self._pairs for name in pair)
        estimates = {name: self._saved[name].estimates(self._bootstrap) for name in paired}
        return {
            (a, b): compare_estimates(self._bootstrap, self._runs[a], estimates[a], self._runs[b], estimates[b])
            for a, b in self._pairs
        }

    def _render(self, figure: Figure, name: str, title: str, note: str) -> PagePart:
        return figures.render(figure, name, title, note, " ".join(self._caveats))

    def _for_each_group(
        self, draw: Callable[[list[str]], Figure], name: str, title: str, note: str, groups: list[list[str]]
    ) -> list[PagePart]:
        drawn = list(map(draw, groups))
        if len(drawn) == 1:
            return [self._render(drawn[0], name, title, note)]
        figures.share_scales(drawn)
        note += " These figures share their scales, and the first run is repeated in light grey."
        return [
            self._render(figure, f"{name}-{number}", f"{title}, {number} of {len(drawn)}", note)
            for number, figure in enumerate(drawn, 1)
        ]

    def _horizons(self) -> list[PagePart]:
        draw, note = partial(figures.ap_by_horizon, self._runs), "A band is one standard deviation over seeds."
        return self._for_each_group(draw, "ap-by-horizon", "AP against horizon", note, self._groups)

    def _learning(self) -> list[PagePart]:
        groups = [group for group in self._groups if any(self._runs[name].learning_curve for name in group)]
        note = (
            "The loss is the mean over an epoch. Dev is scored only where it is held out. The last epoch is always "
            "kept. A band is one standard deviation over seeds and folds."
        )
        draw = partial(figures.learning_curves, self._runs)
        return self._for_each_group(draw, "learning", "Training by epoch", note, groups) if groups else []

    def _trade_off(self) -> list[PagePart]:
        if not (self._truth.exchange_rows.size and self._truth.onsets.rows.size):
            return ["There is no curve of false entries against recall: it needs an exchange and an onset."]
        scored = (self._scores | self._controls).items()
        curves = {name: trade_off(self._truth, own.scores) for name, own in scored}
        note = (
            "Lower is better. The lines sweep the threshold on the scored recordings, so no agent could have chosen a "
            "point on them. Rings mark the held-out thresholds of the tables, for 70, 80 and 90% recall."
        )
        draw = partial(figures.entries_by_recall, curves, self._runs)
        return self._for_each_group(draw, "entries-by-recall", "False entries against onset recall", note, self._groups)

    def _curves(self) -> list[PagePart]:
        curves: dict[tuple[str, str], dict[float, Run]] = {}
        for run in self._runs.values():
            if (change := counterfactual_of(run)) and change.amount is not None:
                curves.setdefault((record_of(run)["evaluation"]["heads"], change.kind), {})[change.amount] = run
        note = f"The same heads are scored at each amount. A band is one SD over seeds. {self._about_thresholds}"
        return [
            self._render(
                figures.by_amount(points, str(KINDS[kind].unit)),
                f"curve-{number}-{kind}",
                f"{next(iter(points.values())).settings.fusion} under {kind}",
                note,
            )
            for number, ((_, kind), points) in enumerate(curves.items(), 1)
            if len(points) > 1
        ]

    def _timelines(self) -> list[PagePart]:
        a, b = self._pairs[0] if self._pairs else (score_tables.control_name("recency"), next(iter(self._runs)))
        first, second = (self._scores.get(name) or self._controls[name] for name in (a, b))
        parts: list[PagePart] = [
            f"A is {a} and B is {b}, each with its first seed, at {DEFAULT_RECALL}% recall. A fixed rule chose these "
            f"moments. They illustrate the totals and prove nothing alone. {self._about_thresholds}"
        ]
        for title, moment in choose_moments(self._truth, first, second).items():
            if isinstance(moment, str):
                parts.append(f"{title} is not drawn. {moment}")
                continue
            figure = figures.timeline(self._truth, moment, {f"A: {a}": first, f"B: {b}": second})
            recording = self._truth.timelines[moment.recording]
            note = f"{recording.id}. {moment.outcome} {TIMELINE_KEY}" + UNTIED_KEY * recording.untied
            parts.append(
                self._render(figure, "timeline-" + title.removeprefix("A ").lower().replace(" ", "-"), title, note)
            )
        return parts

    def _attention(self) -> list[PagePart]:
        found = {name: attention for name, saved in self._saved.items() if (attention := read_attention(saved))}
        note = (
            "Each map covers the picture. It is the mean over seeds and attention heads, in the commonest token grid."
        )
        return [
            attention_table(found),
            *(
                self._render(figures.attention_maps(each), f"attention-{number}", f"Attention of {name}", note)
                for number, (name, each) in enumerate(found.items(), 1)
                if each.maps
            ),
        ]


def run_table(runs: Mapping[str, Run]) -> Table:
    rows: list[list[Cell]] = []
    for name, run in runs.items():
        defaults = asdict(Settings(fusion=run.settings.fusion))
        changed = [f"{key} {value}" for key, value in asdict(run.settings).items() if value != defaults[key]]
        changed += [f"counterfactual {change}"] if (change := counterfactual_of(run)) else []
        tuning = (record_of(run).get("tuning") or {}).items()
        changed += [
            f"LoRA {key} {value}" for key, value in tuning if value and key not in ("from", "seed", "calibrate")
        ]
        changed += [f"code {source[:8]}"] if (source := run.settings.row.source) else []
        streams = ", ".join(f"{stream} {identity[:8]}" for stream, identity in run.streams.items())
        rows.append([name, run.settings.fusion, streams or "none", "; ".join(changed) or "none"])
    return Table("runs", "The runs", ["Run", "Fusion", "Streams, by id", "Settings other than the defaults"], rows)
