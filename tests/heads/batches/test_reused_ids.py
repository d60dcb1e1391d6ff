"""Two people who follow one another are never one person to a head, in a cache or live."""

import numpy as np
import pytest

import heads
from egocache import Inputs
from egocache.datasets.people import number_tracks
from egocache.faces.tracks import Tracks
from egocache.recordings import Box
from egocache.store.pooling import sightings
from heads.batches.people import People, with_reuse_undone
from heads.labels.timelines import SIGHTING
from tests.support.commands import extract, fit
from tests.support.media_files import grey, noise_frames, write_media, write_text
from tests.support.playing import assert_same, forecasts, play, scores_of
from tests.support.tracking import show

LEFT, RIGHT = (2, 4, 20, 30), (40, 4, 60, 30)
SECONDS = 16


def tracked(places_at, seconds):
    """Boxes from the real tracker. Each box's x1 is the place of its person, and its y1 is the tracker's id."""
    tracks, boxes = Tracks(), []
    for time in np.arange(6 * seconds) / 6:
        places = places_at(time)
        found = show(tracks, time, places, np.full(len(places), 20))
        boxes += [Box(round(time * 1e6), str(id), places[index], id, 1e6, 1e6) for id, index in found.items()]
    return boxes


def strangers(time):
    """Eight new faces every second, so that the tracker runs out of room."""
    return [8 * int(time) + place for place in range(8)]


def glimpses(time):
    """Someone whom the slots show only at first and at last. In between they are seen only too early for a slot."""
    return [1] if time < 1 or time > 25 or round(6 * time) % 3 == 1 else []


@pytest.mark.parametrize("places_at", [lambda time: [time // 3], strangers, glimpses])
def test_a_head_finds_in_a_cache_exactly_the_tracks_that_live_use_gets(places_at):
    stored = number_tracks(tracked(places_at, 40), "faces")
    columns = sightings(stored.boxes, (2**20, 2**20), 200)
    seen = np.rec.fromarrays([columns[name] for name in SIGHTING.names], SIGHTING).view(np.ndarray)
    people = with_reuse_undone(People.sorted(seen, np.zeros((1, 2), int)))
    places, ids = (people.boxes[edge] * 2**20 for edge in ("x1", "y1"))
    assert len(set(zip(people.track, ids, strict=True))) == len(set(people.track)) == len(set(ids)) > 1
    assert len(set(zip(ids, places, strict=True))) == len(set(ids))
    assert stored.tracks < len(set(ids)) or places_at is glimpses


def test_an_hour_of_short_tracks_takes_few_columns():
    boxes = [Box(number * 600_000, str(number), *LEFT) for number in range(6000)]
    assert number_tracks(boxes, "faces").tracks == 17


def test_later_boxes_change_no_earlier_track_s_number():
    random = np.random.default_rng(0)
    boxes = [Box(second * 10**6, str(second // 4 + random.integers(3)), *LEFT) for second in range(100)]
    whole = number_tracks(boxes, "faces").boxes
    for count in (20, 50, 77):
        np.testing.assert_array_equal(number_tracks(boxes[:count], "faces").boxes, whole[:count])


def boxes_of(first, second):
    """Someone is on the left for a second. Over ten seconds later, someone is on the right."""
    return [(time, first, *LEFT) for time in (0, 0.5, 1)] + [(time, second, *RIGHT) for time in (11.5, 12, 12.5, 13)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    row = {"labels": [("me", 1, 4), ("you", 6, 9), ("me", 11, 13)], "wearer": "me", "split": "test"}
    frames = noise_frames(SECONDS)[::10]
    sound = np.random.default_rng(0).integers(-3000, 3000, 16_000 * SECONDS, np.int16)
    video = write_media(folder / "test.mkv", frames, [(0, sound)], 16_000)
    other = write_media(folder / "train.mkv", [(ms, grey(ms // 100)) for ms, _ in frames], [(0, -sound)], 16_000)
    rows = [
        row | {"id": "train", "video": other, "boxes": boxes_of("1", "2"), "boxes_by": "a tracker", "split": "train"},
        row | {"id": "reused", "video": video, "boxes": boxes_of("1", "1"), "boxes_by": "a tracker"},
        row | {"id": "two people", "video": video, "boxes": boxes_of("a", "b")},
        row | {"id": "one person", "video": video, "boxes": boxes_of("a", "a")},
    ]
    return extract(Inputs(recordings=rows), folder / "cache", context=2)


OWN_HEAD = """
import torch, heads

class Lanes(heads.Head):
    reads, history = ("person",), 13

    def __init__(self, shapes):
        super().__init__()
        self.out = torch.nn.Linear(8, 30)

    def forward(self, batch):
        return self.out(batch["person_valid"].float().sum(1)).view(-1, 10, 3)
"""


@pytest.mark.parametrize(
    ("fusion", "options"),
    [("tracks", {"history": 13}), ("tracks", {"history": 13, "recurrent": True}), ("lanes.py:Lanes", {})],
)
def test_a_reused_id_scores_as_two_people_and_a_labelled_person_stays_one(cache, narrow, fusion, options):
    write_text("lanes.py", OWN_HEAD)
    fitted = fit(cache, "run", fusion, seeds=(0,), epochs=1, **options)
    reused, two, one = (scores_of(fitted, name) for name in ("reused", "two people", "one person"))
    assert_same(reused, two)
    assert_same(one[:57], two[:57])  # until the second appearance
    assert np.abs(one - two).max() > 2e-4


def test_live_use_of_a_tracker_s_ids_gives_the_scores_of_the_cache(cache, narrow):
    fitted = fit(cache, "run", "tracks", seeds=(0,), epochs=1, history=13)
    live = heads.Live(fitted, picture=(36, 64), boxes=True)
    decisions = play(live, cache.path.with_name("test.mkv"), boxes=boxes_of(1, 1))
    assert_same(forecasts(decisions), scores_of(fitted, "reused"))
