"""Recordings described in Python, against the same recordings in a manifest."""

from pathlib import Path

import numpy as np
import pytest

import egocache
from egocache import EgocacheError, Execution, Inputs, Settings
from egocache.datasets import read_dataset
from tests.support.commands import assert_same_arrays
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text

SPEECH = [("Ann", 0.2, 1.0), ("Bo", 1.25, 1.5), (None, 1.6, 1.9)]
BOXES = [(0.5, "Bo", 4, 4, 30, 30), (1.0, "Cy", 20, 10, 60, 30)]


def extract(inputs, out=None):
    settings = Settings(audio_encoder=lambda x: x[-2:], visual_encoder=lambda frame: frame[::9, ::8])
    return egocache.open_cache(egocache.extract(inputs, settings, out, execution=Execution(progress=False)).cache)


def as_csv(rows):
    return (",".join("" if cell is None else str(cell) for cell in row) for row in rows)


def test_the_cache_equals_that_of_a_manifest_and_holds_no_name():
    write_media("v.mkv", noise_frames(2)), noise_wav("a,1.wav", 1), noise_wav("a;2.wav", 1, seed=1)
    write_text("speech.csv", "speaker,start,end", *as_csv(SPEECH))
    write_text("boxes.csv", "time,person,x1,y1,x2,y2", *as_csv(BOXES))
    rows = 'v.mkv,"a,1.wav|a;2.wav",speech.csv,Ann,boxes.csv,test,', ',"a,1.wav",speech.csv,Bo,,,1'
    listed = extract(Inputs(manifest=write_text("m.csv", "video,audio,labels,wearer,boxes,split,channel", *rows)))
    speech = ({"speaker": who, "start": np.float32(start), "end": end} for who, start, end in SPEECH)
    first = {"video": Path("v.mkv"), "audio": ("a,1.wav", "a;2.wav"), "labels": speech, "wearer": "Ann"}
    second = {"audio": "a,1.wav", "labels": "speech.csv", "wearer": "Bo", "channel": np.int64(1), "group": np.nan}
    inputs = Inputs(recordings=iter([first | {"boxes": BOXES, "split": "test"}, second]))
    read_dataset(inputs)  # which must not use the generators up

    described = extract(inputs)
    assert described.path.name.startswith("recordings-")
    assert_same_arrays(described, listed)
    for name, recording in described.recordings.items():
        for field in ("split", "group", "wearer", "media_id", "boxes_id", "channel"):
            assert getattr(recording, field) == getattr(listed.recordings[name], field)
        assert recording.speech() == listed.recordings[name].speech()
    assert [(said.person, said.start_us) for said in described.recordings["v"].speech()] == [
        (2, 200_000),
        (0, 1_250_000),
        (-1, 1_600_000),
    ]
    assert not any(b"Ann" in path.read_bytes() for path in described.path.rglob("*") if path.is_file())


def test_no_speech_differs_from_no_labels_and_bad_media_costs_only_its_recording(caplog):
    sound = {"audio": noise_wav("a.wav", 1)}
    given = [sound | {"labels": [], "wearer": "Ann"}, sound | {"id": "b", "lables": 1}, {"audio": "gone.wav"}]
    dataset = read_dataset(Inputs(recordings=given))
    assert [each.annotations.speech for each in dataset.recordings] == [(), None]
    assert dataset.faults == {"gone": "recordings[2]: audio names gone.wav, and there is no such file"}
    assert "did you mean 'labels'?" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wearer": "Dee"}, r"recordings\[1\]: the wearer is 'Dee', but the speakers .* are: Ann, Bo"),
        ({"split": "val"}, "split is 'val'; choose from train, dev, test"),
        ({"id": "first"}, r"the id 'first' is taken by recordings\[0\]"),
        ({"group": "first"}, "group 'first' is in both train and test"),
        ({"labels": [("Ann", 1.0, 0.5)]}, r"recordings\[1\]\['labels'\]\[0\]: ends before it starts"),
        ({"labels": [("Ann", 200, 1900)]}, "They look like milliseconds"),
        ({"labels": [("Ann", 0, float("inf"))]}, "end .* is 'inf', which is not a plain number"),
        ({"labels": [("Ann", 0.5)]}, r"give \(speaker, start, end\), or a dict with those keys"),
        ({"labels": [{"who": "Ann", "start": 0, "end": 1}]}, r"give \(speaker, start, end\)"),
        ({"boxes": BOXES}, "boxes must be one file, and need a video"),
        ({"audio": None}, "names neither a video nor an audio file"),
        ({"wearer": ["Ann"]}, r"recordings\[1\]\['wearer'\] holds \['Ann'\]; give text, a path or a number"),
        ({"audio": np.zeros(16_000)}, r"recordings\[1\]\['audio'\] must name files"),
    ],
)
def test_a_description_is_checked_as_a_manifest_s_row_is(changes, message):
    row = {"audio": noise_wav("a.wav", 2), "labels": SPEECH, "wearer": "Ann"}
    with pytest.raises(EgocacheError, match=message):
        read_dataset(Inputs(recordings=[row | {"id": "first", "split": "test"}, row | changes]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"recordings": {"audio": "a.wav"}}, "give a list with a dict for each recording"),
        ({"recordings": ["a.wav"]}, r"recordings\[0\] is 'a.wav'; give a dict"),
        ({"recordings": []}, "recordings: lists no recording"),
        ({"recordings": [{"audio": "a.wav"}], "manifest": "m.csv"}, "leave out dataset, manifest, root and boxes"),
    ],
)
def test_what_is_no_list_of_descriptions_is_refused(given, message):
    with pytest.raises(EgocacheError, match=message):
        read_dataset(Inputs(**given))
