"""Labels from close microphones, and boxes from the face tracker."""

from pathlib import Path

import av
import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image
from scipy.io import wavfile

import egocache
from egocache import Inputs
from egocache.datasets import read_dataset
from egocache.preparing import microphones, mixing
from tests.support.headsets import CHANGES, RATE, read_labels, score, speaking
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text, write_wav

pytest.importorskip("onnxruntime")


@pytest.fixture
def raw():
    Path("raw").mkdir()
    return Path("raw")


def recordings():
    return {each.id: each for each in read_dataset(Inputs(manifest="study/manifest.csv")).recordings}


@pytest.mark.parametrize("change", CHANGES)
def test_labels_agree_with_ami_s(clips, change, tmp_path):
    agree, missed, false = score([(CHANGES[change](samples), labels) for samples, labels in clips], tmp_path)
    assert agree >= 0.9 and missed < 0.08 and false < 0.02


def test_a_fainter_copy_of_a_voice_is_not_speech_and_its_wearer_stays_a_speaker(clips, raw):
    voice = clips[2][0][:, 1]
    write_wav(raw / "a.wav", np.c_[0.1 * np.roll(voice, 80), voice], RATE)
    assert egocache.prepare(raw, "study", labels="channels", wearer=1).faults == {}
    labels = recordings()["a"].annotations
    assert labels.labels_by.startswith("Silero VAD") and labels.names[labels.wearer] == "1"
    assert {labels.names[said.person] for said in labels.speech} == {"2"}


def test_labels_do_not_depend_on_how_much_sound_is_read_at_once(clips, raw, monkeypatch):
    write_wav(raw / "a.wav", np.concatenate([samples for samples, _ in clips[:3]]), RATE)
    egocache.prepare(raw, "pieces", labels="channels")
    monkeypatch.setattr(mixing, "FRAMES_AT_ONCE", 1000)
    egocache.prepare(raw, "whole", labels="channels")
    assert read_labels("pieces/labels/a.csv") == read_labels("whole/labels/a.csv")
    assert read_labels("whole/labels/a.csv")[-1][2] > 26


def test_a_file_for_each_person_is_placed_on_the_video_s_clock(clips, raw):
    samples, _ = clips[0]
    write_wav(raw / "both.wav", samples, RATE)
    egocache.prepare(raw, "channels", labels="channels")
    (raw / "both.wav").unlink()
    for name in ("filmed", "mute", "heard"):
        for person, channel in (("Ann Lee", 0), ("Bo", 1)) if name != "heard" else (("1", 0), ("2", 1)):
            write_wav(raw / f"{name}_{person}.wav", samples[:, channel].copy(), RATE)
    picture = noise_frames(0.05)[0][1]
    # The camera's sound starts a second before its picture, and so before the microphones.
    write_media(raw / "filmed.mkv", [(1000, picture), (9950, picture)], [(0, np.ones(10 * RATE, np.int16))], RATE)
    write_media(raw / "mute.mkv", [(0, picture), (8950, picture)])
    done = egocache.prepare(raw, "study", labels="files")
    expected = speaking(read_labels("channels/labels/both.csv"), samples)
    for name, delay in (("heard", 0), ("mute", 0), ("filmed", 1)):
        numbers = {"Ann Lee": 1, "Bo": 2}
        made = [
            (numbers.get(who, who), max(0, a - delay), b - delay)
            for who, a, b in read_labels(f"study/labels/{name}.csv")
        ]
        assert (speaking(made, samples) == expected).mean() > 0.93, name
    assert {id: cells.get("audio") for id, cells in done.recordings.items()} == {
        "filmed": None, "heard": "sound/heard.wav", "mute": "sound/mute.wav"
    }  # fmt: skip
    np.testing.assert_allclose(wavfile.read("study/sound/heard.wav")[1] / 32767, samples.mean(1), atol=1e-4)
    assert egocache.prepare(raw, "study").recordings == done.recordings


def test_sound_that_can_t_tell_people_apart_is_refused(clips, raw):
    write_wav(raw / "camera.wav", clips[0][0] @ np.float32([[1, 0.9], [0.9, 1]]), RATE)
    noise_wav(raw / "mono.wav", 1)
    faults = egocache.prepare(raw, "study", labels="channels").faults
    assert "hear every voice about equally" in faults["camera"] and "two or more channels" in faults["mono"]
    assert "but it has 1, 2" in egocache.prepare(raw, "study", labels="channels", wearer=3).faults["camera"]


