"""YuNet's file, and our reading of its outputs."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from egocache import EgocacheError, FaceTracker
from egocache.faces.detector import FILE, Detector
from tests.support.face_scenes import reference_pictures
from tests.support.paths import CHECKOUT

# Corners and scores from FaceDetectorYN of OpenCV 5.1.0, printed by `bench_faces.py DATA opencv`.
OPENCV = [
    [
        [356.227, 90.028, 521.308, 315.528, 0.941],
        [153.718, 215.411, 212.942, 284.546, 0.933],
        [87.718, 63.474, 113.427, 95.749, 0.877],
    ],
    [[16.376, 48.169, 127.453, 197.165, 0.929]],
]


def test_the_faces_are_those_that_opencv_finds(data, model, capfd):
    detector = Detector(model)
    for picture, expected in zip(reference_pictures(data), map(np.array, OPENCV), strict=True):
        corners, scores = detector(picture)
        np.testing.assert_allclose(corners, expected[:, :4], atol=0.1)
        np.testing.assert_allclose(scores, expected[:, 4], atol=0.002)
    assert capfd.readouterr().err == ""  # onnxruntime complains there of shapes that differ from the file's


def test_the_model_comes_from_a_pinned_revision_of_the_hub(data, model):
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(model)) as download:
        assert len(FaceTracker().add_frame(reference_pictures(data)[0], 0)) == 3
    revision = "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
    download.assert_called_once_with("opencv/face_detection_yunet", FILE, revision=revision)


def test_a_refusal_by_the_hub_names_the_way_round(model):
    refusal = OSError("Forbidden")
    refusal.response = SimpleNamespace(status_code=403, headers={})
    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=refusal),
        pytest.raises(EgocacheError, match=r"(?s)face_detection_yunet: can't download .*403.*--face-model FILE$"),
    ):
        FaceTracker()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda good: good[:100_000] + bytes([good[100_000] ^ 1]) + good[100_001:], "is damaged"),
        (lambda good: good[:-1], "is damaged"),
        (lambda good: good + b"\n", "is damaged"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:8f\nsize 232589\n", "is a Git LFS pointer"),
    ],
)
def test_any_other_file_is_refused_wherever_it_is_from(model, spoil, cause):
    Path("wrong.onnx").write_bytes(spoil(model.read_bytes()))
    for given in ("wrong.onnx", None):
        with (
            mock.patch("huggingface_hub.hf_hub_download", return_value="wrong.onnx"),
            pytest.raises(EgocacheError, match=rf"wrong\.onnx: {cause}.*SHA-256"),
        ):
            FaceTracker(given)


@pytest.mark.parametrize("path", ["absent.onnx", "."])
def test_a_path_that_is_no_file_is_named(model, path):
    with pytest.raises(EgocacheError, match=f"^{path}: can't be read as the face model"):
        FaceTracker(path)


def test_without_onnxruntime_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(EgocacheError, match=r"egocache\[faces\]"):
        FaceTracker()


def test_importing_loads_no_runtime():
    code = "import sys, egocache.faces.offline; print(*sys.modules)"
    checkout = CHECKOUT
    imported = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=checkout).split()
    assert not {"torch", "onnxruntime"} & set(imported)
