import os
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import egocache
from egocache import EgocacheError, Inputs, Speech
from egocache.datasets import read_dataset
from egocache.datasets import text as table
from tests.support.commands import extract
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text

CLEAN = "id,audio,labels,wearer,split,channel\n007,média/a.wav,a.rttm,Zoë,test,1\nété,média/a.wav,,,,\n"


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    Path("média").mkdir()
    noise_wav("média/a.wav", 2)
    write_text("a.rttm", rttm_line("Zoë", 0.25, 0.5), rttm_line("Al", 1, 0.001))


def read(content):
    Path("m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(Inputs(manifest="m.csv")).recordings


def test_a_clean_manifest():
    labelled, bare = read(CLEAN)
    assert (labelled.id, labelled.split, labelled.group, labelled.channel, labelled.cutoffs) == (
        "007",
        "test",
        "007",
        1,
        10,
    )
    assert labelled.annotations.speech == (Speech(0, 250_000, 750_000), Speech(1, 1_000_000, 1_001_000))
    assert (labelled.annotations.wearer, bare.annotations.wearer, bare.split, bare.channel) == (0, None, "train", None)


SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")},
    "semicolons": CLEAN.replace(",", ";"),
    "tabs and CRLF": CLEAN.replace(",", "\t").replace("\n", "\r\n"),
    "header case and spaces": CLEAN.replace("id,audio", "ID, Audio ").replace("test", "Test"),
    "title and blank rows": "My study,,\n\n" + CLEAN.replace("\n", "\n,,,,,\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "quotes and a decimal": CLEAN.replace("007", '"007"').replace(",1\n", ",1.0\n"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("name", SAVED)
def test_as_spreadsheets_save_it(name):
    assert read(SAVED[name]) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "m.csv: found no CSV header line with the columns video or audio"),
        ("audio\n", "m.csv: lists no recording"),
        ("audio,labels\nmédia/a.wav,~$b.csv", "m.csv, line 2: labels names ~$b.csv, and there is no such file"),
        ("id,audio\na,", "line 2: names neither a video nor an audio file"),
        pytest.param("audio\n" + "a.wav\n" * 100_001, "the limit is 100,000", id="too many rows"),
        ("audio,Audio\na,b", "two columns named audio"),
        ("audio\nmédia/a.wav,x", "line 2: has more cells than the header"),
        ("id,audio\nA,média/a.wav\na,média/a.wav", "line 3: the id 'a' is taken by m.csv, line 2"),
        ("id,audio\n../up,média/a.wav", "line 2: '../up' can't be an id"),
        ("audio,split\nmédia/a.wav,val", "line 2: split is 'val'; choose from train, dev, test"),
        ("audio,channel\nmédia/a.wav,0", "channels count from 1"),
        ("audio,channel\nmédia/a.wav,2", "has 1 channel, so no channel 2"),
        ("audio,labels,wearer\nmédia/a.wav,a.rttm,Bo", "the wearer is 'Bo', but the speakers in a.rttm are: Al, Zoë"),
        ("id,audio,labels,wearer\na,média/a.wav,a.rttm,\nb,média/a.wav,,A", "the wearer is not given"),
        ("id,audio,split,group\na,média/a.wav,test,g\nb,média/a.wav,dev,g", "group 'g' is in both dev and test"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_row_and_cause(content, message):
    with pytest.raises(EgocacheError, match=re.escape(message)):
        read(content)


def test_a_missing_media_file_costs_only_its_own_recording():
    dataset = read_dataset(Inputs(manifest=write_text("m.csv", "audio", "b.wav", "média/a.wav")))
    assert [recording.id for recording in dataset.recordings] == ["a"]
    assert dataset.faults == {"b": "m.csv, line 2: audio names b.wav, and there is no such file"}


def test_too_many_people_are_refused_before_the_rest_is_read():
    write_media("v.mkv", noise_frames(1))
    write_text("b.csv", "time,person,x1,y1,x2,y2", *(f"0,{n},0,0,9,9" for n in range(257)), "never read")
    with pytest.raises(EgocacheError, match="the limit is 256 a recording"):
        read("video,boxes\nv.mkv,b.csv")


@pytest.mark.parametrize("text", ["x1\n\N{MINUS SIGN}3.5\n", "é", "№ 9 ℃,µ", "会議,Zoë\n" * 500])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_valid_unicode_is_never_taken_for_cp1252(text, encoding):
    Path("t.csv").write_bytes(text.encode(encoding))
    assert table.read_text(Path("t.csv")) == text


def test_a_person_is_the_same_as_a_number_or_with_an_invisible_character():
    write_media("v.mkv", noise_frames(2))
    write_text("l.csv", "speaker,start,end", "1,0,1", "2\u200b,1,2")
    write_text("b.csv", "time,person,x1,y1,x2,y2", "0,2.0,\N{MINUS SIGN}3.5,0,9,9")
    labels = read("video,labels,wearer,boxes\nv.mkv,l.csv,1.0,b.csv")[0].annotations
    assert ([said.person for said in labels.speech], labels.wearer) == ([1, 0], 1)
    assert labels.boxes.tolist() == [(0, 0, -3.5, 0, 9, 9)]


def test_empty_labels_and_boxes_are_pointed_out(caplog):
    write_media("v.mkv", noise_frames(1))
    write_text("b.csv", "time,person,x1,y1,x2,y2")
    read(f"video,labels,wearer,boxes\nv.mkv,{write_text('l.rttm')},Al,b.csv")
    assert "l.rttm: marks no speech" in caplog.text
    assert "b.csv: holds no box" in caplog.text


def test_an_oversized_file_is_refused_unread():
    os.truncate(write_text("m.csv", "audio"), table.MAX_TEXT_MEGABYTES * 10**6 + 1)
    with pytest.raises(EgocacheError, match="256-MB limit"):
        read_dataset(Inputs(manifest="m.csv"))


def test_a_misspelt_column_is_pointed_out(caplog):
    read("audio,lables\nmédia/a.wav,a.rttm")
    assert "did you mean 'labels'?" in caplog.text


def test_rttm_with_other_rows_short_rows_and_other_recordings():
    expected = read(CLEAN)
    write_text(
        "a.rttm",
        ";; a comment",
        "SPKR-INFO 007 1 <NA> <NA> <NA> unknown Al <NA>",
        "SPEAKER\t007\t1\t1,0\t1e-3\t<NA>\t<NA>\tAl",
        rttm_line("Bo", 0, 2, "008"),
        "",
        "SPEAKER 007 1 .25 0.500 <NA> <NA> Zoë <NA>",
    )
    assert read(CLEAN) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([rttm_line("Zoë", "0:01", 1)], "a.rttm, line 1: the onset (in seconds) is '0:01'"),
        ([rttm_line("Zoë", "nan", 1)], "not a plain number"),
        ([rttm_line("Zoë", 1700000000.5, 1)], "too large; times count from the recording's start"),
        ([rttm_line("Zoë", 1, -1)], "the duration is negative"),
        ([rttm_line("Zoë Smith", 1, 1)], "no spaces in names"),
        ([rttm_line("Zoë", 250, 500)], "They look like milliseconds, not seconds"),
        (
            [rttm_line("Zoë", 0, 1, "x"), rttm_line("Zoë", 0, 1, "y")],
            "holds several recordings (x, y), and none is 007",
        ),
    ],
)
def test_bad_rttm(lines, message):
    write_text("a.rttm", *lines)
    with pytest.raises(EgocacheError, match=re.escape(message)):
        read(CLEAN)


