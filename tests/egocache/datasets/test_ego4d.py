"""Ego4D on generated files in its layout. No real file has been run."""

import csv
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from egocache import EgocacheError, Inputs, Speech
from egocache.datasets import read_dataset
from egocache.datasets.ego4d.labels import read_clips
from egocache.datasets.ego4d.reader import egospeak_split, is_dev_video
from egocache.recordings import UNKNOWN_PERSON
from tests.support.commands import extract, run
from tests.support.ego4d_files import TEST, TRAIN, busy_clip, clip, person, track, write_labels
from tests.support.media_files import grey, write_media

DEV_VIDEO, SHARED_VIDEO = [name for n in range(99) if is_dev_video(name := f"video-{n}")][:2]


def write_clip(path, rate=32_000, first_frame_ms=0):
    frames = [(first_frame_ms + round(n * 1000 / 30), grey(n)) for n in range(59)]
    sounds = [(0, np.full(2 * rate, 900, np.int16))] if rate else []
    write_media(path, frames, sounds, rate, "libvpx-vp9", "aac", deadline="realtime")


@pytest.fixture
def root(monkeypatch):
    monkeypatch.delenv("EGO4D_ROOT", raising=False)
    root = Path("data/ego4d/v2")
    (root / "clips").mkdir(parents=True)
    (root / "annotations").mkdir()
    for uid, rate in zip((*TRAIN[:3], TEST[0]), (32_000, 44_100, 0, 48_000), strict=True):
        write_clip(root / "clips" / f"{uid}.mp4", rate)
    quiet = person("0")
    write_labels(root / "annotations/av_train.json", busy_clip(), clip(TEST[0], "video-b"), clip("other", "c", quiet))
    write_labels(
        root / "annotations/av_val.json",
        clip(TRAIN[1], DEV_VIDEO, quiet),
        clip(TRAIN[2], SHARED_VIDEO, quiet),
        clip(TEST[1], SHARED_VIDEO, quiet),  # not downloaded
    )
    return root


def read(**options):
    return {recording.id: recording for recording in read_dataset(Inputs(dataset="ego4d", **options)).recordings}


def test_the_split_is_egospeak_s(data):
    with (data / "splits" / "ego4d-egospeak.csv").open() as file:
        assert egospeak_split() == dict(list(csv.reader(file))[1:])
    assert (len(TRAIN), len(TEST)) == (346, 87)


def test_dev_is_a_fixed_eighth_of_the_source_videos():
    assert sum(is_dev_video(f"video-{n}") for n in range(4000)) == pytest.approx(500, abs=50)
    assert (DEV_VIDEO, SHARED_VIDEO) == ("video-2", "video-15")


def test_dev_never_takes_a_video_that_is_tested_even_if_the_test_clip_is_absent(root):
    assert {uid: (each.split, each.group) for uid, each in read().items()} == {
        TRAIN[0]: ("train", "video-a"),
        TRAIN[1]: ("dev", DEV_VIDEO),
        TRAIN[2]: ("train", SHARED_VIDEO),
        TEST[0]: ("test", "video-b"),
    }


def test_voices_and_boxes(root):
    recordings = read()
    busy, quiet, bare = (recordings[uid].annotations for uid in (TRAIN[0], TRAIN[1], TEST[0]))
    assert (busy.tracks, busy.wearer) == (2, 2)
    assert busy.speech == (
        Speech(2, 200_000, 700_000),
        Speech(UNKNOWN_PERSON, 1_000_000, 1_600_000),
        Speech(1, 1_500_000, 2_000_000),
    )
    assert busy.boxes.tolist() == [
        (500_000, 0, -3, 4.5, 13, 24.5),
        (533_334, 0, -3, 4.5, 13, 24.5),
        (1_000_000, 1, 8, 4.5, 24, 24.5),
    ]
    assert (quiet.speech, len(quiet.boxes), bare.speech, bare.boxes) == ((), 0, None, None)


