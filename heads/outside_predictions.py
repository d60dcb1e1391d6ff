"""`score` turns another program's predictions into a run, and `pairs` lists the rows that they need."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import structs

from egocache import Cache, CachedRecording, EgocacheError, open_cache
from egocache.constants import STEPS_PER_SECOND
from egocache.errors import blaming
from egocache.files import outputs
from egocache.files.hashes import hash_bytes, hash_file
from egocache.terminal.text import not_a_formula
from heads.batches.corpus import Corpus, open_corpus
from heads.batches.identities import require_held_out
from heads.batches.paths import CachePaths
from heads.fusions import CustomFusion, outside_row
from heads.labels.castings import castings
from heads.labels.truth import Truth
from heads.notices import log
from heads.runs.destination import commit_run, reserve_run
from heads.runs.outside_table import MAX_CSV_BYTES, SCORES, OutsideTable
from heads.runs.provenance import provenance
from heads.runs.record import Calibration, OutsidePredictions, Record
from heads.runs.run import Run
from heads.runs.writer import Forecasts, describe, pair_columns, truth_of, write_results
from heads.scores.average_precision import given_scores
from heads.scores.metrics import calibrate, require_onsets
from heads.settings import MAX_SEEDS, Settings, Splits
from heads.training.inference import RecordingForecast

FILLED_BYTES = 85  # of a CSV row besides its name, with a time, a horizon and three scores of 17 digits
ROWS_AT_ONCE = 2**16


def score(
    table: Any,
    features: Cache | str | Path,
    out: str | Path | None = None,
    *,
    split: str = Settings.eval,
    label_rule: str = Settings.label_rule,
    wearer: str = Settings.wearer,
    other_seeds: Sequence[Any] = (),
    fixed: bool = False,
) -> Run:
    """Score predictions against the labels of the cache `features`, and write them as a run.

    `table` is a CSV or Parquet file, or anything that `pyarrow.table` takes, such as a dict of
    columns. Each cutoff takes the latest row at or before it, which must be under 0.2 s old.
    If the table covers dev, thresholds are chosen there. For an interval, give `other_seeds`,
    which are the tables of the same model trained with other seeds. Or say that the model is
    `fixed`, as a rule or a released checkpoint is.
    """
    features = features.path if isinstance(features, Cache) else features
    cache = open_cache(features)
    if len(other_seeds) >= MAX_SEEDS:
        raise EgocacheError(f"give at most {MAX_SEEDS} tables, one for each seed")
    settings = replace(_settings(split, label_rule, wearer), seeds=range(1 + len(other_seeds)))
    recordings = _by_id(cache, wearer)
    tables = _read_tables([table, *other_seeds], recordings)
    corpus = _open_covered(features, cache, recordings, tables, settings)
    truth = truth_of(corpus.scored, settings)
    on_scored = _by_seed(tables, truth)
    if tables[0].is_of_pauses(truth):
        log.warning("the table has scores only at the pauses, so every measure but pause AUC is shown as a dash")
        corpus = replace(corpus, calibration=[])
    elif not given_scores(on_scored[0]).all():
        log.warning("the table leaves out some classes or horizons, so a mean over them is shown as a dash")
    on_dev, calibration = _calibrate(tables, corpus, settings, features)
    predictions = OutsidePredictions(_hash_of_scores(on_scored, on_dev), bool(fixed))
    record = _describe_scoring(corpus, settings, tables, predictions, calibration)
    with reserve_run(out, _default_folder(features, tables[0]), record) as reservation:
        write_results(reservation.draft, record, truth, _by_recording(on_scored, truth))
        return commit_run(reservation)


def _read_tables(given: Sequence[Any], recordings: Mapping[str, CachedRecording]) -> list[OutsideTable]:
    lengths = {name: recording.cutoffs for name, recording in recordings.items()}
    return [OutsideTable(table, lengths) for table in given]


def _open_covered(
    features: str | Path,
    cache: Cache,
    recordings: Mapping[str, CachedRecording],
    tables: Sequence[OutsideTable],
    settings: Settings,
) -> Corpus:
    """The labels of the scored split, and those of dev if any table covers it."""
    split = settings.eval
    has_dev = any(table.covers(_labelled(recordings, "dev")) for table in tables)
    splits = Splits(training=(), calibration=("dev",) if has_dev else (), scored=(split,))
    corpus = open_corpus(CachePaths(features), settings, splits)
    shared_groups: set[str] = set()
    for name in (*splits.calibration, split):
        shared_groups.update(require_held_out(cache, name))
    for table in tables:
        if not table.covers(_labelled(recordings, split)):
            advice = "fill in the table that `heads pairs` writes"
            if has_dev:
                advice = "to score dev, give --eval dev"
            raise EgocacheError(f"{table.name}: has no score for a {split} recording of {features}; {advice}")
    return replace(corpus, shared_groups=sorted(shared_groups))


def _calibrate(
    tables: Sequence[OutsideTable], corpus: Corpus, settings: Settings, features: str | Path
) -> tuple[np.ndarray, Calibration | None]:
    """The tables' scores on dev, and the thresholds that they give if dev has an onset."""
    if not corpus.calibration:
        return np.empty(0, np.float32), None
    dev = truth_of(corpus.calibration, settings)
    on_dev = np.stack([table.probabilities(dev, events_only=True) for table in tables])
    if not dev.onsets.rows.size:
        return on_dev, None
    require_onsets(dev, features)
    return on_dev, Calibration(**calibrate(dev, settings.seeds, on_dev))


