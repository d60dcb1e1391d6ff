"""TextGrid, ELAN and CSV labels."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from egocache import EgocacheError, Inputs
from egocache.datasets import read_dataset
from egocache.datasets.manifest.labels import LabelFiles
from tests.support.label_files import elan, textgrid
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text

ANN, BO = [(0.25, 0.75, 'a "word"'), (0.75, 1, "sil"), (2, 2.5, "again")], [(0, 0.5, " "), (0.5, 1.5, "é")]
EXPECTED = [("wearer", 250, 750), ("other", 500, 1500), ("wearer", 2000, 2500)]


@pytest.fixture(autouse=True)
def sound(in_an_empty_folder):
    noise_wav("a.wav", 4)


def two_speakers(origins=None):
    tiers = {'TIER_ID="Ann"': [(250, 750), (2000, 2500)], 'TIER_ID="Bo"': [(500, 1500)]}
    return elan("a.eaf", tiers | {'TIER_ID="part" PARENT_REF="Ann"': [(250, 300)]}, origins)


def speech(labels, tiers="", wearer="Ann", video=""):
    write_text("m.csv", "video;audio;labels;tiers;wearer", f"{video};a.wav;{labels};{tiers};{wearer}")
    annotations = read_dataset(Inputs(manifest="m.csv")).recordings[0].annotations
    return [
        ("wearer" if said.person == annotations.wearer else "other", said.start_us / 1000, said.end_us / 1000)
        for said in annotations.speech
    ]


def refusal(message):
    return pytest.raises(EgocacheError, match=re.escape(message))


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_textgrid_in_either_form_and_without_its_last_newline(short, encoding):
    path = textgrid("a.TextGrid", {"Ann": ANN, "Bo": BO}, short)
    path.write_bytes(path.read_text("utf-8").rstrip().replace("\n", "\r\n").encode(encoding))
    assert speech(path) == EXPECTED


@pytest.mark.parametrize("short", [False, True])
def test_negative_times_and_exponents(short):
    path = textgrid("a.TextGrid", {"Ann": [(-2, -1, "x"), (-0.5, "5e-2", "x")]}, short)
    assert speech(path) == [("wearer", 0, 50)]


@pytest.mark.parametrize("form", ["long", "short", "ELAN"])
def test_a_file_cut_at_any_line_is_refused(form):
    path = two_speakers() if form == "ELAN" else textgrid("a.TextGrid", {"Ann": ANN, "Bo": BO}, form == "short")
    lines = path.read_text("utf-8").splitlines()
    for kept in range(len(lines)):
        with refusal(f"{path}: is "):
            speech(write_text(path, *lines[:kept]))


@pytest.mark.parametrize("cell", ["{}|{}", "{} | {}", "{},{}", '"{};{}"', '"{}\n{}"'])
def test_lists_of_files_and_tiers(cell):
    textgrid("1.TextGrid", {"Ann": ANN, "task": [(0, 4, "x")]})
    textgrid("2.TextGrid", {"Bo": BO})
    assert speech(cell.format("1.TextGrid", "2.TextGrid"), cell.format("Ann", "Bo")) == EXPECTED


def test_files_with_one_tier_name_are_speakers_named_by_file():
    textgrid("Ann.TextGrid", {"speech": ANN})
    textgrid("Bo.TextGrid", {"speech": BO})
    assert speech("Ann.TextGrid|Bo.TextGrid") == EXPECTED


def test_a_guess_is_announced_and_named_tiers_are_not(caplog):
    path = textgrid("a.TextGrid", {"Ann - words": ANN, "Ann - phones": ANN, "Bo": BO, "Comments": [(0, 4, "x")]})
    assert speech(path, "Ann - words|Bo") == EXPECTED
    assert not caplog.text
    assert speech(path) == EXPECTED
    assert "took the tiers Ann - words, Bo for speakers, and not Ann - phones, Comments" in caplog.text


def test_a_wearer_with_an_empty_tier_is_silent():
    assert speech(textgrid("a.TextGrid", {"Ann": [(0, 4, "")], "Bo": BO})) == [("other", 500, 1500)]


def test_what_can_not_be_guessed_is_refused_with_the_choices():
    path = textgrid("a.TextGrid", {"Ann": ANN, "English": ANN, "Bo": BO})
    with refusal("'Ann' and 'English' seem to mark the same speech. Name the speaker tiers"):
        speech(path)
    with refusal("no tier with times is named 'Cy'; there are: Ann, English, Bo"):
        speech(path, "Ann|Cy")
    with refusal("the wearer is 'Cy', but the speakers in a.TextGrid are: Ann, Bo"):
        speech(path, "Ann|Bo", "Cy")
    with refusal("can't tell which tiers are speakers"):
        speech(elan("a.eaf", {'TIER_ID="Ann" PARTICIPANT="Ann"': [(0, 9)], 'TIER_ID="Bo"': [(9, 99)]}))


@pytest.mark.parametrize(
    ("origins", "shift"),
    [
        ({}, 0),
        ({"v.mkv": 300, "%61.WAV": 1000, "a.mp4": 70}, 1000),
        ({"v.mkv": 300, "a.flac": 1000}, 1000),
        ({"renamed.wav": 400}, 400),
    ],
)
def test_elan_s_time_origin_is_that_of_the_row_s_media(origins, shift):
    assert speech(two_speakers(origins)) == [(who, start + shift, end + shift) for who, start, end in EXPECTED]


@pytest.mark.parametrize("origins", [{"v.mkv": 300, "a.wav": 0}, {"x.wav": 1, "y.wav": 2}])
def test_time_origins_that_disagree_are_refused(origins):
    with refusal("a.eaf: its media differ in TIME_ORIGIN"):
        speech(two_speakers(origins), video=write_media("v.mkv", noise_frames(1)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (' TIME_VALUE="1500"', "", "tier 'Bo' has an annotation without a time"),
        ('"1500"', '"1.5"', "is cut short or malformed"),
        ('"1500"', '"15"', "tier 'Bo' has an interval that ends before it starts"),
        ("milliseconds", "PAL-frames", "counts time in PAL-frames"),
        ('TIER_ID="Bo"', "", "is not a whole ELAN file: it lacks 'TIER_ID'"),
    ],
)
def test_bad_elan(old, new, message):
    path = two_speakers()
    with refusal(f"a.eaf: {message}"):
        speech(write_text(path, path.read_text().replace(old, new)))


@pytest.mark.parametrize(
    "lines",
    [
        ["speaker,start,end", "Ann,0.25,0.75", "Bo,0.5,1.5", "Ann,2,2.5"],
        ["Turns;;", "End;Speaker;Start;Text", "2,5;Ann;2;hi", "", "1,500;Bo;,5", "0,75;Ann;0,25"],
        ["file,speaker,start,end", "b,Ann,0,4", "a.wav,Ann,0.25,0.75", ",Bo,0.5,1.5", ",Ann,2,2.5"],
    ],
)
def test_a_table_of_labels(lines):
    assert speech(write_text("a.csv", *lines)) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Ann,2,0.5", "line 3: ends before it starts"),
        ("Ann,0:01,0:02", "line 3: start (in seconds) is '0:01'"),
        ("Total,1,2", "line 3: 'Total' is taken for a row of totals"),
        ('Ann,2,"1,200"', "line 3: the file has both 0.5 and 1,200"),
    ],
)
def test_a_bad_table(row, message):
    with refusal(f"a.csv, {message}"):
        speech(write_text("a.csv", "speaker,start,end", "Ann,0,0.5", row))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_quotes_never_cost_a_row_in_silence(delimiter):
    """Texts are written as a careless script does, with no escaping, and as a spreadsheet does."""
    random, outcomes = np.random.default_rng(0), set()
    texts = ["yes"] * 8 + ['"Come here', 'she said"', '"Go"', '"Go" he said', 'a 5" nail', '"']
    for _ in range(150):
        order = random.permutation(4)
        rows = [
            ["speaker", "start", "end", "text"],
            *(["Ann", n / 2, n / 2 + 0.25, random.choice(texts)] for n in range(6)),
        ]
        write_text("a.csv", *(delimiter.join(str(row[place]) for place in order) for row in rows))
        try:
            outcomes.add(len(LabelFiles().speech([Path("a.csv")], ["a"], [])[0][0].speech))
        except EgocacheError as error:
            line = int(re.match(r"a\.csv, line (\d): opens a quote", str(error))[1])
            outcomes.add(rows[line - 1][3][0])
        for row in rows[1:]:
            row[3] += random.choice(["", f"{delimiter} well{delimiter}\nno{delimiter} yes{delimiter} so{delimiter} on"])
        with Path("a.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([row[place] for place in order] for row in rows)
        assert len(LabelFiles().speech([Path("a.csv")], ["a"], [])[0][0].speech) == 6
    assert outcomes == {6, '"'}


@pytest.mark.parametrize(
    "header",
    ['speaker,start,end,"text', 'speaker,start,end,text\nAnn,0,1,"' + "long\n" * 40_000],
    ids=["header", "long"],
)
def test_a_quote_that_runs_to_the_end_of_the_file(header):
    with refusal("opens a quote"):
        speech(write_text("a.csv", header, "Ann,1,2,hi"))


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize(
    "words", ["the next item [laughs]", 'intervals [2]:\nxmin = 3\ntext = "x"', '"IntervalTier"', "! 3"]
)
def test_a_textgrid_s_words_are_only_words(short, words):
    path = textgrid("a.TextGrid", {"Ann": [(0.25, 0.75, "@"), (2, 2.5, "@")], "Bo": BO}, short)
    path.write_text(path.read_text().replace("@", words.replace('"', '""')))
    assert speech(path) == EXPECTED


def test_a_blank_speaker_is_an_unknown_person(caplog):
    write_text(
        "m.csv", "audio,labels,wearer", f"a.wav,{write_text('a.csv', 'speaker,start,end', 'Ann,0,1', ',1,2')},Ann"
    )
    assert [said.person for said in read_dataset(Inputs(manifest="m.csv")).recordings[0].annotations.speech] == [0, -1]
    assert "a.csv: names no speaker in 1 row" in caplog.text


def test_elan_s_export_is_told_to_give_the_eaf():
    with refusal("If it is ELAN's tab-delimited export, give the .eaf"):
        speech(write_text("a.txt", "Ann\tAnn\t00:00:00.250\t0.25\t00:00:00.750\t0.75\thello"))


def read_labels(paths, names, media):
    files, speakers = LabelFiles().speech(paths, names, media)
    return [said for file in files for said in file.speech], speakers


def test_real_elan(data, caplog):
    said, speakers = read_labels([data / "annotations/multispeaker_solis.eaf"], ["a"], [Path("a.wav")])
    counts = {name: sum(each.speaker == name for each in said) for name in speakers}
    assert counts == {"CHI": 67, "FA1": 58, "FA2": 51, "MA1": 5, "MC1": 41}
    assert said[0][:3] == ("CHI", 2_040_011_000, 2_041_402_000)
    assert "took the tiers CHI, FA1, FA2, MA1, MC1 for speakers" in caplog.text


def test_real_textgrids(data):
    folder = data / "annotations"
    said, speakers = read_labels(sorted(folder.glob("primock_*")), ["a"], [])
    assert speakers == ["Doctor", "Patient"]
    assert {("Doctor", 2_533_456, 12_499_862), ("Patient", 3_907_171, 4_907_171)} < {each[:3] for each in said}
    mary = folder / "mary_utf16_long.TextGrid"
    with refusal("`tiers` column, from: phone, word"):
        speech(mary)
    assert [start for _, start, _ in speech(mary, "word", "word")] == [315.42, 675.55, 983.907, 1063.726]