def test_boxes_follow_a_picture_that_starts_late(root):
    write_clip(root / "clips" / f"{TRAIN[0]}.mp4", first_frame_ms=21)
    assert read()[TRAIN[0]].annotations.boxes["time_us"][0] == 521_000


def test_a_dry_run_reports_coverage_and_what_is_absent(root, caplog):
    result = run("egocache", "extract", "--dataset", "ego4d", "--backbone", "tiny", "--dry-run")
    assert result.status == 0
    for line in (
        "429 of the split's 433 clips are absent",
        f"EgoSpeak's split puts clips of 1 source video in both train and test: {SHARED_VIDEO}",
        "3 of 4 clips are annotated; the wearer speaks 8.4% of their time and others 16.7%",
        "2 have no speech and 2 no boxes",
        "we use 1 clip not marked `valid` and 1 `suspect` track, and ignore 1 `missing_voice_segments`",
    ):
        assert line in result.err + caplog.text


def test_extraction(root):
    cache = extract(Inputs(dataset="ego4d"), "cache")
    assert "licence holders only" in cache.licence
    assert cache.recordings[TRAIN[0]].read("person_valid").tolist() == [[0, 0], [1, 0], [0, 1], [0, 0]]
    assert not cache.recordings[TRAIN[1]].read("pooled_valid").any()
    assert not cache.recordings[TRAIN[2]].read("audio_valid").any()


def test_every_way_to_name_the_root(root, monkeypatch):
    expected = read().keys()
    moved = root.parent.rename("elsewhere")
    assert read(root=moved).keys() == read(root=moved / "v2").keys() == expected
    with pytest.raises(EgocacheError, match="no Ego4D here"):
        read()
    monkeypatch.setenv("EGO4D_ROOT", str(moved))
    assert read().keys() == expected


def test_a_download_of_the_first_release_is_read_with_a_notice(root, caplog):
    expected = read().keys()
    first = root.rename(root.with_name("v1"))
    (root / "annotations").mkdir(parents=True)
    assert read().keys() == expected
    assert f"{first}: is Ego4D's first release" in caplog.text
    (first / "annotations").rename(first / "other")
    with pytest.raises(EgocacheError, match=r"v1/annotations: holds neither av_train\.json nor av_val\.json"):
        read()


def test_small_clips_need_their_own_annotations(root):
    (root / "clips").rename(root / "clips_540ss")
    with pytest.raises(EgocacheError, match="clips_540ss needs annotations_540ss"):
        read()
    (root / "annotations").rename(root / "annotations_540ss")
    assert len(read()) == 4


def test_a_partial_download(root, caplog):
    (root / "annotations/av_val.json").unlink()
    (root / "clips" / f"{TEST[0]}.mp4").write_bytes(b"")
    dataset = read_dataset(Inputs(dataset="ego4d"))
    assert ([recording.id for recording in dataset.recordings], list(dataset.faults)) == ([TRAIN[0]], [TEST[0]])
    assert "av_val.json is absent" in caplog.text
    assert "leaving out 2 clips" in caplog.text


def test_there_is_no_choice_of_boxes(root):
    with pytest.raises(EgocacheError, match="--boxes face: Ego4D has only one kind"):
        read(boxes="face")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]}]}", "", "cut short"),
        ('"start_time"', '"start"', "missing required field `start_time`"),
        ('"y": 4.5', '"y": null', "not finite"),
        ('"persons"', '"people"', "no 'persons'"),
    ],
)
def test_bad_annotations_name_the_file_and_cause(root, old, new, cause):
    path = root / "annotations/av_train.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(EgocacheError, match=f"{re.escape(str(path))}: .*{cause}"):
        read()


def test_parsing_takes_little_more_memory_than_the_text():
    write_labels("av.json", *(clip(uid, "v", person("0", [], [track("t", range(900))])) for uid in TRAIN[:20]))
    tracemalloc.start()
    clips = read_clips(Path("av.json"), TRAIN)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = Path("av.json").stat().st_size
    assert len(clips) == 20
    assert kept < size / 2
    assert peak < 3.2 * size
