import csv
import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.io import wavfile

from egocache import EgocacheError, Inputs, Speech
from egocache.datasets import read_dataset
from egocache.datasets.easycom import reader
from egocache.datasets.easycom.inventory import AUDIO, BOXES, SPEECH, VIDEO, file_path, sessions, unbroken_runs
from egocache.media.blocks import read_blocks
from egocache.media.decoders import Decoders
from egocache.recordings import AudioSource
from tests.support.commands import run, summary
from tests.support.media_files import grey, write_media

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def read(root, **options):
    dataset = read_dataset(Inputs(dataset="easycom", root=root, **options))
    return {recording.id: recording for recording in dataset.recordings}


def first_minute(root, kind):
    return file_path(root, kind, 1, "00-00-000")


def first_recording(root, **options):
    return read(root, **options)["session-01_00-00-000"]


def test_the_whole_dataset_gives_the_paper_s_counts(tmp_path, monkeypatch):
    lengths = {}
    for number, session in sessions().items():
        for stem, seconds in session.seconds.items():
            (path := file_path(tmp_path, AUDIO, number, stem)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            lengths[path] = seconds
    monkeypatch.setattr(reader, "require_audio", lambda path: AudioSource(path, 0, 0, lengths[path], 0, 48_000, 6))
    monkeypatch.setenv("EASYCOM_ROOT", str(tmp_path))
    result = run("egocache", "extract", "--dataset", "easycom", "--backbone", "qwen3b", "--dry-run")
    assert result.status == 0
    assert "24 recordings, 5.30 hours, 95,453 cutoffs" in result.out
    assert "23,048 test), 9,539 whole blocks" in result.out
    assert f"{Path('caches/easycom-qwen3b')} needs 3.9 GB" in result.out
    assert not Path("caches").exists()


def test_the_inventory_equals_the_dataset_s_listing(data):
    with (data / "splits" / "easycom-segments.csv").open() as file:
        listed = list(csv.reader(file))[1:]
    ours = [
        (number, stem, session.seconds[stem], stem != stems[0])
        for number, session in sessions().items()
        for stems in unbroken_runs(session.seconds)
        for stem in stems
    ]
    assert ours == [(int(row[0]), row[1], Fraction(row[2]), bool(int(row[3]))) for row in listed]


def test_the_sample_has_the_real_quirks(sample):
    rate, samples = wavfile.read(first_minute(sample, AUDIO))
    assert (rate, samples.dtype, samples.shape[1]) == (48_000, np.int32, 6)
    with av.open(first_minute(sample, VIDEO)) as file:
        assert file.streams.video[0].codec_context.width > 320
    with pytest.raises(UnicodeDecodeError):
        first_minute(sample, SPEECH).read_text("utf-8")
    frames = json.loads(first_minute(sample, BOXES["face"]).read_text())
    assert {type(frame["Participants"]) for frame in frames} == {list, dict}
    assert [(name[:13], each.split, each.cutoffs, each.channel) for name, each in read(sample).items()] == [
        ("session-01_00", "test", 30, 2),
        ("session-04_00", "dev", 30, 2),
        ("session-05_01", "train", 60, 2),
        ("session-05_04", "train", 30, 2),
    ]


def test_an_odd_banner_is_cut_from_the_picture_and_the_boxes(sample_copy):
    picture = grey(60, (180, 320 + 37))
    picture[:, :37] = 255
    frames = [(ms, picture) for ms in range(0, 6000, 50)]
    write_media(first_minute(sample_copy, VIDEO), frames, codec="libx264", pixel_format="yuv444p", qp="0")
    box = {"Participant_ID": 4, "x1": 30, "y1": -5, "x2": 100, "y2": 50}
    entries = [
        {"Frame_Number": 1, "Participants": box},
        {"Frame_Number": 11, "Participants": [box]},
        {"Frame_Number": 12},
    ]
    first_minute(sample_copy, BOXES["face"]).write_text(json.dumps(entries))
    recording = first_recording(sample_copy)
    assert recording.picture == (180, 320)
    assert np.abs(next(read_blocks(recording, range(1), (180, 320), Decoders())).frames.astype(int) - 60).max() <= 2
    assert recording.annotations.boxes.tolist() == [(0, 0, -7, -5, 63, 50), (500_000, 0, -7, -5, 63, 50)]


def test_transcripts_are_placed_by_the_length_of_the_wavs(sample_copy):
    def said(person, start, end, targets):
        keys = "Participant_ID", "Start_Frame", "End_Frame", "Target_of_Speech", "Transcription"
        return dict(zip(keys, (person, start, end, targets, "café [L]"), strict=True))

    shutil.rmtree(sample_copy / "Main" / BOXES["face"])
    first, second, _ = sorted((sample_copy / "Main" / SPEECH / "Session_5").iterdir())
    entries = [said(1, 101, 999, ["None"]), said(2, 1, 20, [1, "Group"]), said(3, 31, 30, [])]
    first.write_text(json.dumps(entries, ensure_ascii=False), "cp1252")
    second.write_text(json.dumps([said(2, 11, 30, [1])]))
    annotations = read(sample_copy)[f"session-05_{first.stem}"].annotations
    assert annotations.wearer == 0
    assert annotations.speech == (
        Speech(0, 0, 1_000_000, (1,), True),
        Speech(1, 5_000_000, 6_000_000, (), False),
        Speech(0, 6_500_000, 7_500_000, (1,), False),
    )


@pytest.mark.parametrize("shape", ["list", "wrapped", "keyed"])
@pytest.mark.parametrize("counts_the_banner", [True, False])
def test_every_reading_of_the_head_boxes_gives_the_same(sample, sample_copy, shape, counts_the_banner):
    expected, faces = (first_recording(sample, boxes=kind) for kind in ("head", "face"))
    assert np.array_equal(expected.annotations.boxes["time_us"], faces.annotations.boxes["time_us"])
    frames = json.loads((path := first_minute(sample_copy, BOXES["head"])).read_text())
    for people in (frame["Participants"] for frame in frames if not counts_the_banner):
        for box in people if isinstance(people, list) else [people]:
            box |= {side: box[side] - expected.video[0].banner for side in ("x1", "x2")}
    keyed = {frame["Frame_Number"]: frame["Participants"] for frame in frames}
    path.write_text(json.dumps({"list": frames, "wrapped": {"Frames": frames}, "keyed": keyed}[shape]))
    assert np.array_equal(first_recording(sample_copy, boxes="head").annotations.boxes, expected.annotations.boxes)


def test_a_partial_download_works_and_says_what_is_absent(sample_copy, caplog):
    (sample_copy / "SYNTHETIC.txt").unlink()
    next((sample_copy / "Main" / SPEECH / "Session_5").glob("01-*")).unlink()
    assert [name[:13] for name in read(sample_copy)] == [
        "session-01_00",
        "session-04_00",
        "session-05_02",
        "session-05_04",
    ]
    assert f"{AUDIO}: 318 of 323 files are absent (all of session 2, 3, 6" in caplog.text
    assert "leaving out 1 minute with no" in caplog.text


def test_a_download_without_video_is_audio_only(sample_copy, caplog):
    shutil.rmtree(sample_copy / "Main" / VIDEO)
    assert first_recording(sample_copy).video == ()
    assert "audio-only" in caplog.text


def test_a_clone_without_lfs_is_named(sample_copy):
    next((sample_copy / "Main" / VIDEO / "Session_5").glob("04-*")).write_text(POINTER)
    (cause,) = read_dataset(Inputs(dataset="easycom", root=sample_copy)).faults.values()
    assert "Git LFS pointer" in cause
    for path in sample_copy.glob("Main/*/*/*"):
        path.write_text(POINTER)
    with pytest.raises(EgocacheError, match="Git LFS pointer"):
        read(sample_copy)


@pytest.mark.parametrize("kind", [SPEECH, BOXES["face"]])
@pytest.mark.parametrize("text", ["", '[{"Start_Frame": 1', '[{"a": 1}]', "[3]"])
def test_a_broken_label_file_is_named_before_anything_is_written(sample_copy, kind, text):
    first_minute(sample_copy, kind).write_text(text)
    with pytest.raises(EgocacheError, match=f"{kind}.*00-00-000.json: "):
        summary(Inputs(dataset="easycom", root=sample_copy), "cache")
    assert not Path("cache").exists()
