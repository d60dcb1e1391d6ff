"""By default, what looks like one session stays in one split."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.raw_folders import MANIFEST, column, fill, prepare

SESSIONS = [  # each is the names of one group
    "talk_01|talk_02|talk-part2|Talk (3)|talk|talk copy|talk4b|talk_part_two|talk_c|05 talk",
    "ES2004a_750|ES2004a_900|ES2004b.Mix-Headset|ES2004c/headset",
    "ES2005a_750",
    "GOPR0123|GP010123|GH020123|card/GH030123",
    "GH010456",
    "session1|session2",
    "p01|p02",
    "IMG_0001|IMG_0002",
    "00000|00001",
    "2026-03-02 10-00-00|20260302_103000",
    "2026-03-09 10-00-00",
    "s01_meeting1|s02_meeting1",
    "s01_meeting2|s02_meeting2",
    "visit1|visit1_part2",
    "lunch|lunch_denoised|lunch/extra",
    "sound/dinner_1|audio/dinner_2",
    "sound/walk",
    "smith/tea|smith/day2/supper|audio/smith/chess",
    "jones/tea",
    "000/world|000/eye0",
    "001/world|001/eye0",
    "interview_1/left|interview_1/right",
    "interview_2/left",
    "cam1/kitchen|cam2/hall",
]


def test_names_and_folders_give_the_sessions():
    fill(*(f"{name}.wav" for session in SESSIONS for name in session.split("|")))
    done = prepare()
    groups, splits = defaultdict(set), defaultdict(set)
    for id, path in column(done, "audio").items():
        groups[done.recordings[id]["group"]].add(path.removesuffix(".wav"))
        splits[done.recordings[id]["group"]].add(done.recordings[id]["split"])
    assert sorted(map(sorted, groups.values())) == sorted(sorted(session.split("|")) for session in SESSIONS)
    assert {frozenset(split) for split in splits.values()} == {frozenset([name]) for name in ("train", "dev", "test")}


def test_nine_clips_of_one_meeting_stay_together_until_the_option_says_otherwise(data):
    def splits(*options):
        result = run("egocache", "prepare", data / "ami" / "headsets", "--out", "study", "--json", *options)
        return [cells["split"] for cells in json.loads(result.out)["recordings"].values()], result.err

    together, said = splits()
    assert together == ["train"] * 9
    assert "too few groups to put one in dev or test" in said and "--group-by recording" in said
    apart, _ = splits("--group-by", "recording")
    assert set(apart) == {"train", "dev", "test"}
    again, said = splits()
    assert again == apart and "split" not in said


def test_no_session_of_an_eye_tracker_lies_in_two_splits(data):
    shutil.copytree(data / "folders" / "eye-tracker-folder" / "raw", "raw")
    done = prepare()
    sides = {
        ((cells.get("video") or cells["audio"]).split("/")[2], cells["split"]) for cells in done.recordings.values()
    }
    assert len(done.recordings) == 2
    assert sorted(session for session, _ in sides) == ["000", "001"]


@pytest.mark.parametrize("group_by", ["session", "recording", "folder", "prefix"])
def test_identical_files_are_one_group_whatever_their_names(group_by):
    fill("lunch.wav", "walk.wav", "tea.wav")
    shutil.copy("raw/lunch.wav", "raw/backup.wav")
    groups = column(prepare(group_by=group_by), "group")
    assert groups["lunch"] == groups["backup"]
    assert len(set(groups.values())) == 3


def test_names_that_were_joined_are_announced_once(caplog):
    fill("session1.wav", "session2.wav", "lunch.wav", "walk.wav")
    prepare()
    assert "session1, session2" in caplog.text and "--group-by recording" in caplog.text
    caplog.clear()
    prepare()
    assert caplog.text == ""


def test_a_later_part_follows_its_session():
    fill("lunch.wav", "walk.wav", "tea.wav")
    first = column(prepare(), "split")
    fill(*(f"{name}_2.wav" for name in first))
    later = column(prepare(), "split")
    assert later == first | {f"{name}_2": split for name, split in first.items()}


def test_an_edited_split_outlives_another_grouping(caplog):
    fill(*(f"talk_{number}.wav" for number in range(6)))
    prepare()
    MANIFEST.write_text(edited := MANIFEST.read_text().replace(",train,talk", ",test,other", 1))
    prepare(group_by="recording")
    assert MANIFEST.read_text() == edited
    assert "keeps its splits, since you have edited it" in caplog.text


def test_the_splits_of_an_earlier_release_are_kept_and_their_leak_is_named(caplog):
    fill(*(f"talk_{number}.wav" for number in range(6)))
    first = column(prepare(group_by="recording"), "split")
    note = json.loads(Path("study/.prepared.json").read_text())
    del note["group_by"], note["drawn"]
    Path("study/.prepared.json").write_text(json.dumps(note))
    assert column(prepare(), "split") == first
    assert "has the group talk in more than one split" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        "meeting_0000_0030 meeting_0030_0060",
        "interview_1_of_3 interview_2_of_3",
        "call_0-30 call_30-60",
        "meeting_1_16k meeting_2_16k",
        "talk_partA talk_partB",
        "talk_ii talk_iii",
        "ZOOM0001_LR ZOOM0001_Tr1",
    ],
)
def test_a_second_number_or_a_letter_doesn_t_make_another_session(names):
    fill("walk.wav", *(f"{name}.wav" for name in names.split()))
    groups = column(prepare(), "group")
    assert len({groups[name] for name in groups if name != "walk"} - {groups["walk"]}) == 1
