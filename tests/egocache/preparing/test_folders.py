"""Pairing, the split, and what a second run keeps."""

import csv
import json
import sys
from collections import Counter
from pathlib import Path

import pytest

import egocache
from egocache import EgocacheError, Inputs
from egocache.datasets import read_dataset
from egocache.files.locks import Lock
from tests.support.commands import run
from tests.support.media_files import rttm_line, write_text
from tests.support.raw_folders import MANIFEST, column, fill, prepare


def talks(numbers):
    fill(*(f"talk{number}.{suffix}" for number in numbers for suffix in ("wav", "rttm")))


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(folder).rglob("*")}


def test_files_are_paired_by_name_and_the_rest_are_named():
    fill("lunch.mkv", "Lunch.WAV", "lunch.rttm", "lunch.csv", "lunch_boxes.csv", "lunch_2.mkv", "lunch_3.rttm")
    fill("café, late.wav", "cafe\u0301, late-Ann.csv", "cafe\u0301, late-Bo.csv", "notes.txt", "a.pdf", "._lunch.wav")
    fill("alone.wav", "alone.boxes.csv")
    before = snapshot("raw")
    result = run("egocache", "prepare", "raw", "--out", "study", "--wearer", "Ann", "--json")
    done = json.loads(result.out)
    assert (result.status, snapshot("raw")) == (0, before)
    named = {
        id: [cells.get(c) for c in ("video", "audio", "labels", "boxes")] for id, cells in done["recordings"].items()
    }
    assert named == {
        "lunch": ["../raw/lunch.mkv", "../raw/Lunch.WAV", "../raw/lunch.rttm", "../raw/lunch_boxes.csv"],
        "lunch_2": ["../raw/lunch_2.mkv", None, None, None],
        "café, late": [
            None,
            "../raw/café, late.wav",
            "../raw/cafe\u0301, late-Ann.csv|../raw/cafe\u0301, late-Bo.csv",
            None,
        ],
        "alone": [None, "../raw/alone.wav", None, None],
    }
    left = {"lunch.csv", "lunch_3.rttm", "notes.txt", "a.pdf", "alone.boxes.csv"}
    assert {Path(path).name for path in done["left_out"]} == left
    assert len(read_dataset(Inputs(manifest=MANIFEST)).recordings) == 4
    printed = run("egocache", "prepare", "raw", "--out", "study").out
    assert all(f"raw/{name}" in printed for name in (*left, "Lunch.WAV", "lunch_boxes.csv"))


def test_files_pair_across_folders_with_the_nearest_recording():
    fill(*(f"{home}/{file}" for home in "ab" for file in ("video/tea.mkv", "sound/tea.wav", "text/tea.rttm")))
    fill("c/tea.mkv", "c/walk.mkv", "d/walk.rttm", "d/other.mkv", "tea.rttm")
    done = prepare(group_by="folder")
    assert column(done, "audio") == {
        "a-video-tea": "a/sound/tea.wav", "b-video-tea": "b/sound/tea.wav", "c-tea": "", "walk": "", "other": ""
    }  # fmt: skip
    assert list(filter(None, column(done, "labels").values())) == ["a/text/tea.rttm", "b/text/tea.rttm"]
    assert list(column(done, "group").values()) == list("abccd")
    assert set(done.left_out) == {"raw/d/walk.rttm", "raw/tea.rttm"}


def test_the_split_is_seeded_and_new_recordings_move_no_old_one():
    talks(range(10))
    first = column(prepare(group_by="recording"), "split")
    assert Counter(first.values()) == {"train": 7, "dev": 1, "test": 2}
    assert column(prepare("same", group_by="recording"), "split") == first
    assert column(prepare("other", group_by="recording", seed=1), "split") != first
    talks(range(10, 20))
    later = column(prepare(seed=5), "split")
    assert later.items() >= first.items()
    assert Counter(later.values()) == {"train": 14, "dev": 2, "test": 4}


def test_a_group_stays_together_and_labelled_groups_fill_every_split():
    fill(*(f"{home}_1.{suffix}" for home in "abc" for suffix in ("wav", "rttm")), *(f"{home}.wav" for home in "defghi"))
    splits = column(prepare(group_by="prefix"), "split")
    assert {splits[f"{home}_1"] for home in "abc"} == {"train", "dev", "test"}
    MANIFEST.write_text(MANIFEST.read_text().replace(",a,", ",smiths,"))
    fill("a_2.wav", "b_2.wav", "c_2.wav")
    done = prepare(group_by="prefix")
    assert [column(done, "split")[f"{home}_2"] for home in "abc"] == [splits[f"{home}_1"] for home in "abc"]
    assert column(done, "group")["a_2"] == "smiths"


