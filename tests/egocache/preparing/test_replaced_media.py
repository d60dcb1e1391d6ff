"""Nothing that was made from a video outlives it, unless the user has edited it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import egocache
from egocache import EgocacheError, Inputs
from tests.support.face_films import LABELS, frames
from tests.support.media_files import write_media

VIDEO, BOXES = Path("raw/a.avi"), Path("study/boxes/a.csv")


@pytest.fixture
def model(data, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("EGOCACHE_HOME", str(Path("home").absolute()))
    VIDEO.parent.mkdir()
    film([40] * 40)
    return data / "models" / "face_detection_yunet_2023mar.onnx"


def film(lefts):
    """Uncompressed, so that the file's size doesn't depend on what it shows."""
    return write_media(VIDEO, frames(lefts), codec="rawvideo", pixel_format="bgr24")


def move_the_face_in_place():
    """Only the frame at 0.5 s changes. It lies in no piece that a quick look at the file would sample."""
    before, stat = VIDEO.read_bytes(), VIDEO.stat()
    film([*[40] * 5, 100, *[40] * 34])
    os.utime(VIDEO, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = np.flatnonzero(np.frombuffer(before, np.uint8) != np.frombuffer(VIDEO.read_bytes(), np.uint8))
    assert 2**16 < changed[0] < changed[-1] < stat.st_size // 4


def rightmost():
    return np.loadtxt(BOXES, delimiter=",", skiprows=1)[:, 2].max()


def test_our_own_boxes_are_made_again(model):
    egocache.prepare("raw", "study", face_model=model)
    assert rightmost() < 70
    move_the_face_in_place()
    assert egocache.prepare("raw", "study", face_model=model).faults == {}
    assert rightmost() > 100


def test_without_the_option_that_made_them_they_go_and_the_fault_names_it(model):
    egocache.prepare("raw", "study", face_model=model)
    move_the_face_in_place()
    for _ in range(2):
        assert "--faces" in egocache.prepare("raw", "study").faults["a"]
    with pytest.raises(EgocacheError, match="no such file"):
        egocache.extract(Inputs(manifest="study/manifest.csv"), LABELS, "cache")
    assert egocache.prepare("raw", "study", face_model=model).faults == {}


def test_an_edited_file_is_a_fault_and_is_never_lost(model):
    egocache.prepare("raw", "study", face_model=model)
    BOXES.write_text(edited := BOXES.read_text() + "3.9,7,1,1,30,30\n")
    assert egocache.prepare("raw", "study", face_model=model).faults == {}
    move_the_face_in_place()
    assert "you have edited it" in egocache.prepare("raw", "study", face_model=model).faults["a"]
    assert BOXES.read_text() == edited


def test_a_file_of_an_earlier_release_is_a_fault_and_is_never_lost(model):
    """Its note has no hash of the whole media, and none of the file."""
    egocache.prepare("raw", "study", face_model=model)
    note = json.loads(Path("study/.prepared.json").read_text())
    made = note["made"]["boxes/a.csv"]
    del made["media_hashes"], made["sha256"]
    made["fingerprint"] = "0123456789abcdef"
    Path("study/.prepared.json").write_text(json.dumps(note))
    assert "no hash was noted" in egocache.prepare("raw", "study", face_model=model).faults["a"]
    move_the_face_in_place()
    assert "you may have edited it" in egocache.prepare("raw", "study", face_model=model).faults["a"]
    assert rightmost() < 70
    BOXES.unlink()
    assert egocache.prepare("raw", "study", face_model=model).faults == {}
    assert rightmost() > 100


def test_media_that_is_only_copied_keeps_its_boxes(model):
    egocache.prepare("raw", "study", face_model=model)
    content, written = VIDEO.read_bytes(), BOXES.stat().st_mtime_ns
    VIDEO.unlink()
    VIDEO.write_bytes(content)
    assert egocache.prepare("raw", "study", face_model=model).faults == {}
    assert BOXES.stat().st_mtime_ns == written


@pytest.mark.parametrize("second_cache", ["cache", "another"])
def test_detected_boxes_are_found_again(model, second_cache):
    def rightmost_in(cache):
        egocache.extract(Inputs(recordings=[{"video": VIDEO}], boxes="detect", face_model=model), LABELS, cache)
        return egocache.open_cache(cache).recordings["a"].boxes()["x1"].max()

    assert rightmost_in("cache") < 70
    move_the_face_in_place()
    assert rightmost_in(second_cache) > 100
