"""`predict` and `live` turn a sideways camera's picture as the run's recordings were turned."""

import numpy as np
import pytest

import heads
from egocache import EgocacheError, Inputs
from tests.support.commands import extract, fit
from tests.support.media_files import noise_frames, write_media
from tests.support.playing import QUIET, assert_same, forecasts, played, scores_of

SOUND = np.random.default_rng(0).integers(-9000, 9000, 3 * 48_000, np.int16)


def fit_on(name, train, test):
    row = {"labels": [("me", 0.5, 1), ("you", 1.4, 2), ("me", 2.3, 2.8)], "wearer": "me"}
    rows = []
    for split, degrees, sound in (("train", train, -SOUND), ("test", test, SOUND)):
        video = write_media(f"{split}.mkv", noise_frames(3), [(0, sound)])
        rows.append(row | {"split": split, "video": video, "rotate": degrees})
    return fit(extract(Inputs(recordings=rows), f"{name}-cache"), name, "sva", lr=3e-3)


def test_the_run_s_rotate_is_the_default_and_mixed_ones_need_a_choice(narrow, caplog):
    fitted = fit_on("run", 90, 90)
    expected = scores_of(fitted, "test")
    assert_same(forecasts(heads.predict(fitted, "test.mkv", execution=QUIET)), expected)
    assert "turned by 90 degrees" in caplog.text
    assert_same(played("run", "test.mkv"), expected)
    unturned = forecasts(heads.predict(fitted, "test.mkv", rotate=0, execution=QUIET))
    assert np.abs(unturned[: len(expected)] - expected).max() > 1e-4
    assert_same(played("run", "test.mkv", "--rotate", "0"), unturned)
    with pytest.raises(EgocacheError, match="--rotate is 45"):
        heads.predict(fitted, "test.mkv", rotate=45)

    mixed = fit_on("mixed", None, 270)
    with pytest.raises(EgocacheError, match="turned by 0 and 270 degrees; choose with --rotate"):
        heads.predict(mixed, "test.mkv")
    assert_same(played("mixed", "test.mkv", "--rotate", "270"), scores_of(mixed, "test"))
