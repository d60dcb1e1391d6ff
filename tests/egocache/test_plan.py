from fractions import Fraction

import pytest

from egocache import plan
from egocache.backbones.qwen.sizes import frame_grid
from egocache.plan import FramePair, Sound


def test_a_window_worked_by_hand():
    # t = 9.2 s: three completed blocks from 2 s, then the tail with the slots at 8, 8.5 and 9 s.
    completed = [
        [FramePair(4 * b, 4 * b + 1), FramePair(4 * b + 2, 4 * b + 3), Sound(10 * b, 10 * b + 10)] for b in (1, 2, 3)
    ]
    tail = [FramePair(16, 17), FramePair(18, 18), Sound(40, 46)]
    assert plan.window(46, 8, "ptr", True) == [segment for part in (*completed, tail) for segment in part]
    assert plan.window(12, 2, "commit", False) == [Sound(10, 11), Sound(11, 12)]


def test_the_slot_at_the_cutoff_is_not_yet_seen():
    assert [plan.recent_slots(n) for n in (1, 2, 3, 5, 6, 10)] == [(-1, 0), (-1, 0), (0, 1), (0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("refresh", ["ptr", "commit"])
@pytest.mark.parametrize("context", range(2, 13))
def test_a_window_is_all_the_past_that_fits_and_none_of_the_future(context, refresh):
    for cutoff in range(1, 150):
        window = plan.window(cutoff, context, refresh, True)
        steps = [step for part in window if isinstance(part, Sound) for step in range(part.start, part.stop)]
        slots = {slot for part in window if isinstance(part, FramePair) for slot in (part.first, part.second)}
        assert steps == list(range(steps[0], cutoff))
        assert steps[0] % 10 == 0
        assert len(steps) <= 5 * context
        assert steps[0] == 0 or len(steps) + 10 > 5 * context
        assert slots == {slot for slot in range(100) if 200 * steps[0] <= 500 * slot < 200 * cutoff}


def test_only_whole_steps_count():
    assert [plan.count_cutoffs(Fraction(ms, 1000)) for ms in (199, 200, 599, 600, 41_350)] == [0, 1, 2, 3, 206]


@pytest.mark.parametrize("picture", [(1080, 1920), (1920, 1080), (1440, 1920), (1408, 1408), (240, 320), (270, 481)])
@pytest.mark.parametrize("tokens", [144, 256, 768])
def test_the_grid_is_qwen_s(picture, tokens):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    # The nudge keeps floats off the exact edge that 16:9 lies on.
    height, width = smart_resize(*picture, 28, 128 * 28**2, tokens * 28**2 + 0.01)
    assert frame_grid(picture, tokens) == (height // 28, width // 28)
