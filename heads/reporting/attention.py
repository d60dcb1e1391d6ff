"""Where a head's visual attention went: to which parts of the picture, and to which people."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.labels.events import Events
from heads.labels.timelines import Timeline, box_coverage
from heads.reporting.error_tables import is_speaking
from heads.reporting.table import Cell, Number, Table, number
from heads.runs import folder
from heads.runs.comparable import LoadedRun
from heads.runs.consistency import damaged

COLUMNS = {"recording": pa.string(), "columns": pa.int64(), "null": pa.float16(), "tokens": pa.large_list(pa.float16())}
WHEN = ("All cutoffs", "The second before an onset", "Exchanges")


@dataclass(frozen=True, eq=False)
class AttentionSummary:
    maps: dict[str, np.ndarray]  # for each of WHEN: [rows, columns] of the commonest grid, where 1 is an even share
    rows: list[list[Cell]]  # this run's rows of `attention_table`
    untied: bool = False  # some of its recordings have detected tracks


def read_attention(saved: LoadedRun) -> AttentionSummary | None:
    """Average the saved weights over the seeds. The result is None if the run saved no attention."""
    if not saved.run.record.attention:
        return None
    truth = saved.truth
    masks = np.zeros((len(WHEN), len(truth.targets)), bool)
    masks[0] = True
    masks[1, truth.onsets.rows] = True
    masks[2, truth.exchange_rows] = True
    shares = np.full((len(truth.targets), 5), np.nan)  # null; then attention and area, for speaking and silent people
    totals: dict[tuple[int, ...], np.ndarray] = {}
    sizes: Counter[tuple[int, ...]] = Counter()
    for index, null, tokens in _by_recording(saved):
        rows = truth.rows_of(index)
        grid = tokens.shape[1:]
        shares[rows, 0] = null
        if tokens.size:
            totals[grid] = totals.get(grid, 0) + np.tensordot(masks[:, rows].astype(float), tokens, 1)
            sizes[grid] += len(tokens)
            shares[rows, 1:] = _on_people(truth.timelines[index], truth.events[index], tokens)

    maps = {}
    if sizes:
        commonest = max(sizes, key=sizes.__getitem__)
        for when, total in zip(WHEN, totals[commonest], strict=True):
            if total.any():
                maps[when] = total / total.mean()
    table_rows = [_row(when, shares[mask]) for when, mask in zip(WHEN, masks, strict=True) if mask.any()]
    return AttentionSummary(maps, table_rows, any(timeline.untied for timeline in truth.timelines))


def _row(when: str, shares: np.ndarray) -> list[Cell]:
    means = np.ma.masked_invalid(shares).mean(0).filled(np.nan)
    return [when, Number(len(shares), 0), *(number(100 * float(mean)) for mean in means)]


def _by_recording(saved: LoadedRun) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each recording's index, the null token's weights [cutoffs], and the others' [cutoffs, rows, columns]."""
    paths = [folder.seed_folder(saved.run.path, seed) / folder.ATTENTION_FILE for seed in saved.run.settings.seeds]
    tables = {path: folder.read_table(saved.run, path, COLUMNS) for path in paths}
    for index, timeline in enumerate(saved.truth.timelines):
        nulls, grids = zip(*(_weights(path, table, timeline) for path, table in tables.items()), strict=True)
        if len({grid.shape for grid in grids}) > 1:
            raise damaged(paths[-1], f"its seeds saw different grids in {timeline.id}")
        yield index, np.mean(nulls, 0, float), np.mean(grids, 0, float)


def _weights(path: Path, table: pa.Table, timeline: Timeline) -> tuple[np.ndarray, np.ndarray]:
    part = table.filter(pc.equal(table["recording"], timeline.id))
    tokens = pc.list_flatten(part["tokens"]).to_numpy()
    columns = pc.min(part["columns"]).as_py()
    if len(part) != timeline.cutoffs or not _fills_a_grid(len(tokens), timeline.cutoffs, columns):
        raise damaged(path, f"its weights don't fit the cutoffs of {timeline.id}")
    rows = len(tokens) // (timeline.cutoffs * columns) if columns else 0
    return part["null"].to_numpy(), tokens.reshape(timeline.cutoffs, rows, columns)


def _fills_a_grid(tokens: int, cutoffs: int, columns: int) -> bool:
    if columns > 0:
        return tokens % (cutoffs * columns) == 0
    return tokens == 0 and columns == 0


def _on_people(timeline: Timeline, events: Events, tokens: np.ndarray) -> np.ndarray | float:
    """The shares of attention and of area on speaking, then silent, people: [cutoffs, 4]. Overlaps count once."""
    if timeline.sightings is None or timeline.latest_slot is None or timeline.untied:
        return np.nan
    under = np.zeros((2, *tokens.shape))
    for person in np.unique(timeline.sightings["person"]):
        boxes = timeline.sightings[timeline.sightings["person"] == person]
        covered = np.zeros((timeline.latest_slot[-1] + 1, *tokens.shape[1:]))
        covered[boxes["slot"]] = box_coverage(boxes, tokens.shape[1:])
        silent = 1 - is_speaking(timeline, events, person)
        under[silent, np.arange(len(tokens))] += covered[timeline.latest_slot]
    on_speaking = under[0].clip(max=1)
    on_silent = np.minimum(under[1], 1 - on_speaking)
    shares = []
    for coverage in (on_speaking, on_silent):
        shares.append((coverage * tokens).sum((1, 2)))
        shares.append(coverage.mean((1, 2)))
    return np.column_stack(shares)


def attention_table(by_run: Mapping[str, AttentionSummary]) -> Table:
    header = ["Run", "When", "Cutoffs", "On the null token", "On people speaking", "Their area", "On silent people"]
    rows: list[list[Cell]] = [[name, *row] for name, attention in by_run.items() for row in attention.rows]
    note = (
        "Values are the percent of the attention, and the percent of the picture that those people's boxes cover. "
        "The null token lets a head attend to nothing. A high weight doesn't prove that the head uses what is there."
    )
    if any(attention.untied for attention in by_run.values()):
        note += " The columns on people leave out recordings with detected tracks, which are not tied to speakers."
    return Table("attention", "Where attention went", [*header, "Their area"], rows, note)
