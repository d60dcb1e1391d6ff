"""`tiny` still gives the values that it gave when they were released. The stored file is never made again."""

import numpy as np
import pytest

from tests.support.commands import arrays, extract
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text
from tests.support.paths import RELEASED

STORED = RELEASED / "tiny-features.npz"
SETTINGS = {"ptr": {"context": 2}, "commit": {"refresh": "commit", "query": "Who?", "streams": ["global"]}}


def features(name):
    write_media("v.mkv", noise_frames(4.4))
    boxes = (f"{n / 4},{who},{x + n},{n / 2},{x + 21.5},30" for n in range(17) for who, x in (("ann", 0), ("bo", 47)))
    write_text("b.csv", "time,person,x1,y1,x2,y2", *boxes)
    manifest = write_text("m.csv", "video,audio,boxes", f"v.mkv,{noise_wav('a.wav', 4.4, 44_100)},b.csv")
    cache = extract(manifest, name, layers=2, **SETTINGS[name])
    return {f"{name} {array}": values for (_, array), values in arrays(cache).items()}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_same_files_give_the_released_arrays(name):
    stored, got = np.load(STORED), features(name)
    assert got.keys() == {key for key in stored if key.startswith(name)}
    for key, values in got.items():
        tolerance = 2e-3 if values.dtype == np.float16 else 1e-4  # another CPU rounds differently
        np.testing.assert_allclose(values.astype(float), stored[key], tolerance, tolerance, err_msg=key)
