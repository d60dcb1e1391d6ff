"""Changing media from t onward leaves every row up to t bit-identical, and changes the next."""

import numpy as np
import pytest
from scipy.io import wavfile

from egocache import Inputs
from egocache.datasets.easycom.inventory import AUDIO, VIDEO
from tests.support.commands import arrays, extract
from tests.support.futures import first_change, record
from tests.support.media_files import write_wav


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return record(tmp_path_factory.mktemp("causality") / "original", context=4)


@pytest.mark.parametrize("cutoff", [1, 5, 10, 13, 21, 22, 24, 26, 27, 28, 29, 30])
def test_all_media_at_every_block_phase(original, tmp_path, cutoff):
    changes = first_change(
        original, record(tmp_path / "changed", ("sound", "picture", "boxes"), 200 * cutoff, context=4)
    )
    slot = -(-200 * cutoff // 500)
    # Row r is cutoff r + 1, so row `cutoff` is the next.
    assert (changes["global"], changes["audio"]) == (cutoff, cutoff)
    assert (changes["visual"], changes["person"], changes["pooled"]) == (slot, slot, 500 * slot // 200)


def test_a_frame_stamped_at_the_cutoff_belongs_to_the_next(original, tmp_path):
    changes = first_change(original, record(tmp_path / "changed", ("picture",), 3000, context=4))
    assert (changes["global"], changes["pooled"], changes["visual"], changes["audio"]) == (15, 15, 6, None)


def test_a_box_stamped_at_the_cutoff_belongs_to_the_next(original, tmp_path):
    changes = first_change(original, record(tmp_path / "changed", ("boxes",), 3000, context=4))
    assert (changes["pooled"], changes["person"], changes["global"], changes["visual"]) == (15, 6, None, None)


@pytest.mark.parametrize(
    "options", [{"refresh": "commit", "context": 3}, {"rate": 44_100}, {"dtype": "bfloat16", "context": 2}]
)
def test_other_settings_and_rates(tmp_path, options):
    kinds = (), ("sound", "picture")
    before, after = (record(tmp_path / str(len(each)), each, 4600, seconds=5, **options) for each in kinds)
    changes = first_change(before, after)
    assert (changes["global"], changes["audio"]) == (23, 23)


def test_state_crosses_a_file_boundary_but_not_a_redacted_gap(sample_copy, sample_cache, tmp_path):
    def minute(kind, number):
        return next((sample_copy / "Main" / kind / "Session_5").glob(f"{number:02d}-*"))

    def extracted(name):
        return arrays(extract(Inputs(dataset="easycom", root=sample_copy), tmp_path / name))

    before = arrays(sample_cache)
    joined, after_gap = (f"session-05_{minute(AUDIO, number).stem}" for number in (1, 4))
    write_wav(minute(AUDIO, 1), wavfile.read(minute(AUDIO, 1))[1][::-1])
    assert (extracted("first")[joined, "global"][30] != before[joined, "global"][30]).any()

    write_wav(minute(AUDIO, 2), wavfile.read(minute(AUDIO, 2))[1][::-1])
    minute(VIDEO, 2).write_bytes(minute(VIDEO, 1).read_bytes())
    after = extracted("second")
    assert (after[joined, "global"][-1] != before[joined, "global"][-1]).any()
    for array in sample_cache.recordings[after_gap].arrays:
        assert np.array_equal(after[after_gap, array], before[after_gap, array])