def _hash_of_scores(*arrays: np.ndarray) -> str:
    return hash_bytes(b"".join(np.nan_to_num(scores, nan=-1).tobytes() for scores in arrays))


def _describe_scoring(
    corpus: Corpus,
    settings: Settings,
    tables: Sequence[OutsideTable],
    predictions: OutsidePredictions,
    calibration: Calibration | None,
) -> Record:
    """A table that one of our runs wrote passes its warnings on."""
    deployable = all(table.marks.get("deployable", True) for table in tables)
    settings = replace(settings.with_row(reads_labels=not deployable), calibrate=bool(calibration))
    if not calibration:
        corpus = replace(corpus, calibration=[])
    return structs.replace(
        describe(corpus, settings),
        predictions=predictions,
        calibration=calibration,
        random_weights=any(table.marks.get("random_weights", False) for table in tables),
        provenance=provenance(None),
    )


def _default_folder(features: str | Path, table: OutsideTable) -> Path:
    name = Path(table.name).stem.removeprefix("the ")
    return Path("runs", f"{Path(features).resolve().name}-{name}")


def _by_recording(probabilities: np.ndarray, truth: Truth) -> Forecasts:
    return {
        timeline.id: RecordingForecast(probabilities[:, truth.rows_of(number)], None, ())
        for number, timeline in enumerate(truth.timelines)
    }


def _by_seed(tables: Sequence[OutsideTable], truth: Truth) -> np.ndarray:
    """The tables' scores, as [seeds, rows, horizons, classes]."""
    by_seed: list[np.ndarray] = []
    for table in tables:
        scores = table.probabilities(truth)
        if by_seed and not np.array_equal(np.isnan(scores), np.isnan(by_seed[0])):
            raise EgocacheError(f"{table.name}: has other classes, horizons or cutoffs than {tables[0].name}")
        if any(np.array_equal(scores, earlier, equal_nan=True) for earlier in by_seed):
            raise EgocacheError(
                f"{table.name}: has the same scores as an earlier table, so it is not another seed. If no seed "
                "changes them, give one table and --fixed"
            )
        by_seed.append(scores)
    return np.stack(by_seed)


def pairs(
    features: Cache | str | Path,
    out: str | Path | None = None,
    *,
    split: str = Settings.eval,
    wearer: str = Settings.wearer,
    pauses: bool = False,
) -> pa.Table:
    """The table for `score`, with its scores empty: every scored pair of dev and of `split`.

    With `pauses`, it has only the cutoffs of `split` at which pause AUC is judged.
    With `out`, it is also written there as CSV or Parquet.
    """
    features = features.path if isinstance(features, Cache) else features
    settings = _settings(split, Settings.label_rule, wearer)
    cache = open_cache(features)
    adds_dev = not pauses and split != "dev" and _labelled(cache.recordings, "dev")
    splits = ("dev", split) if adds_dev else (split,)
    recordings = open_corpus(CachePaths(features), settings, Splits((), (), splits)).scored
    for name in splits:
        require_held_out(cache, name)
    if not any(recording.main.split == split for recording in recordings):
        raise EgocacheError(f"{features}: has no {split} recording with speech labels")
    rows_of = _pause_rows if pauses else _pair_rows
    table = pa.concat_tables(rows_of(truth_of([recording], settings)) for recording in recordings)
    if not table.num_rows:
        raise EgocacheError(f"{features}: has no {'pause' if pauses else 'cutoff'} to judge in {split}")
    if out is not None:
        write_pairs(table, Path(out))
    return table


