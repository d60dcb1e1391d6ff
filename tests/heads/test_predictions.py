"""`heads score` and `heads pairs`."""

import csv
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import average_precision_score

import heads
from egocache import EgocacheError
from tests.support.commands import run
from tests.support.planted import talking, write_cache


@pytest.fixture(scope="module")
def theirs(talks, deaf_and_keen, tmp_path_factory):
    """One of our own heads' predictions for test and dev, as if another program had made them."""
    keen = deaf_and_keen[1]
    on_cpu = heads.Execution(device="cpu")  # where its thresholds were chosen, since a GPU rounds otherwise
    on_dev = heads.evaluate(keen, talks, tmp_path_factory.mktemp("dev") / "run", split="dev", execution=on_cpu)
    table = pa.concat_tables(each.predictions(0) for each in (keen, on_dev)).replace_schema_metadata()
    return table.take(np.random.default_rng(0).permutation(len(table)))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("small") / "cache", {"=é": ("test", *talking(0, 100))})


@pytest.fixture
def filled(small):
    """The lines of a filled-in table, as lists of cells."""
    assert run("heads", "pairs", "--features", small).status == 0
    header, *rows = csv.reader(Path("pairs.csv").read_text("utf-8").splitlines())
    scores = np.random.default_rng(0).random((len(rows), 3)).round(4).astype(str)
    return [header, *([*row[:3], *own] for row, own in zip(rows, scores, strict=True))]


def save(rows, delimiter=",", encoding="utf-8"):
    Path("theirs.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows), encoding)
    return "theirs.csv"


def test_our_own_predictions_get_our_own_scores_and_thresholds(theirs, talks, deaf_and_keen):
    pyarrow.csv.write_csv(theirs, "theirs.csv")
    result = run("heads", "score", "theirs.csv", "--features", talks, "--out", "runs/theirs")
    assert (result.status, "NOT CHECKED FOR CAUSALITY" in result.out) == (0, True), result.err
    scored, keen = heads.open_run("runs/theirs"), deaf_and_keen[1]
    assert scored.thresholds["0"] == keen.thresholds["0"]
    assert scored.metrics["seeds"]["0"] == keen.metrics["seeds"]["0"]
    assert scored.metrics["events"]["seeds"]["0"] == keen.metrics["events"]["seeds"]["0"]
    assert "has no head to run" in run("heads", "eval", scored.path, "--features", talks).err
    assert heads.run_info(scored)["causality_checked"] is False

    alone = heads.score(keen.path / "seed-0" / "predictions.parquet", talks)
    assert (alone.thresholds, alone.random_weights, alone.metrics["map"]) == (None, True, scored.metrics["map"])
    assert (
        "the predictions differ"
        in run(
            "heads", "score", alone.path / "seed-0/predictions.parquet", "--features", talks, "--out", scored.path
        ).err
    )


def test_the_wearer_s_next_score_is_enough_for_the_events(theirs, talks, deaf_and_keen):
    first = theirs.filter(pc.equal(theirs["horizon"], 0.2))
    pq.write_table(first.select(["recording", "time", "p_wearer"]), "theirs.parquet")
    scored, (deaf, keen) = heads.score("theirs.parquet", talks), deaf_and_keen
    assert scored.metrics["events"]["seeds"]["0"] == keen.metrics["events"]["seeds"]["0"]
    test = first.filter(pc.starts_with(first["recording"], "test"))
    expected = 100 * average_precision_score(test["y_wearer"], test["p_wearer"])
    assert scored.metrics["ap"]["wearer"] == [pytest.approx(expected), *[None] * 9]
    assert (scored.metrics["mean_map"], scored.metrics["map"]) == (None, [None] * 10)
    measures = heads.compare(deaf, scored, resamples=100).measures
    assert (measures["mean_map"].b, measures["map_0.2"].b, measures["mean_wearer_ap"].b) == (None, None, None)
    assert measures["wearer_ap_0.2"].b == pytest.approx(expected, abs=1e-3)
    assert run("heads", "eval", scored.path).status == 0
    page = heads.write_report([scored, deaf], resamples=100).read_text()
    assert "cache-theirs (causality not checked)" in page and "nan" not in re.sub(r"base64,[^\"]*", "", page).split()


def test_the_empty_table_lists_the_scored_pairs(theirs, talks, filled, small):
    order = [(name, "ascending") for name in ("recording", "time", "horizon")]
    assert heads.pairs(talks).sort_by(order).select(range(3)) == theirs.sort_by(order).select(range(3))
    assert filled[1][0] == "'=é"
    Path(save(filled)).replace("pairs.csv")
    assert "has changes that would be lost" in run("heads", "pairs", "--features", small).err
    assert heads.score("pairs.csv", small).predictions(0)["p_others"][0].as_py() == pytest.approx(float(filled[1][5]))


def test_a_table_as_a_spreadsheet_saves_it_is_the_same_run(filled, small):
    clean = heads.score(save(filled), small, "run").predictions(0)
    extra = [["=é", "20.0", "2.0", "0.5", "0.5", "0.5"]]  # on the grid, but past what is scored
    german = [
        [cell.upper() for cell in filled[0]],
        *([cell.replace(".", ",") for cell in row] for row in filled[1:] + extra),
    ]
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert heads.score(save(german, ";", encoding), small, "run").predictions(0) == clean


def changed(column, text):
    return lambda rows: [*rows[:13], [*rows[13][:column], text, *rows[13][column + 1 :]], *rows[14:]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows[:13] + rows[14:], "1 row missing.*\n  recording '=é', time 0.4, horizon 0.6$"),
        (lambda rows: [row for row in rows if row[2] != "2.0"], "90 rows missing"),
        (lambda rows: rows + rows[13:15], "2 rows that repeat.*\n.*time 0.4, horizon 0.6\n.*horizon 0.8$"),
        (changed(1, "0.5"), "1 row whose time is not .*\n.*time 0.5"),
        (changed(1, "0"), "whose time is not"),
        (changed(1, "400"), "whose time is not"),
        (changed(1, ""), "whose time is not"),
        (changed(2, "3"), "whose horizon is not"),
        (changed(4, "nan"), "1 row with a score that is empty or not finite.*\n.*time 0.4, horizon 0.6"),
        (changed(3, ""), "empty or not finite"),
        (changed(4, "inf"), "not finite"),
        (changed(4, "-2.5"), "outside 0 to 1"),
        (changed(4, "high"), "p_wearer is not a number"),
        (changed(0, "other"), "a recording that the cache lacks"),
        (lambda rows: [row[:4] for row in rows], "found no CSV header line"),
        (lambda rows: rows[:1], "has no rows"),
        (lambda rows: [rows[0], *(row[:3] for row in rows[1:])], "has no score for a test recording"),
    ],
)
def test_a_wrong_table_is_refused_with_examples(filled, small, spoil, message):
    with pytest.raises(EgocacheError, match=f"^theirs.csv: .*{message}"):
        heads.score(save(spoil(filled)), small)
    assert not Path("runs").exists()


def test_dev_must_be_whole_if_it_is_there(theirs, talks):
    lost = pc.and_(pc.equal(theirs["recording"], "dev0"), pc.greater(theirs["time"], 100))
    with pytest.raises(EgocacheError, match="399 rows missing"):
        heads.score(theirs.filter(pc.invert(lost)), talks)