def test_edits_from_a_spreadsheet_outlive_new_recordings():
    talks(range(5))
    prepare(wearer="Ann", group_by="recording")
    with MANIFEST.open() as file:
        rows = list(csv.DictReader(file))
    rows[0] |= {"id": "Zoë", "wearer": "Bo", "split": "test", "Notes": "noisy; see\ndiary"}
    rows[1] |= {"labels": "", "wearer": ""}
    rows[2]["audio"] += "|" + rows[3]["audio"]
    with MANIFEST.open("w", encoding="cp1252", newline="") as file:
        file.write("My study\r\n")
        (writer := csv.DictWriter(file, rows[0], delimiter=";")).writeheader()
        writer.writerows(rows[:3])
    edited = MANIFEST.read_bytes()
    done = prepare(wearer="Ann")
    assert (MANIFEST.read_bytes(), done.faults) == (edited, {})
    assert "deleted" in done.left_out["raw/talk4.wav"]
    talks([5])
    assert prepare(wearer="Ann").added == ["talk5"]
    assert MANIFEST.read_text("utf-8-sig").startswith(edited.decode("cp1252").replace("\r", ""))
    assert [each.id for each in read_dataset(Inputs(manifest=MANIFEST)).recordings] == [
        "Zoë",
        "talk1",
        "talk2",
        "talk5",
    ]


def test_labels_that_arrive_later_are_added_and_can_be_marked():
    fill("a.wav")
    prepare()
    fill("a.rttm")
    assert column(prepare(labels_by="my diariser"), "labels") == {"a": "a.rttm"}
    assert read_dataset(Inputs(manifest=MANIFEST)).recordings[0].annotations.labels_by == "my diariser"


def test_a_bad_file_costs_only_its_recording_until_it_is_mended():
    talks(range(4))
    Path("raw/talk0.wav").write_bytes(b"not sound")
    write_text("raw/talk1.rttm", "SPEAKER cut short")
    write_text("raw/talk2.rttm", rttm_line("Cy", 0, 0.5, "talk2"))
    result = run("egocache", "prepare", "raw", "--out", "study", "--wearer", "Ann")
    assert result.status == 1
    assert all(text in result.err for text in ("talk0.wav: can't be decoded", "talk1.rttm, line 1", "are: Cy"))
    assert [each.id for each in read_dataset(Inputs(manifest=MANIFEST)).recordings] == ["talk3"]
    talks(range(3))
    assert prepare(wearer="Ann").added == ["talk0", "talk1", "talk2"]


def test_names_stay_text_in_a_spreadsheet_and_a_terminal():
    fill("=1+1.wav", "red\x1b[31m.wav")
    printed = run("egocache", "prepare", "raw", "--out", "study", "--group-by", "recording").out
    assert "\x1b" not in printed and "rename it" in printed
    assert MANIFEST.read_text().splitlines()[1].startswith("_=1+1,,../raw/=1+1.wav,,,train,_=1+1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("raw --out raw/study", "would write in raw"),
        ("raw --out link/study", "would write in raw"),
        ("mine/sound --out mine", "would write in mine/sound"),
        ("raw --out mine", "was not written by"),
        ("raw --out mine/manifest.csv", "is a file"),
        ("raw/a.wav --out study", "is not a folder"),
        ("mine/sound --out study", "holds no video or sound"),
        ("raw --out study --labels a.rttm", "choose from channels, files"),
        ("raw --out study --group-by day", "choose from session, recording"),
        ("raw --out study --dev 0.5 --test 0.5", "less than 1"),
        ("raw --out study --wearer =A1", "formula"),
        ("raw --out study --labels channels", "pip install 'egocache[labels]'"),
        ("raw --out study --faces", "pip install 'egocache[faces]'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    fill("a.wav")
    Path("mine/sound").mkdir(parents=True)
    write_text("mine/manifest.csv", "audio", "a.wav")
    Path("link").symlink_to("raw")
    before = snapshot(".")
    result = run("egocache", "prepare", *arguments.split())
    assert (result.status, snapshot(".")) == (1, before)
    assert message in result.err


def test_two_runs_do_not_share_a_folder():
    fill("a.wav")
    prepare()
    with Lock(Path("study/.prepared.lock")), pytest.raises(EgocacheError, match="another `egocache prepare`"):
        prepare()


def test_a_moved_file_gets_no_second_row():
    talks(range(3))
    egocache.prepare("raw", "study")
    Path("raw/day").mkdir()
    Path("raw/talk0.wav").rename("raw/day/talk0.wav")
    done = egocache.prepare("raw", "study")
    assert (done.added, list(done.faults)) == ([], ["talk0"])
    assert "the missing file of the row talk0" in done.left_out["raw/day/talk0.wav"]


def test_a_group_or_a_file_that_an_edit_puts_in_two_splits_gets_a_notice(caplog):
    fill(*(f"smith/{name}.wav" for name in "abc"))
    prepare()
    assert "more than one split" not in caplog.text
    MANIFEST.write_text(MANIFEST.read_text().replace(",train,", ",dev,", 1))
    prepare()
    assert "has the group smith in more than one split" in caplog.text
    MANIFEST.write_text(MANIFEST.read_text().replace("b.wav", "a.wav"))
    prepare()
    assert "has ../raw/smith/a.wav" in caplog.text


def test_files_of_one_name_are_paired_by_their_folder_s_name():
    fill(*(f"{kind}/{who}/tea.{suffix}" for kind, suffix in (("video", "mkv"), ("sound", "wav")) for who in "ab"))
    rows = egocache.prepare("raw", "study").recordings.values()
    assert [(row["video"], row["audio"]) for row in rows] == [
        (f"../raw/video/{who}/tea.mkv", f"../raw/sound/{who}/tea.wav") for who in "ab"
    ]
