"""A camera that is mounted sideways is noticed, and `rotate` turns its picture for everything that reads it."""

import csv
import logging
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import egocache
from egocache import EgocacheError, Inputs, LiveSource
from egocache.datasets import read_dataset
from egocache.faces.offline import find_boxes, write_boxes
from egocache.faces.upright import better_rotate
from tests.support.commands import assert_same_arrays, extract
from tests.support.face_films import LABELS, frames
from tests.support.media_files import noise_frames, write_media, write_text

MANIFEST = Path("study/manifest.csv")
LEFTS = range(40, 100, 5)


def recording(**row):
    return read_dataset(Inputs(recordings=[row])).recordings[0]


def film(path, degrees, pictures=None):
    """A file that needs a turn clockwise by these degrees."""
    Path(path).parent.mkdir(exist_ok=True)
    return write_media(path, [(ms, np.rot90(picture, degrees // 90)) for ms, picture in pictures or frames(LEFTS)])


def tagged(path, source, degrees, mirrored=False):
    """The same packets under another display matrix."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.set_display_rotation(degrees, hflip=mirrored)
        for packet in old.demux(video=0):
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return path


def set_rotate(text):
    (row,) = csv.DictReader(MANIFEST.read_text().splitlines())
    row["rotate"] = text
    write_text(MANIFEST, ",".join(row), ",".join(row.values()))


@pytest.mark.parametrize("degrees", [90, 180, 270, -90])
def test_the_model_gets_the_turned_picture_and_its_boxes(degrees):
    pictures = noise_frames(1)
    mask = np.zeros((36, 64), bool)
    mask[4:20, 10:30] = True
    rows, columns = np.nonzero(np.rot90(mask, degrees // 90))
    stored = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    common = {"id": "a", "box_unit": "pixels"}
    upright = {"video": film("up.mkv", 0, pictures), "boxes": [(0, "Bo", 10, 4, 30, 20)]}
    turned = {"video": film("side.mkv", degrees, pictures), "boxes": [(0, "Bo", *stored)], "rotate": degrees}
    caches = []
    for name, row in {"up": upright, "side": turned}.items():
        inputs = Inputs(recordings=[common | row])
        caches.append(extract(inputs, name))
        assert recording(**common, **row).annotations.boxes.tolist() == [(0, 0, 10, 4, 30, 20)]
    assert_same_arrays(*caches)
    assert [cache.recordings["a"].rotate for cache in caches] == [0, degrees % 360]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("tag", [0, 90])
def test_it_turns_what_a_player_shows(tag, mirrored):
    path = tagged("v.mp4", write_media("plain.mp4", noise_frames(0.3), codec="libx264"), tag, mirrored)
    shown = Image.fromarray(next(iter(LiveSource(path))).picture())
    source = LiveSource(path, rotate=90)
    expected = np.asarray(shown.rotate(-90, expand=True))
    assert source.picture == recording(video=path, rotate=90).picture == expected.shape[:2]
    np.testing.assert_array_equal(next(iter(source)).picture(), expected)


@pytest.mark.parametrize("text", ["45", "90.5", "left", "1", "450"])
def test_another_angle_is_refused(text):
    with pytest.raises(EgocacheError, match=rf"rotate.*{text}"):
        recording(video=film("v.mkv", 0), rotate=text)


def test_a_changed_rotate_reuses_no_feature_and_no_track(model, monkeypatch):
    monkeypatch.setenv("EGOCACHE_HOME", str(Path("home").absolute()))
    video = film("v.mkv", 180)

    def inputs(degrees):
        return Inputs(recordings=[{"video": video, "rotate": degrees}], boxes="detect", face_model=model)

    before = extract(inputs(0), "cache").recordings["v"].media_id
    after = extract(inputs(180), "cache")
    assert after.recordings["v"].media_id != before
    upright = Inputs(recordings=[{"id": "v", "video": film("up.mkv", 0)}], boxes="detect", face_model=model)
    fresh = extract(upright, "fresh")
    assert_same_arrays(after, fresh)
    assert after.recordings["v"].boxes_id == fresh.recordings["v"].boxes_id


def test_a_real_phone_s_video_without_its_tag(data, model):
    phone = data / "media" / "rotated_phone.mov"
    bare = tagged("bare.mov", phone, 0)
    assert better_rotate(recording(video=phone), model) is None
    assert [better_rotate(recording(video=bare, rotate=degrees), model) for degrees in (None, 270)] == [90, 90]
    turned = recording(video=bare, rotate=90)
    boxes = find_boxes(turned, model)
    assert boxes == find_boxes(recording(video=phone), model)
    write_boxes("b.csv", turned, boxes)
    read = recording(video=bare, rotate=90, boxes="b.csv", box_unit="pixels").annotations.boxes
    assert [row[2:] for row in read.tolist()] == [box[2:] for box in boxes]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_each_way_up_is_noticed_though_the_face_comes_late(model, degrees):
    chapters = [film("1.mkv", degrees, frames([None] * 12)), film("2.mkv", degrees)]
    assert better_rotate(recording(video=chapters), model) == (degrees or None)


def test_no_faces_or_faces_both_ways_up_prove_nothing(data, model):
    assert better_rotate(recording(video=data / "media" / "multistream_nasa.mp4"), model) is None
    assert better_rotate(recording(video=[film("1.mkv", 180), film("2.mkv", 0)]), model) is None


def test_extract_refuses_a_sideways_recording_unless_the_row_has_a_rotate(model, caplog):
    video = film("v.mkv", 90)
    rows = [{"id": f"at {degrees}", "video": video, "rotate": degrees} for degrees in (None, 90, 270)]
    done = egocache.extract(Inputs(recordings=rows, boxes="detect", face_model=model), LABELS, "cache")
    assert list(done.faults) == ["at None"]
    assert "sideways" in done.faults["at None"] and "Put 90 in" in done.faults["at None"]
    assert "with rotate 270 its faces are upside down, and with rotate 90" in caplog.text


def test_prepare_sets_rotate_and_finds_the_faces_again_when_it_changes(model, caplog):
    def boxes():
        return read_dataset(Inputs(manifest=MANIFEST)).recordings[0].annotations.boxes.tolist()

    film("raw/a.mkv", 270)
    assert egocache.prepare("raw", "study", face_model=model).recordings["a"]["rotate"] == "270"
    assert "sideways" in caplog.text
    upright = boxes()
    assert [row[2:] for row in upright] == [box[2:] for box in find_boxes(recording(video=film("up.mkv", 0)), model)]

    for text in ("0", ""):
        set_rotate(text)
        if text:
            with pytest.raises(EgocacheError, match="faces were found with rotate 270"):
                boxes()
        done = egocache.prepare("raw", "study", face_model=model)
        assert (done.faults, done.recordings["a"].get("rotate", "")) == ({}, text)
        assert len(boxes()) < len(upright)
    set_rotate("270")
    egocache.prepare("raw", "study", face_model=model)
    assert boxes() == upright


def test_prepare_says_in_what_share_of_frames_it_found_anyone(model, caplog):
    caplog.set_level(logging.INFO, "egocache")
    film("raw/often.mkv", 0, frames([40] * 20))
    film("raw/seldom.mkv", 0, frames([40] * 4 + [None] * 16))
    egocache.prepare("raw", "study", face_model=model)
    said = {record.levelname: record.message for record in caplog.records if "of the frames" in record.message}
    assert "often.mkv: a face was found in 100% of the frames looked at (12 of 12)" in said["INFO"]
    assert "seldom.mkv: a face was found in 25% of the frames looked at (3 of 12)" in said["WARNING"]
