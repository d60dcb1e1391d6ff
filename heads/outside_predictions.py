"""`score` turns another program's predictions into a run, and `pairs` lists the rows that they need."""

import csv
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egocache import Cache, CachedRecording, EgocacheError, open_cache
from egocache.errors import blaming
from egocache.files import outputs
from egocache.terminal.text import not_a_formula
from heads.batches.corpus import CachePaths, open_corpus, require_held_out
from heads.fusions import CustomFusion, outside_row
from heads.labels.castings import castings
from heads.labels.truth import Truth
from heads.notices import log
from heads.runs.destination import commit_run, reserve_run
from heads.runs.outside import SCORES, OutsideTable
from heads.runs.run import Run
from heads.runs.writer import describe, pair_columns, provenance, truth_of, write_results
from heads.scores.average_precision import given_scores
from heads.scores.metrics import calibrate, require_onsets
from heads.settings import MAX_SEEDS, Settings, Splits
from heads.training.inference import RecordingForecast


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

    `table` is a CSV or Parquet file, or anything that `pyarrow.table` takes, such as a dict of columns. If it covers
    dev, thresholds are chosen there. For an interval, give `other_seeds`, which are the tables of the same model
    trained with other seeds. Or say that the model is `fixed`, as a rule or a released checkpoint is.
    """
    features = features.path if isinstance(features, Cache) else features
    cache = open_cache(features)
    if len(other_seeds) >= MAX_SEEDS:
        raise EgocacheError(f"give at most {MAX_SEEDS} tables, one for each seed")
    settings = replace(_settings(split, label_rule, wearer), seeds=range(1 + len(other_seeds)))
    known = _by_id(cache, wearer)
    lengths = {name: recording.cutoffs for name, recording in known.items()}
    tables = [OutsideTable(given, lengths) for given in (table, *other_seeds)]
    settings = settings.with_row(reads_labels=not all(given.marks.get("deployable", True) for given in tables))
    has_dev = any(given.covers(_labelled(known, "dev")) for given in tables)
    corpus = open_corpus(CachePaths(features), settings, Splits((), ("dev",) if has_dev else (), (split,)))
    held_out = [require_held_out(cache, name) for name in (["dev", split] if has_dev else [split])]
    corpus = replace(corpus, shared_groups=sorted(set().union(*held_out)))
    for given in tables:
        if not given.covers(_labelled(known, split)):
            advice = "to score dev, give --eval dev" if has_dev else "fill in the table that `heads pairs` writes"
            raise EgocacheError(f"{given.name}: has no score for a {split} recording of {features}; {advice}")
    truth = truth_of(corpus.scored, settings)
    probabilities = _by_seed(tables, truth)
    digest = hashlib.sha256(np.nan_to_num(probabilities, nan=-1).tobytes())
    calibration = None
    if has_dev:
        dev = truth_of(corpus.calibration, settings)
        on_dev = np.stack([given.probabilities(dev, events_only=True) for given in tables])
        digest.update(np.nan_to_num(on_dev, nan=-1).tobytes())
        if dev.onsets.rows.size:
            require_onsets(dev, features)
            calibration = calibrate(dev, settings.seeds, on_dev)
    if not calibration:
        corpus = replace(corpus, calibration=[])
    if not given_scores(probabilities[0]).all():
        log.warning("the table leaves out some classes or horizons, so a mean over them is shown as a dash")
    record = describe(corpus, replace(settings, calibrate=bool(calibration))) | {
        "predictions": {"sha256": digest.hexdigest()} | ({"fixed": True} if fixed else {}),
        "calibration": calibration,
        "parameters": 0,
        "random_weights": any(given.marks.get("random_weights", False) for given in tables),
    }
    forecasts = {
        timeline.id: RecordingForecast(probabilities[:, truth.rows_of(number)], None, ())
        for number, timeline in enumerate(truth.timelines)
    }
    default = Path("runs", f"{Path(features).resolve().name}-{Path(tables[0].name).stem.removeprefix('the ')}")
    with reserve_run(out, default, record) as reservation:
        write_results(reservation.draft, record | {"provenance": provenance(None)}, truth, forecasts)
        return commit_run(reservation)


def _by_seed(tables: Sequence[OutsideTable], truth: Truth) -> np.ndarray:
    """The tables' scores, as [seeds, rows, horizons, classes]."""
    by_seed: list[np.ndarray] = []
    for table in tables:
        scores = table.probabilities(truth)
        if by_seed and not np.array_equal(given_scores(scores), given_scores(by_seed[0])):
            raise EgocacheError(f"{table.name}: has other classes or horizons than {tables[0].name}")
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
) -> pa.Table:
    """The table for `score`, with its scores empty: every scored pair of dev and of `split`.

    With `out`, it is also written there as CSV or Parquet.
    """
    features = features.path if isinstance(features, Cache) else features
    settings = _settings(split, Settings.label_rule, wearer)
    cache = open_cache(features)
    splits = ("dev", split) if split != "dev" and _labelled(cache.recordings, "dev") else (split,)
    recordings = open_corpus(CachePaths(features), settings, Splits((), (), splits)).scored
    require_held_out(cache, split)
    if not any(each.main.split == split for each in recordings):
        raise EgocacheError(f"{features}: has no {split} recording with speech labels")
    columns = pair_columns(truth_of(recordings, settings))
    table = pa.table(columns | dict.fromkeys(SCORES, pa.nulls(len(columns["time"]), pa.float32())))
    if out is not None:
        _write(table, Path(out))
    return table


def _settings(split: str, label_rule: str, wearer: str) -> Settings:
    fusion = CustomFusion.of("predictions", outside_row(reads_labels=False))
    return Settings(fusion=fusion, seeds=(0,), eval=split, label_rule=label_rule, wearer=wearer)


def _by_id(cache: Cache, wearer: str) -> dict[str, CachedRecording]:
    """The recordings under the ids that a table may use, which with `--wearer each` are those of their castings."""
    known: dict[str, CachedRecording] = {}
    for name, each in cache.recordings.items():
        speech = each.speech() if wearer == "each" and each.is_finished() else ()
        with blaming(cache.path):
            cast = each.labelled and castings(name, speech, each.cutoffs, each.wearer, wearer)
        known |= dict.fromkeys(cast or [name], each)
    return known


def _labelled(recordings: Mapping[str, CachedRecording], split: str) -> list[str]:
    return [name for name, each in recordings.items() if each.split == split and each.labelled]


def _write(table: pa.Table, out: Path) -> None:
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise EgocacheError(f"--out {out}: give a name that ends in .csv or .parquet")
    with outputs.reserve(out) as reservation:
        if out.suffix.lower() == ".parquet":
            pq.write_table(table, reservation.draft)
        else:
            names, *others = table.to_pydict().values()
            safe = {name: not_a_formula(name) for name in set(names)}
            with reservation.draft.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([table.column_names, *zip(map(safe.get, names), *others, strict=True)])
        reservation.commit({out: outputs.hash_file(reservation.draft)})  # one that has been filled in is left alone
