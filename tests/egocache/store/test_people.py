import numpy as np
import pytest

from tests.support.commands import extract
from tests.support.media_files import noise_frames, write_media, write_text


@pytest.fixture
def pooled_under():
    def run(*boxes):
        """A 2 x 4 grid over a picture of 32 x 64, so a token covers 16 x 16 pixels."""
        write_media("v.mkv", noise_frames(3, size=(32, 64)))
        write_text("b.csv", "time,person,x1,y1,x2,y2", *boxes)
        recording = extract(write_text("m.csv", "video,boxes", "v.mkv," + "b.csv" * bool(boxes)), "cache").recordings[
            "v"
        ]
        return recording, {name: recording.read(name).astype(float) for name in recording.arrays}

    return run


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-3)


def test_worked_by_hand(pooled_under):
    recording, rows = pooled_under(
        "0.25,ann,12,0,32,16",  # exactly 0.25 s old at slot 1; a quarter of one token and all of the next
        "0.3,bo,0,0,16,16",  # replaced by the next
        "0.5,bo,48,8,99,32",  # partly outside; half of one token and all of the one below
        "0.749,ann,0,0,16,16",  # too old at slot 2
        "1.0,bo,-9,16,16,32",
        "1.5,ann,70,0,90,16",  # wholly outside
        "2.001,ann,0,0,16,16",  # after slot 4, and too old at slot 5
    )
    tokens = rows["visual"]
    ann, bo, bo_later = (
        (tokens[1, 0, 0] + 4 * tokens[1, 0, 1]) / 5,
        (tokens[1, 0, 3] + 2 * tokens[1, 1, 3]) / 3,
        tokens[2, 1, 0],
    )
    assert recording.pooling == "boxes"
    assert rows["person_valid"].tolist() == [[0, 0], [1, 1], [0, 1], [0, 0], [0, 0], [0, 0]]
    assert np.column_stack(list(recording.sightings().values())).tolist() == [
        [1, 0, 12 / 64, 0, 0.5, 0.5],
        [1, 1, 0.75, 0.25, 1, 1],
        [2, 1, 0, 0.5, 0.25, 1],
    ]
    close(rows["person"][1:3], [[ann, bo], [0 * ann, bo_later]])
    assert rows["time"][rows["pooled_valid"] == 1].tolist() == [0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0]
    close(rows["pooled"][[1, 4, 5, 9, 10]], [0 * ann, (ann + bo) / 2, (ann + bo + bo_later) / 3, bo_later, 0 * ann])


def test_without_a_box_file_whole_frames_are_pooled(pooled_under):
    recording, rows = pooled_under()
    assert recording.pooling == "whole-frame"
    assert "person" not in rows
    assert recording.sightings() is None
    close(rows["pooled"][[0, 7]], [rows["visual"][0].mean((0, 1)), rows["visual"][2:4].mean((0, 1, 2))])
