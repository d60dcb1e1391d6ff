"""Which frames are looked at, and the ids that real faces get as they and the camera move."""

from fractions import Fraction

import numpy as np
import pytest

from egocache import EgocacheError
from egocache.faces.detector import Detector
from egocache.faces.tracks import MAX_FOLLOWED, Tracks
from tests.support.face_scenes import Scene, follow, overlap, path, score, through_a_lens
from tests.support.media_files import grey
from tests.support.tracking import show


def looks(tracker, times):
    """The times that are looked at. No other frame's picture may be asked for."""
    asked = []
    frames = [(lambda time=time: asked.append(time) or grey(0, (8, 8)), time) for time in times]
    tracker.reset()
    assert follow(tracker, frames) == [(time, {}) for time in asked]
    return asked


def ids(tracks):
    return {id for _, boxes in tracks for id in boxes}


@pytest.mark.parametrize("rate", [5, 10, 20, 24, 25, Fraction(30_000, 1001), 30, 60])
def test_at_a_steady_rate_each_slot_s_own_frame_is_looked_at(tracker, rate):
    times = [n / Fraction(rate) for n in range(int(10 * rate))]
    chosen = looks(tracker, times)
    assert {max(time for time in times if time <= slot / 2) for slot in range(20)} <= set(chosen)
    assert len(chosen) <= 61
    assert looks(tracker, map(float, times)) == list(map(float, chosen))


def test_with_an_unsteady_clock_every_slot_gets_a_fresh_look_and_later_times_change_none(tracker):
    times = np.random.default_rng(0).uniform(0.005, 0.05, 1000).cumsum()
    chosen, slots = np.array(looks(tracker, times)), np.arange(0.5, times[-1], 0.5)
    assert (slots - chosen[chosen.searchsorted(slots, "right") - 1]).max() <= 0.25
    assert len(chosen) < 8 * times[-1]
    assert looks(tracker, [*times[:200], *times[200:400] + 0.07])[: (chosen < times[200]).sum()] == [
        time for time in chosen if time < times[200]
    ]


def test_frames_out_of_order_are_passed_over_unless_the_clock_starts_again(tracker):
    assert looks(tracker, [-0.5, 0, 0, 1, 0.5, 3, 0.5, 1]) == [0, 1, 3, 0.5, 1]


def test_people_keep_their_ids_when_they_cross(data, tracker):
    people = [(0, 70, path((0, -180, 0), (3, 180, 0))), (2, 70, path((0, 180, 5), (3, -180, 5)))]
    counts = score(scene := Scene(data, 3, people), tracks := follow(tracker, scene.frames()))
    assert (counts["found"], counts["faces"], counts["switches"], ids(tracks)) == (11, 11, 0, {1, 2})


def test_someone_who_leaves_and_soon_returns_keeps_their_id(data, tracker):
    scene = Scene(data, 4.1, [(1, 70, path((0, 150, 0), (1.5, 380, 0), (2.5, 380, 0), (4, 150, 0)))])
    tracks = follow(tracker, scene.frames())
    assert (dict(tracks)[2.0], ids(tracks[:1]), ids(tracks[-1:]), ids(tracks)) == ({}, {1}, {1}, {1})


def test_a_head_turn_that_puts_everyone_in_their_neighbour_s_place_swaps_no_id(data, tracker):
    people = [(number, 70, path((0, x, 0))) for number, x in enumerate((-170, 0, 170, 340))]
    camera = path((0.5, 0, 0), (0.83, 340, 20), (1.6, 340, 20), (2, 0, 0))
    counts = score(scene := Scene(data, 3, people, camera), tracks := follow(tracker, scene.frames()))
    assert (counts["found"], counts["faces"], counts["switches"], counts["handovers"]) == (16, 16, 0, 0)
    assert ids(tracks) == {1, 2, 3, 4}


def test_changing_the_future_changes_no_box_and_a_reset_forgets_everyone(data, tracker):
    stays, turns = path((0, -100, 0), (2, 100, 0)), path((0, 0, 0), (2, 90, 0))
    frames = Scene(data, 2, [(0, 70, stays)], turns).frames()
    other = Scene(data, 2, [(1, 60, path((0, -200, 0))), (0, 70, path((0, 150, 50)))]).frames()
    changed = follow(tracker, frames[:30] + other[30:])
    tracker.reset()
    whole = follow(tracker, frames)
    assert changed[:6] == whole[:6] and changed[6][0] == 1 and changed[6] != whole[6]
    assert ids(changed) >= {1, 2} and ids(whole) == {1}


