import pytest

from egocache import FaceTracker
from egocache.faces.detector import FILE


@pytest.fixture(scope="session")
def model(data):
    pytest.importorskip("onnxruntime")
    return data / "models" / FILE


@pytest.fixture
def tracker(model):
    return FaceTracker(model)
