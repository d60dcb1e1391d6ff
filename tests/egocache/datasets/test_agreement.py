"""Labels and boxes held against their media."""

import re
from pathlib import Path

import pytest

from egocache import EgocacheError, Inputs
from egocache.datasets import read_dataset
from egocache.datasets.manifest import labels
from tests.support.commands import SMALL_FLAGS, extract, run
from tests.support.media_files import grey, noise_wav, rttm_line, write_media, write_text

TURNS = [("Ann", 0, 4), ("Bo", 5, 9), ("Ann", 10, 14), ("Bo", 15, 19)]
BOXES = [(time, *box) for time in range(0, 20, 2) for box in (("Ann", 4, 9, 28, 27), ("Bo", 36, 9, 60, 27))]


@pytest.fixture(autouse=True)
def video(in_an_empty_folder):
    """It has 10 frames a second for 10 s, and then 5."""
    write_media("v.mkv", [(ms, grey(0)) for ms in (*range(0, 10_000, 100), *range(10_000, 20_001, 200))])


def frame(time):
    return 10 * time if time <= 10 else 50 + 5 * time


def speech_file(unit=lambda time: time, turns=TURNS):
    return write_text("l.csv", "speaker,start,end", *(f"{who},{unit(a)},{unit(b)}" for who, a, b in turns))


def box_file(unit=lambda time: time, across=1, down=1):
    rows = (f"{unit(t)},{who},{a * across},{b * down},{c * across},{d * down}" for t, who, a, b, c, d in BOXES)
    return write_text("b.csv", "time,person,x1,y1,x2,y2", *rows)


def read(**cells):
    cells = {"video": "v.mkv", "wearer": "Ann"} | cells
    write_text("m.csv", ",".join(cells), ",".join(map(str, cells.values())))
    return read_dataset(Inputs(manifest="m.csv")).recordings[0].annotations


def spans(annotations):
    return [(annotations.names[said.person], said.start_us / 1e6, said.end_us / 1e6) for said in annotations.speech]


def boxes(annotations):
    return [(t / 1e6, annotations.names[who], *corners) for t, who, *corners in annotations.boxes.tolist()]


def refusal(message):
    return pytest.raises(EgocacheError, match=re.escape(message))


def test_files_that_fit_draw_no_notice(caplog):
    both = read(labels=speech_file(), boxes=box_file())
    assert (spans(both), boxes(both), caplog.text) == (TURNS, BOXES, "")


@pytest.mark.parametrize(("name", "unit"), [("milliseconds", lambda time: 1000 * time), ("frames", frame)])
def test_another_unit_of_time_is_refused_until_it_is_stated(name, unit, caplog):
    with refusal(f"put `{name}` in the manifest's `label_unit`"):
        read(labels=speech_file(unit))
    with refusal(f"put `{name}` in the manifest's `box_time_unit`"):
        read(boxes=box_file(unit))
    both = read(labels="l.csv", boxes="b.csv", label_unit=name.title(), box_time_unit=name)
    assert (spans(both), boxes(both), caplog.text) == (TURNS, BOXES, "")


def test_stating_seconds_keeps_a_whole_meeting_s_labels(caplog):
    whole = [(who, start + shift + 0.5, end + shift) for shift in range(0, 200, 20) for who, start, end in TURNS]
    with refusal("run from 0.5 to 199.0 s, but the media lasts 20.1 s. If the media is the start of a longer"):
        read(labels=speech_file(turns=whole))
    assert (spans(read(labels="l.csv", label_unit="seconds")), caplog.text) == (whole, "")
    with refusal("None of them falls within it"):
        read(labels=speech_file(turns=whole[8:]), label_unit="seconds")


@pytest.mark.parametrize(
    ("unit", "turns", "notice"),
    [
        (float, [*TURNS, ("Bo", 19, 195)], "run from 0.0 to 195.0 s, but the media lasts 20.1 s"),
        (lambda time: time / 60, TURNS, "l.csv: ends at 0.3 s, and the media goes on to 20.1 s"),
        (float, [*TURNS, ("bo.", 19, 20)], "'Bo' and 'bo.' count as two people"),
        (float, [*TURNS, ("task", 0, 20)], "the speaker 'task' spans 100% of the recording"),
        (float, [*TURNS, *(("SPEECH", a, b + 0.1) for _, a, b in TURNS)], "'SPEECH' covers nearly all that the others"),
    ],
)
def test_what_only_looks_odd_draws_a_notice(unit, turns, notice, caplog):
    assert len(read(labels=speech_file(unit, turns)).speech) == len(turns)
    assert notice in caplog.text