def _pair_rows(truth: Truth) -> pa.Table:
    columns = pair_columns(truth)
    empty = pa.nulls(len(columns["time"]), pa.float32())
    return pa.table(columns | dict.fromkeys(SCORES, empty))


def _pause_rows(truth: Truth) -> pa.Table:
    """`after` is past knowledge, and gains nothing by itself, since the two sides are judged apart."""
    rows = truth.pauses["row"]
    names = pa.array([timeline.id for timeline in truth.timelines])
    return pa.table(
        {
            "recording": names.take(truth.recording[rows]),
            "time": truth.cutoff[rows] / STEPS_PER_SECOND,
            "after": pa.array(np.where(truth.pauses["after_wearer"], "wearer", "others"), pa.string()),
            "p_wearer": pa.nulls(len(rows), pa.float32()),
        }
    )


def _settings(split: str, label_rule: str, wearer: str) -> Settings:
    fusion = CustomFusion.of("predictions", outside_row(reads_labels=False))
    return Settings(fusion=fusion, seeds=(0,), eval=split, label_rule=label_rule, wearer=wearer)


def _by_id(cache: Cache, wearer: str) -> dict[str, CachedRecording]:
    """The recordings under the ids that a table may use. With `--wearer each`, those are castings."""
    known: dict[str, CachedRecording] = {}
    for name, recording in cache.recordings.items():
        cast: Iterable[str] = ()
        if recording.labelled:
            has_speakers = wearer == "each" and recording.is_finished()
            speech = recording.speech() if has_speakers else ()
            with blaming(cache.path):
                cast = castings(name, speech, recording.cutoffs, recording.wearer, wearer)
        known |= dict.fromkeys(cast or [name], recording)
    return known


def _labelled(recordings: Mapping[str, CachedRecording], split: str) -> list[str]:
    return [name for name, recording in recordings.items() if recording.split == split and recording.labelled]


def why_not_csv(table: pa.Table) -> str | None:
    """Why `score` would refuse this table of `pairs` as a CSV file once it is filled in, if it would."""
    counts = table["recording"].value_counts().to_pylist()
    rows_by_name = {not_a_formula(count["values"]): count["counts"] for count in counts}
    if len(rows_by_name) < len(counts):
        return "two of its recordings would get the same name in a CSV file"
    size = sum(rows * (len(name.encode()) + FILLED_BYTES) for name, rows in rows_by_name.items())
    if size > MAX_CSV_BYTES:
        return f"once filled in, it could pass the {MAX_CSV_BYTES / 1e6:g} MB of CSV that `heads score` reads"
    return None


def write_pairs(table: pa.Table, out: Path) -> None:
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise EgocacheError(f"--out {out}: give a name that ends in .csv or .parquet")
    cause = why_not_csv(table) if out.suffix.lower() == ".csv" else None
    if cause:
        raise EgocacheError(f"--out {out}: {cause}; give a name that ends in .parquet")
    with outputs.reserve(out) as reservation:
        if out.suffix.lower() == ".parquet":
            pq.write_table(table, reservation.draft)
        else:
            _write_csv(table, reservation.draft)
        # Only an equal file is replaced, so one that has been filled in is left alone.
        reservation.commit({out: hash_file(reservation.draft)})


def _write_csv(table: pa.Table, path: Path) -> None:
    safe = {name: not_a_formula(name) for name in table["recording"].unique().to_pylist()}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(table.column_names)
        for batch in table.to_batches(ROWS_AT_ONCE):
            names, *other_columns = batch.to_pydict().values()
            writer.writerows(zip(map(safe.get, names), *other_columns, strict=True))