def test_a_run_resumes_and_makes_only_a_replaced_file_s_labels_again(clips, raw, monkeypatch):
    for name, (samples, _) in zip("abcd", clips, strict=False):
        write_wav(raw / f"{name}.wav", samples[: 5 * RATE], RATE)
    write_text(raw / "d.csv", "speaker,start,end", "1,0,1")
    label = microphones.Labeller.label

    def interrupted(*arguments):
        if Path("study/labels/a.csv").exists():
            raise KeyboardInterrupt
        return label(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(microphones.Labeller, "label", interrupted)
        egocache.prepare(raw, "study", labels="channels")
    for name in "ac":
        write_text(f"study/labels/{name}.csv", "speaker,start,end", "1,1,2")
    done = egocache.prepare(raw, "study", labels="channels")
    assert list(done.faults) == ["c"] and "was not written by" in done.faults["c"]
    assert read_labels("study/labels/a.csv") == read_labels("study/labels/c.csv") == [("1", 1, 2)]
    assert {id: bool(each.annotations.labels_by) for id, each in recordings().items()} == {
        "a": True,
        "b": True,
        "d": False,
    }

    made = read_labels("study/labels/b.csv")
    write_wav(raw / "b.wav", clips[1][0][: 5 * RATE, ::-1].copy(), RATE)
    egocache.prepare(raw, "study", labels="channels")
    assert {(str(3 - int(who)), *span) for who, *span in read_labels("study/labels/b.csv")} == set(made)


def test_faces_are_added_to_rows_that_exist_and_edited_boxes_are_kept(data, raw, caplog):
    model = data / "models" / "face_detection_yunet_2023mar.onnx"
    picture = np.asarray(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).reduce(4))
    write_media(raw / "a.mkv", [(ms, picture) for ms in range(0, 1000, 100)])
    noise_wav(raw / "b.wav", 1)
    write_media(raw / "dark.mkv", [(ms, 0 * picture) for ms in range(0, 1000, 100)])
    egocache.prepare(raw, "study")
    done = egocache.prepare(raw, "study", faces=True, face_model=model)
    assert caplog.text.count("no face was found") == 1
    assert "YuNet" in done.recordings["a"]["boxes_by"] and "boxes" not in done.recordings["b"]
    boxes = recordings()["a"].annotations.boxes
    assert set(boxes["person"]) == {0} and ((boxes["x1"] < 66) & (boxes["x2"] > 66) & (boxes["y2"] < 100)).all()
    edited = write_text("study/boxes/a.csv", "time,person,x1,y1,x2,y2", "0.5,0,10,10,90,90").read_text()
    assert egocache.prepare(raw, "study", faces=True, face_model=model).recordings == done.recordings
    assert Path("study/boxes/a.csv").read_text() == edited


def test_labels_made_from_other_files_are_made_again(clips, raw):
    for name, (samples, _) in zip(("a", "a_2"), clips, strict=False):
        write_wav(raw / f"{name}.wav", samples, RATE)
    egocache.prepare(raw, "study", labels="channels")
    header, first, _ = (manifest := Path("study/manifest.csv")).read_text().splitlines()
    write_text(manifest, header, first.replace("../raw/a.wav", "../raw/a.wav|../raw/a_2.wav"))
    assert egocache.prepare(raw, "study", labels="channels").faults == {}
    assert max(end for *_, end in read_labels("study/labels/a.csv")) > 12


def test_a_replaced_microphone_changes_the_mix_and_the_labels_and_a_deleted_one_loses_neither(clips, raw):
    def record(samples):
        for person, channel in (("Ann", 0), ("Bo", 1)):
            write_wav(raw / f"a_{person}.wav", samples[:, channel].copy(), RATE)
        assert egocache.prepare(raw, "study", labels="files").faults == {}
        np.testing.assert_allclose(wavfile.read("study/sound/a.wav")[1] / 32767, samples.mean(1), atol=1e-4)
        return read_labels("study/labels/a.csv")

    assert record(clips[0][0]) != (second := record(clips[1][0]))
    (raw / "a_Bo.wav").rename(raw / "a_Cy.wav")
    write_wav(raw / "a_Cy.wav", clips[2][0][:, 1].copy(), RATE)
    assert "a_Bo.wav is gone" in egocache.prepare(raw, "study", labels="files").faults["a"]
    assert Path("study/sound/a.wav").exists() and read_labels("study/labels/a.csv") == second


def test_labels_follow_the_track_that_the_manifest_chooses(clips, raw):
    samples = (clips[0][0] * 32767).astype(np.int16)
    with av.open(str(raw / "a.mkv"), "w") as file:
        tracks = [file.add_stream("pcm_s16le", RATE, layout="stereo") for _ in range(2)]
        for track, sound in zip(tracks, (samples, samples[:, ::-1]), strict=True):
            frame = av.AudioFrame.from_ndarray(sound.reshape(1, -1).copy(), "s16", "stereo")
            frame.sample_rate = RATE
            frame.pts = 0
            file.mux(track.encode(frame))
    egocache.prepare(raw, "study", labels="channels")
    first = read_labels("study/labels/a.csv")
    header, row = Path("study/manifest.csv").read_text().splitlines()
    write_text("study/manifest.csv", f"{header},track", f"{row},2")
    assert egocache.prepare(raw, "study", labels="channels").faults == {}
    assert {(str(3 - int(who)), *span) for who, *span in read_labels("study/labels/a.csv")} == set(first)