def test_tiers_choose_the_speakers_of_any_format(caplog):
    turns = [*TURNS, ("SPEECH", 0, 19)]
    rttm = write_text("l.rttm", *(rttm_line(who, start, end - start, "v") for who, start, end in turns))
    for path in (speech_file(turns=turns), rttm):
        assert (spans(read(labels=path, tiers="Ann|Bo")), caplog.text) == (TURNS, "")
    read(labels=rttm, tiers="Ann|Bob")
    assert "`tiers` names 'Bob', but its speakers are: Ann, Bo, SPEECH" in caplog.text


@pytest.mark.parametrize(
    ("across", "down", "message", "unit"),
    [
        (1 / 64, 1 / 36, "They look like fractions", "fractions"),
        (3, 3, "reach 180 x 81, and their picture is taken to be 64 x 36", "192x108"),
        (1.5, 1.5, "so 50% of them lie outside it", "96 X 54"),
    ],
)
def test_another_picture_is_refused_until_it_is_stated(across, down, message, unit):
    with refusal(message):
        read(boxes=box_file(across=across, down=down))
    assert boxes(read(boxes="b.csv", box_unit=unit)) == BOXES


def test_a_smaller_picture_draws_a_notice(caplog):
    read(boxes=box_file(across=0.5, down=0.5))
    assert "all of them lie in its top left quarter" in caplog.text


@pytest.mark.parametrize("cells", [{"label_unit": "minutes"}, {"box_time_unit": "us"}, {"box_unit": "0x0"}])
def test_an_unknown_unit_is_refused(cells):
    with refusal(f"m.csv, line 2: {next(iter(cells))} is "):
        read(labels=speech_file(), boxes=box_file(), **cells)


@pytest.mark.parametrize(
    ("name", "ours"), [("v", True), ("D:\\raw\\V.wav", True), ("<NA>", True), ("w", False), ("v.2.wav", False)]
)
def test_the_recording_that_a_file_names(name, ours, caplog):
    read(labels=write_text("l.rttm", rttm_line("Ann", 1, 9, name)))
    read(boxes=write_text("b.csv", "file,time,person,x1,y1,x2,y2", f"{name},9,Bo,36,9,60,27"))
    assert caplog.text.count(f"says that it is for {name!r}, but it is used for 'v'") == (0 if ours else 2)


def test_a_box_file_of_several_recordings_gives_each_its_own():
    write_text("b.csv", "recording,time,person,x1,y1,x2,y2", "w.mp4,9,Cy,1,1,9,9", "v.mp4,9,Bo,36,9,60,27")
    assert boxes(read(boxes="b.csv")) == [(9, "Bo", 36, 9, 60, 27)]
    write_text("b.csv", "recording,time,person,x1,y1,x2,y2", ",9,Cy,1,1,9,9", "v.mp4,9,Bo,36,9,60,27")
    with refusal("b.csv: its first rows name no recording"):
        read(boxes="b.csv")


def test_a_shared_label_file_is_parsed_once(monkeypatch):
    opened, read_fields = [], labels.read_fields
    monkeypatch.setattr(labels, "read_fields", lambda path: opened.append(path) or read_fields(path))
    write_text("all.rttm", *(rttm_line("Ann", n / 10, 0.5, f"r{n}") for n in range(5)))
    write_text("m.csv", "id,audio,labels,wearer", *(f"r{n},{noise_wav('a.wav', 2)},all.rttm,Ann" for n in range(5)))
    starts = [each.annotations.speech[0].start_us for each in read_dataset(Inputs(manifest="m.csv")).recordings]
    assert (starts, opened) == ([0, 100_000, 200_000, 300_000, 400_000], [Path("all.rttm")])


def test_a_dry_run_and_info_show_speakers_and_coverage():
    write_text("b.csv", *box_file().read_text().splitlines(), "1,Cy,70,9,90,27")  # outside, so in no slot
    read(labels=speech_file(turns=[*TURNS[:3], ("", 15, 18)]), boxes="b.csv")
    shown = run("egocache", "extract", "--manifest", "m.csv", *SMALL_FLAGS, "--dry-run").out
    assert re.search(r"^v +train +0\.33 +25% +Ann \(wearer\) 0\.13, Bo 0\.07, unknown people 0\.05$", shown, re.M)
    cache = extract("m.csv", "cache", streams=["people"])
    assert "25.0%" in run("egocache", "info", cache.path).out.splitlines()[-1]
    assert "Ann" not in (cache.path / "recordings/v/recording.json").read_text()
