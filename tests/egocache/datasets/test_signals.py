"""Tables of signals, from the file to the rows that the cutoffs get."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from egocache import EgocacheError, Inputs
from egocache.datasets import read_dataset
from egocache.datasets.manifest.signals import read_signals, signal_rows
from tests.support.media_files import noise_frames, write_media, write_text
from tests.support.signal_files import manifest_of, write_table


def rows_of(manifest):
    dataset = read_signals(read_dataset(Inputs(manifest=manifest)), None)
    arrays = [signal_rows(recording, dataset.signal_columns) for recording in dataset.recordings]
    return dataset.signal_columns, *arrays


def seen(table, seconds=4):
    """The first column at each cutoff, with None where the row is invalid."""
    _, arrays = rows_of(manifest_of(seconds, a=table))
    assert not arrays["signals"][~arrays["signals_valid"]].any()
    return [row[0] if valid else None for row, valid in zip(*arrays.values(), strict=True)]


def parquet(**columns):
    pq.write_table(pa.table(columns), "s.parquet")
    return "s.parquet"


@pytest.mark.parametrize("seed", range(5))
def test_each_cutoff_gets_the_latest_fresh_row_before_it(seed):
    times = np.random.default_rng(seed).integers(-10, 205, 25).tolist()  # in tenths, unsorted, and some repeated
    expected = []
    for cutoff in range(1, 101):
        fresh = [(time, row) for row, time in enumerate(times) if 0 < Fraction(cutoff, 5) - Fraction(time, 10) <= 1]
        expected.append(max(fresh)[1] if fresh else None)
    assert None in expected
    assert seen(write_table("s.csv", "time,x", [(time / 10, row) for row, time in enumerate(times)]), 20) == expected


GRID = np.arange(1000)


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_table("s.csv", "time,x", zip(GRID * 0.2, GRID, strict=True)),
        lambda: write_table("s.csv", "time,x", zip(np.cumsum(np.full(1000, 0.2)) - 0.2, GRID, strict=True)),
        lambda: write_table("s.csv", "time,x", zip((GRID / 5).astype("f4").tolist(), GRID, strict=True)),
        lambda: write_table("s.csv", "Time (ms),x", zip(GRID * 200, GRID, strict=True)),
        lambda: parquet(time=(GRID / 5).astype("f4"), x=GRID),
        lambda: parquet(Time=(GRID * 200).astype("m8[ms]"), x=GRID),
    ],
)
def test_a_row_at_a_cutoff_is_not_seen_by_it_however_its_time_was_rounded(write):
    assert seen(write(), 200) == GRID.tolist()


def test_changing_the_future_changes_no_earlier_row():
    random = np.random.default_rng(0)
    table = np.column_stack([np.arange(200) / 50, random.normal(size=200)])
    before = seen(write_table("s.csv", "time,x", table))
    for cutoff in (1, 7, 13):
        changed = table.copy()
        changed[10 * cutoff :, 1] = random.normal(size=200 - 10 * cutoff)
        changed[10 * cutoff + 1 :: 20, 1] = np.nan
        for future in (changed, table[: 10 * cutoff]):
            after = seen(write_table("s.csv", "time,x", future))
            assert after[:cutoff] == before[:cutoff]
            assert after[cutoff] != before[cutoff]


def test_a_table_is_read_as_people_save_it(caplog):
    lines = ["Gaze export", ";TIME;Yaw;Blink;Word", "0;0,1;\N{MINUS SIGN}1,5;TRUE;hi", "1;0,3;+2E1;false;7"]
    Path("s.csv").write_text("\r\n".join([*lines, "2;0,5;;true;so", "3;0,7;1;NaN;no", "4;0,9;3;0;oh"]), "utf-16")
    columns, arrays = rows_of(manifest_of(1, a="s.csv"))
    assert columns == ("yaw", "blink")
    assert arrays["signals"].tolist() == [[-1.5, 1], [20, 0], [0, 0], [0, 0], [3, 0]]
    assert arrays["signals_valid"].tolist() == [True, True, False, False, True]
    assert "don't hold numbers: word" in caplog.text
    assert "40% of its rows have an empty cell" in caplog.text


def test_a_column_of_vectors_gives_one_column_for_each_entry():
    table = parquet(time=[0.1, 0.3, 0.5], word=list("abc"), e=[[1.0, 2.0], None, [5.0, 6.0]], on=[True, True, False])
    columns, arrays = rows_of(manifest_of(0.6, a=table))
    assert columns == ("e[0]", "e[1]", "on")
    assert arrays["signals"].tolist() == [[1, 2, 1], [0, 0, 0], [5, 6, 0]]


def test_columns_are_matched_by_name_and_a_recording_may_have_no_table(caplog):
    first = write_text("1.csv", "time,y,x", "0.1,1,2")
    second = write_text("2.csv", "X,time,Y", "4,0.1,3")
    columns, a, b, c = rows_of(manifest_of(a=first, b=second, c=""))
    assert (columns, a["signals"][0].tolist(), b["signals"][0].tolist()) == (("y", "x"), [1, 2], [3, 4])
    assert not c["signals_valid"].any()
    assert "no table of signals is named for c" in caplog.text
    write_text(first, "time,y", "0.1,1")
    with pytest.raises(EgocacheError, match=r"1\.csv: has no numbers for x"):
        rows_of("m.csv")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("start,x 0,1", "with the columns time"),
        ("time,x", "has no row under its header"),
        ("time,word 0,hi", "has no column of numbers"),
        ("time,x ,1", "line 2: time is ''"),
        ("time,x 0,1 1,1 2,l", "line 4: x is 'l'"),
        ("time,x 0,1 1,-inf", "x is -inf at 1 s"),
        ("time,x 0,1e39", "float32 can't hold"),
        ("time,x,y 0,1, 1,,2", "100% of its rows have an empty cell"),
        ("time;x 0;1,250 1;2.5", "may group thousands"),
        ("time,x 1700000000.1,1", "times count from the recording's start"),
        ("time,x 0,1 2000,1 3900,1", "put `milliseconds` in the manifest's `signal_time_unit`"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(lines, cause):
    with pytest.raises(EgocacheError, match=cause):
        seen(write_text("s.csv", *lines.split()))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: write_text("s.parquet", "time,x", "0,1"), "is not a whole Parquet file"),
        (lambda: parquet(when=[0.1], x=[1]), "has no column named time"),
        (lambda: parquet(time=[0.1, None], x=[1, 2]), "row 2: time is empty"),
        (lambda: parquet(time=[1.7e9], x=[1]), "too large"),
        (lambda: parquet(time=np.zeros(1, "M8[ms]"), x=[1]), "time holds timestamp"),
        (lambda: parquet(time=[0, 1], e=[[1, 2], [3]]), "row 2: e has 1 numbers"),
        (lambda: parquet(time=[0], e=[[1] * 20_000]), "the limit is 16,384"),
        (lambda: parquet(time=[0], x=[1], X=[2]), "two columns named x"),
    ],
)
def test_a_bad_parquet_file_is_refused_with_its_cause(write, cause):
    with pytest.raises(EgocacheError, match=rf"s\.parquet.*{cause}"):
        seen(write())


@pytest.mark.parametrize(
    ("lines", "notice"),
    [("time,x 1,1 1,2", "repeats a time in 1 row"), ("time,x 0,1700000000 1,1700000001", "blurs x")],
)
def test_what_loses_values_draws_a_notice(lines, notice, caplog):
    seen(write_text("s.csv", *lines.split()))
    assert notice in caplog.text


def test_frame_numbers_are_refused_until_the_manifest_says_so():
    write_media("v.mkv", noise_frames(2))
    write_table("s.csv", "time,x", [(frame, frame) for frame in range(40)])
    with pytest.raises(EgocacheError, match="They look like frame numbers"):
        rows_of(write_text("m.csv", "video,signals", "v.mkv,s.csv"))
    _, arrays = rows_of(write_text("m.csv", "video,signals,signal_time_unit", "v.mkv,s.csv,frames"))
    assert arrays["signals"][:, 0].tolist() == list(range(3, 40, 4))
