"""Recordings to box files, and box files to caches."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from egocache import Inputs, LiveSource
from egocache.datasets import read_dataset
from egocache.faces.offline import find_boxes, track_faces, write_boxes
from egocache.recordings import MediaError
from tests.support.commands import extract
from tests.support.face_scenes import Scene, follow, overlap, path
from tests.support.media_files import noise_wav, write_media, write_text

LOSSLESS = {"pixel_format": "rgb24", "qp": "0", "preset": "ultrafast"}
CUT = np.s_[100:260, 160:480]


@pytest.fixture(scope="module")
def scene(data):
    return Scene(data, 2, [(1, 70, path((0, -80, 0), (2, 80, 0)))])


@pytest.fixture(scope="module")
def frames(scene):
    return [(ms, scene.picture(ms / 1000)[CUT]) for ms in range(0, 2000, 50)]


def recording(**row):
    return read_dataset(Inputs(recordings=[row])).recordings[0]


def save_boxes(media, model):
    write_boxes("boxes.csv", media, find_boxes(media, model))


def test_offline_equals_live_where_frames_are_reordered_and_uneven(model, tracker, frames):
    video = write_media("v.mp4", [frame for n, frame in enumerate(frames) if n % 7 != 3], codec="libx264", bf="3")
    offline = list(track_faces(recording(video=video), model))
    assert offline == follow(tracker, [(piece.picture, piece.time) for piece in LiveSource(video) if piece.picture])
    assert len(offline) >= 12 and all(boxes.keys() == {1} for _, boxes in offline)


def test_chapters_and_rotation_change_nothing(model, tracker, frames):
    halves = [[(ms % 1000, np.rot90(picture, -1)) for ms, picture in frames[at : at + 20]] for at in (0, 20)]
    files = [
        write_media(f"{n}.mov", half, codec="libx264rgb", rotation=90, **LOSSLESS) for n, half in enumerate(halves)
    ]
    expected = follow(tracker, [(picture, Fraction(ms, 1000)) for ms, picture in frames])
    assert list(track_faces(recording(video=files), model)) == expected


@pytest.mark.parametrize("stretch", [1, Fraction(4, 3)])
def test_a_banner_s_faces_are_not_found_and_a_box_file_counts_its_columns(model, frames, stretch):
    with av.open("wide.mp4", "w") as file:
        stream = file.add_stream("libx264", 20, width=int(448 / stretch), height=162)
        stream.codec_context.sample_aspect_ratio = Fraction(stretch)
        for _, picture in frames[:10]:
            file.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.hstack([picture[:, :160], picture[:, :288]]), "rgb24"))
            )
        file.mux(stream.encode())
    wide, cut = (recording(video="wide.mp4", banner=banner) for banner in ("", "easycom"))
    (left, right), (only,) = (sorted(next(track_faces(each, model))[1].values()) for each in (wide, cut))
    assert left[2] < 160 and np.allclose(np.subtract(right, (160, 0, 160, 0)), only, atol=3)
    save_boxes(cut, model)
    read = recording(video="wide.mp4", banner="easycom", boxes="boxes.csv", box_unit="pixels").annotations.boxes
    assert read[0].tolist() == pytest.approx((0, 0, *only))


def test_a_phone_s_video_is_tracked_upright(data, model):
    tracks = list(track_faces(recording(video=data / "media" / "rotated_phone.mov"), model))
    assert len(tracks) == 7
    assert all(boxes.keys() == {1} and overlap(boxes[1], (58, 160, 384, 595)) > 0.8 for _, boxes in tracks)


def test_a_manifest_reads_back_what_live_use_gets_from_pixels_that_are_not_square(model, tracker, frames):
    with av.open("v.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, width=240, height=160)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        for _, picture in frames[:12]:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    save_boxes(recording(video="v.mp4"), model)
    live = follow(tracker, [(piece.picture, piece.time) for piece in LiveSource("v.mp4") if piece.picture])
    read = recording(video="v.mp4", boxes="boxes.csv")
    assert read.picture == (160, 320)
    expected = [(us, 0, *boxes[1]) for us, (_, boxes) in zip([0, 166_667, 333_334], live, strict=True)]
    assert read.annotations.boxes.tolist() == expected


def test_a_slot_with_nobody_is_invalid_in_the_cache(model, frames):
    video = write_media("v.mkv", [(ms, picture * (not 600 < ms <= 1100)) for ms, picture in frames])
    save_boxes(recording(video=video), model)
    cached = extract(write_text("m.csv", "video,boxes", "v.mkv,boxes.csv"), "cache").recordings["v"]
    assert cached.read("person_valid").tolist() == [[True], [True], [False], [True]]


def test_a_recording_with_no_face_or_no_picture_gives_a_file_with_no_box(model, frames):
    dark = write_media("v.mkv", [(ms, 0 * picture) for ms, picture in frames[:10]])
    assert list(track_faces(recording(audio=noise_wav("a.wav", 1)), model)) == []
    save_boxes(recording(video=dark), model)
    assert len(recording(video=dark, boxes="boxes.csv").annotations.boxes) == 0


def test_a_damaged_video_leaves_no_box_file(model, frames):
    read = recording(video=(video := write_media("v.mkv", frames)))
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 3])
    with pytest.raises(MediaError, match=r"v\.mkv: is truncated"):
        save_boxes(read, model)
    assert list(Path().iterdir()) == [video]