def test_a_near_face_s_track_does_not_live_on_over_a_dark_border(data, model, tracker):
    camera = path((0, 0, 0))
    near, empty = (
        through_a_lens(Scene(data, 1, people, camera).picture(0), 150) for people in ([(1, 210, camera)], [])
    )
    (phantom,), _ = Detector(model)(empty)
    assert phantom[3] - phantom[1] > len(empty) / 2
    tracks = follow(tracker, [(picture, number / 2) for number, picture in enumerate([near, near, empty, empty, near])])
    assert [list(boxes) for _, boxes in tracks] == [[1], [1], [], [], [1]]


@pytest.mark.parametrize("light", [1, 0.2])
@pytest.mark.parametrize("x", [-230, 0, 200])
def test_a_large_face_is_kept_at_the_picture_s_edge_and_in_dim_light(data, tracker, x, light):
    scene = Scene(data, 1, [(1, 240, path((0, x, 0)))])
    (box,) = tracker.add_frame(np.uint8(scene.picture(0) * light), 0).values()
    assert overlap(np.array(box), scene.faces(0)[0][0]) > 0.5


def test_a_large_picture_and_a_change_of_size_give_boxes_in_the_first_frame_s_pixels(data, tracker):
    scene = Scene(data, 1, [(1, 90, path((0, 120, -40)))])
    picture, (face, _) = scene.picture(0), scene.faces(0)[0]
    first = tracker.add_frame(picture.repeat(3, 0).repeat(3, 1), 0)
    np.testing.assert_allclose(first[1], 3 * face, atol=24)
    np.testing.assert_allclose(tracker.add_frame(picture, 0.5)[1], first[1], atol=3)


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (33, 17)])
def test_any_size_of_picture_will_do(tracker, size):
    assert [tracker.add_frame(grey(90, size), time) for time in (0, 1)] == [{}, {}]


@pytest.mark.parametrize(
    ("picture", "time", "cause"),
    [
        (grey(0) / 255, 0, "a frame is float64"),
        (grey(0)[..., 0], 0, r"uint8 \(36, 64\), and not"),
        (grey(0).transpose(2, 0, 1), 0, r"\(3, 36, 64\), and not"),
        (grey(0)[:0], 0, r"\(0, 64, 3\), and not"),
        (grey(0), float("nan"), "nan is not a time"),
    ],
)
def test_a_bad_frame_is_refused(tracker, picture, time, cause):
    with pytest.raises(EgocacheError, match=cause):
        tracker.add_frame(picture, time)


@pytest.mark.parametrize("seconds_each", [3, 0.6, 0.2])
def test_each_stranger_gets_an_id_of_their_own_and_few_are_remembered(seconds_each):
    tracks, holders = Tracks(), {}
    for time in np.arange(0, 120, min(seconds_each, 1)):
        stranger = (time + 0.01) // seconds_each
        (id,) = show(tracks, time, [stranger])
        assert holders.setdefault(id, stranger) == stranger
        assert len(tracks._tracks) <= MAX_FOLLOWED
    assert len(holders) == round(120 / seconds_each)


def test_in_a_crowd_the_largest_faces_are_followed_and_none_is_dropped_at_once():
    tracks, sizes = Tracks(), np.arange(20, 40)
    assert sorted(show(tracks, 0, range(20), sizes).values()) == list(range(20 - MAX_FOLLOWED, 20))
    assert show(tracks, 1, range(50, 70), sizes) == {}
    assert list(show(tracks, 1.2, range(50, 70), sizes)) == list(range(MAX_FOLLOWED + 1, 2 * MAX_FOLLOWED + 1))


def test_an_unsure_face_continues_a_track_and_starts_none():
    tracks = Tracks()
    assert [show(tracks, time, [0], score=score) for time, score in enumerate([0.65, 0.9, 0.65])] == [{}, *[{1: 0}] * 2]
