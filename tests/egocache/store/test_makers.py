"""`labels_by` and `boxes_by`, from a manifest to a cache and through every change to it."""

import json
from pathlib import Path

import pytest

import egocache
from egocache import EgocacheError, Inputs, Settings, Speech
from tests.support.commands import run, summary
from tests.support.media_files import noise_frames, write_media, write_text
from tests.support.paths import RELEASED
from tests.support.planted import forged


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    write_media("v.mkv", noise_frames(1))
    write_text("said.csv", "speaker,start,end", "1,0,0.4", "2,0.4,0.9", ",0.9,1")
    write_text("boxes.csv", "time,person,x1,y1,x2,y2", "0,1,30,2,60,30", "0.5,2,30,2,60,30")


def labelled(out, labels_by="", boxes_by="", name="v"):
    header = "id,video,labels,wearer,boxes,Labels_by,boxes_by"
    manifest = write_text("m.csv", header, f'{name},v.mkv,said.csv,1,boxes.csv,"{labels_by}","{boxes_by}"')
    egocache.extract(Inputs(manifest=manifest), Settings(labels_only=True), out)
    return egocache.open_cache(out).recordings[name]


def record(cache):
    return json.loads(Path(cache, "recordings/v/recording.json").read_text())


def test_a_detected_track_is_never_the_speaker_or_wearer_of_its_name():
    tied, untied = labelled("tied"), labelled("untied", boxes_by="a tracker")
    assert (tied.wearer, [said.person for said in tied.speech()]) == (0, [0, 1, -1])
    assert (untied.wearer, untied.boxes()["person"].tolist()) == (2, [0, 1])
    assert untied.speech() == (Speech(2, 0, 400_000), Speech(3, 400_000, 900_000), Speech(-1, 900_000, 10**6))
    offscreen = [
        json.loads(run("egocache", "info", name, "--json").out)["splits"]["train"]["boxes"]["offscreen_speech"]
        for name in ("tied", "untied")
    ]
    assert offscreen == [0, None]


def test_marks_survive_updates_copies_and_merges_and_only_they_need_format_2():
    for out, name in (("cache", "v"), ("other", "w")):  # a cache of labels alone needs format 2 in any case
        summary(Inputs(recordings=[{"id": name, "video": "v.mkv"}]), out, streams=["audio"])
    labelled("cache")
    plain = record("cache")
    assert (plain["format_version"], plain.keys() & {"labels_by", "boxes_by"}) == (1, set())
    for marks in (("a\nVAD", ""), ("", "a tracker"), ("a VAD", "a tracker")):
        labelled("cache", *marks)
        assert record("cache")["format_version"] == 2
    labelled("other", name="w")
    merged = egocache.merge(["other", egocache.copy("cache", "copy").path], "merged")
    assert {r.id: (r.labels_by, r.boxes_by) for r in merged.recordings.values()} == {
        "v": ("a VAD", "a tracker"),
        "w": (None, None),
    }
    shown = run("egocache", "info", "merged").out
    assert "MACHINE-MADE in 1 of 2 recordings, by a VAD" in shown
    assert "DETECTED in 1 of 2 recordings, by a tracker" in shown
    labelled("copy", "", "a tracker")
    with pytest.raises(EgocacheError, match="v differs in its labels_by"):
        egocache.merge(["copy", "cache"], "refused")
    labelled("cache")
    assert record("cache") == plain


def test_marking_labels_extracts_nothing_again_and_a_dry_run_says_it():
    row = {"video": "v.mkv", "labels": "said.csv", "wearer": 1, "boxes": "boxes.csv"}
    assert summary(Inputs(recordings=[row]), "cache").extracted == 5
    marked = summary(Inputs(recordings=[row | {"labels_by": "a VAD", "boxes_by": "a tracker"}]), "cache")
    assert (marked.extracted, egocache.verify("cache")) == (0, [])
    assert "1 recording are machine-made, by a VAD" in marked.overview
    assert "not tied to speakers, by a tracker" in marked.overview
    summary(Inputs(recordings=[{"video": "v.mkv", "labels_by": "a VAD", "boxes_by": "a tracker"}]), "bare")
    assert record("bare")["format_version"] == 1  # there is nothing for them to describe


@pytest.mark.parametrize("column", ["labels_by", "boxes_by"])
def test_the_text_is_limited_in_a_manifest_and_checked_in_a_cache(column):
    with pytest.raises(EgocacheError, match=f"m.csv, line 2: its {column} has 1,001 characters"):
        labelled("cache", **{column: "x" * 1001})
    labelled("cache")
    for text in ("\x1b[2J", 7, None, "x" * 1001):
        with forged(Path("cache/recordings/v/recording.json")) as content:
            content[column] = text
        with pytest.raises(EgocacheError, match=r"recording\.json: is damaged"):
            egocache.open_cache("cache")


def test_a_released_cache_keeps_its_marks():
    cache = egocache.open_cache(RELEASED / "cache-format-2/machine-made")
    talk = cache.recordings["talk"]
    assert (talk.labels_by, talk.boxes_by, talk.wearer, cache.unfinished()) == ("a VAD", "a tracker", 1, ())
    assert ([said.person for said in talk.speech()], talk.boxes()["person"].tolist()) == ([1, 2], [0])
