from importlib.util import find_spec

import pytest

from tests.support.headsets import read_clip


@pytest.fixture(scope="module")
def clips(data):
    """Every test that makes labels takes these. Importing silero_vad would set PyTorch to one thread."""
    if not find_spec("silero_vad"):
        pytest.skip("needs silero-vad, from the `labels` extra")
    return [read_clip(path) for path in sorted((data / "ami" / "headsets").glob("*.flac"))]
