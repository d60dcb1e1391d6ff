"""Plays media to a live head, and reads the scores to compare it with."""

import json

import numpy as np
import pyarrow.compute as pc

import heads
from egocache import LiveSource
from tests.support.commands import run

QUIET = heads.Execution(progress=False)


def scores_of(fitted, recording):
    """[cutoffs, horizons, classes], for the cutoffs that have every horizon."""
    table = fitted.predictions(0).filter(pc.field("recording") == recording)
    scores = np.column_stack([table[f"p_{name}"] for name in ("background", "wearer", "others")])
    return scores[: 10 * (table["horizon"].to_numpy() == 2).sum()].reshape(-1, 10, 3)


def forecasts(decisions):
    return np.stack([decision.forecast for decision in decisions])


def assert_same(got, expected):
    np.testing.assert_allclose(np.array(got)[: len(expected)], expected, atol=2e-5)


def played(*arguments):
    result = run("heads", "live", *arguments, "--speed", 0)
    assert result.status == 0, result.err
    return [json.loads(line)["forecast"] for line in result.out.splitlines()]


def play(live, media, start=0, until=99, boxes=(), skip=False, channel=None):
    decisions = []
    for time, person, *corners in boxes:
        live.add_boxes({person: corners}, start + time)
    for piece in (piece for piece in LiveSource(media, channel=channel) if piece.time < until):
        if piece.picture:
            live.add_frame(piece.picture, start + piece.time)
        elif piece.sound is not None:
            decisions += live.add_sound(piece.sound, start + piece.time, skip=skip)
    return decisions
