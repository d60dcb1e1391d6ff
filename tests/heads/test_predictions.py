"""`heads score` and `heads pairs`."""

import csv
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import heads
from egocache import EgocacheError, Speech
from egocache.datasets.text import MAX_TEXT_MEGABYTES
from heads import outside_predictions
from heads.runs.outside_clock import as_microseconds, cutoff_served
from heads.runs.outside_table import MAX_CSV_BYTES
from tests.support.commands import run
from tests.support.planted import noise, talking, write_cache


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
        (changed(1, "0.401"), "1 row missing.*\n.*time 0.4, horizon 0.6"),
        (changed(1, "-3"), "whose time is not"),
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


def at_rate(rate, offset, seconds=20):
    """Exact times, and a shuffled table that gives each a score of its own."""
    times = [Fraction(offset) + step / Fraction(rate) for step in range(int(seconds * Fraction(rate)) + 1)]
    scores = np.linspace(0, 1, len(times), dtype=np.float32)
    table = pa.table({"recording": ["=é"] * len(times), "time": np.array(times, float), "p_wearer": scores})
    return times, scores, table.take(np.random.default_rng(0).permutation(len(times)))


@pytest.mark.parametrize(
    ("rate", "offset"),
    [("5", "0"), ("5", "0.00001"), ("5", "0.199"), ("12.5", "-0.03"), ("29.97", "0"), ("50", "0.02")],
)
def test_each_cutoff_takes_the_latest_row_at_or_before_it(small, rate, offset):
    times, scores, table = at_rate(rate, offset)
    expected = [scores[sum(time <= Fraction(cutoff, 5) for time in times) - 1] for cutoff in range(1, 100)]
    found = heads.score(table, small).predictions(0).filter(pc.field("horizon") == 0.2)
    assert found["p_wearer"].to_pylist() == expected


@pytest.mark.parametrize("rate", [5, 10, 50])
def test_rounding_moves_no_row_across_a_cutoff(rate):
    steps = np.arange(1, 2 * 3600 * rate)
    exact = -(-steps * 5 // rate)
    in_float32 = steps.astype(np.float32) * np.float32(1 / rate)
    printed = in_float32.astype(str).astype(float)
    added_up = np.full(len(steps), 1 / rate).cumsum()
    for times in (steps * (1 / rate), added_up, in_float32, printed, in_float32.astype(float).round(6)):
        assert np.array_equal(cutoff_served(as_microseconds(times)), exact)
    for lateness in (2e-6, 1e-4, 1e-3):
        assert np.array_equal(cutoff_served(as_microseconds(steps / rate + lateness)), steps * 5 // rate + 1)


def test_a_stale_row_is_missing_and_an_empty_one_is_not_passed_over(small):
    table = at_rate(20, 0)[2]
    with pytest.raises(EgocacheError, match=r"1 row missing.*\n.*time 1.2, horizon 0.2$"):
        heads.score(table.filter((pc.field("time") <= 1) | (pc.field("time") > 1.2)), small)
    with pytest.raises(EgocacheError, match="20 rows missing"):
        heads.score(at_rate(4, 0)[2], small)
    emptied = pc.if_else(pc.equal(table["time"], 1.2), None, table["p_wearer"])
    with pytest.raises(EgocacheError, match="1 row with a score that is empty"):
        heads.score(table.set_column(2, "p_wearer", emptied), small)


def with_noise(table):
    scores = np.random.default_rng(0).random(len(table), np.float32)
    return table.drop(["p_wearer"]).append_column("p_wearer", [scores])


def test_scores_at_the_pauses_give_pause_auc_and_nothing_else(tmp_path, standard_fonts):
    random = np.random.default_rng(0)
    speakers = {name: random.integers(3, size=20).tolist() for name in "abc"}  # 0 is the wearer
    recordings = {}
    for name, people in speakers.items():  # a turn of 1.3 s starts every 2 s
        speech = [Speech(who, 2_000_000 * turn, 2_000_000 * turn + 1_300_000) for turn, who in enumerate(people)]
        recordings[name] = ("test", noise(random, 210), tuple(speech))
    talks = write_cache(tmp_path / "cache", recordings)
    assert run("heads", "pairs", "--features", talks, "--pauses").status == 0
    table = with_noise(pyarrow.csv.read_csv("pairs.csv"))
    assert table["time"].to_pylist() == pytest.approx([1.6 + 2 * turn for turn in range(19)] * 3)
    is_wearer = np.array(list(speakers.values())) == 0
    assert np.array_equal(np.array(table["after"]) == "wearer", is_wearer[:, :-1].ravel())

    scored = heads.score(table, talks, "pauses", fixed=True)
    dense = heads.score(with_noise(heads.pairs(talks)), talks, "dense", fixed=True)
    measures = heads.compare(dense, scored, resamples=100).measures
    for side in ("others", "wearer"):
        chosen = np.array(table["after"]) == side
        expected = 100 * roc_auc_score(is_wearer[:, 1:].ravel()[chosen], np.array(table["p_wearer"])[chosen])
        assert scored.metrics["pauses"]["mean"][f"pause_auc_after_{side}"] == pytest.approx(expected)
        assert measures[f"pause_auc_after_{side}"].b == pytest.approx(expected)
    assert {name for name, found in measures.items() if found.b is not None} == scored.metrics["pauses"]["mean"].keys()
    assert "who speaks next?" in run("heads", "compare", dense.path, scored.path).out
    shown = run("heads", "eval", scored.path).out
    assert not re.search("causality not checked.*unreachable", shown)
    page = heads.write_report([scored, dense], resamples=100).read_text()
    assert "nan" not in re.sub(r"base64,[^\"]*", "", page).split()
    with pytest.raises(EgocacheError, match="1 row missing"):
        heads.score(table.slice(1), talks)


def test_dev_is_not_judged_at_thresholds_that_it_chose(talks):
    scored = heads.score(with_noise(heads.pairs(talks, split="dev")), talks, split="dev")
    assert scored.metrics["events"]["thresholds_from"] != "dev"


def test_a_table_too_large_for_csv_is_written_as_parquet(small, filled, monkeypatch):
    assert MAX_CSV_BYTES == MAX_TEXT_MEGABYTES * 1e6
    longest = [[*row[:3], *["1.2345678901234567e-05"] * 3] for row in filled]
    monkeypatch.setattr(outside_predictions, "MAX_CSV_BYTES", Path(save(longest)).stat().st_size)
    refused = run("heads", "pairs", "--features", small, "--out", "large.csv")
    assert "ends in .parquet" in refused.err and not Path("large.csv").exists()
    assert "heads score pairs.parquet" in run("heads", "pairs", "--features", small).out
    assert heads.score(with_noise(pq.read_table("pairs.parquet")), small).metrics["pairs"][0] == 99


def test_pairs_refuses_a_dev_split_that_score_would(tmp_path):
    talk = talking(0, 100)
    cache = write_cache(tmp_path / "c", {"a": ("train", *talk), "b": ("dev", *talk), "c": ("test", *talking(1, 100))})
    with pytest.raises(EgocacheError, match="dev"):
        heads.pairs(cache)


def test_pairs_writes_no_table_without_a_pause(tmp_path):
    cache = write_cache(tmp_path / "cache", {"short": ("test", *talking(0, 10))})
    with pytest.raises(EgocacheError, match="has no pause to judge"):
        heads.pairs(cache, "pauses.csv", pauses=True)