def test_boxes_share_person_ids_with_speech():
    write_media("v.mkv", noise_frames(2))
    write_text("b.csv", "Person;Time;x1;y1;x2;y2", "Al;1,5;1;2;3,5;4", "Cy;0,5;0;0;9;9")
    (recording,) = read("video,labels,wearer,boxes\nv.mkv,a.rttm,Zoë,b.csv")
    assert recording.annotations.boxes.tolist() == [(500_000, 0, 0, 0, 9, 9), (1_500_000, 1, 1, 2, 3.5, 4)]
    assert [said.person for said in recording.annotations.speech] == [2, 1]


def test_any_id_gets_a_portable_folder_of_its_own():
    ids = ["plain_1", "Plain 2", "plain:2", "con", "会議", "=1+1"]
    cache = extract(
        write_text("m.csv", "id,audio", *(f"{name},média/a.wav" for name in ids)), "cache", streams=["audio"]
    )
    folders = {path.name for path in Path("cache/recordings").iterdir()}
    assert set(cache.recordings) == set(ids)
    assert len(folders) == len(ids)
    assert all(re.fullmatch(r"plain_1|[a-z0-9-]+-[0-9a-f]{12}", name) for name in folders)


def test_whatever_names_a_manifest_accepts_the_cache_opens():
    random = np.random.default_rng(0)
    letters = [
        *"aZ1 .-=#'é会",
        "\u00a0",
        "\u202f",
        "\u200b",
        "\u00ad",
        "\t",
        "\n",
        "\x7f",
        "\u2028",
        "\ue000",
        "e\u0301",
    ]
    rows = [(f"{n}x" + "".join(random.choice(letters, 6)), "".join(random.choice(letters, 6))) for n in range(12)]
    manifest = write_text("m.csv", "id,group,audio", *(f'"{name}","{group}",média/a.wav' for name, group in rows))
    assert len(extract(manifest, "cache", streams=["audio"]).recordings) == 12
    assert egocache.verify("cache") == []
    with pytest.raises(EgocacheError, match="line 2: its group has 1,001 characters"):
        read("audio,group\nmédia/a.wav," + "g" * 1001)


def test_a_group_is_the_same_with_a_no_break_space():
    with pytest.raises(EgocacheError, match="group 'family 1' is in both train and test"):
        read("id,audio,split,group\na,média/a.wav,test,family 1\nb,média/a.wav,train,family\u00a01")


@pytest.mark.parametrize("last", ["c,média/a.wav,late", 'c,média/a.wav,late"', 'c,média/a.wav,"late"'])
def test_a_stray_quote_in_a_manifest_is_refused_with_its_line(last):
    with pytest.raises(EgocacheError, match=r"m\.csv, line 3: opens a quote"):
        read(f'id,audio,notes\na,média/a.wav,\nb,média/a.wav,"noisy\n{last}\n')
    assert len(read('id,audio,notes\na,média/a.wav,"noisy, then\nquiet, and late"\nb,média/a.wav,5" mic\n')) == 2
