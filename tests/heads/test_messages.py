"""What a user is told about a path that is taken or is not a run."""

import re
from pathlib import Path

import pytest

import heads
from egocache import EgocacheError
from tests.support.commands import fit
from tests.support.planted import talking, write_cache


def write_talks(path, seed=0):
    return write_cache(Path(path), {split: (split, *talking(seed, 20)) for split in ("train", "dev", "test")})


def test_a_refusal_to_overwrite_says_what_differs(narrow):
    fitted = fit(cache := write_talks("cache"), "run", "pooled", epochs=1)
    heads.evaluate(fitted, cache, "scored")
    for attempt, difference in [
        (lambda: fit(cache, "run", "pooled", epochs=2, gated=True), "epochs is 2, and was 1; gated is True, and was"),
        (lambda: fit(cache, "run", "audio", epochs=1), "fusion is 'audio', and was 'pooled'"),
        (lambda: fit(write_talks("other", 1), "run", "pooled", epochs=1), "their labels or their splits differ"),
        (lambda: heads.evaluate(fitted, cache, "run"), "only the new run comes from `heads eval`"),
        (lambda: heads.evaluate(fitted, cache, "scored", split="dev"), "split is 'dev', and was 'test'"),
    ]:
        with pytest.raises(EgocacheError, match=f"holds a different run .*{re.escape(difference)}.*another --out"):
            attempt()


def test_what_is_not_a_run_is_told_what_it_is():
    fit(write_talks("cache"), "runs/prior", "prior")
    Path("talk.mp4").touch()
    Path("empty").mkdir()
    for path, words in {
        "cache": "It is a cache",
        "talk.mp4": "It is a recording",
        "runs": "runs/prior in it is a run",
        "runs/prior/run.json": "its folder is a run",
        "empty": "It is a folder",
        "absent": "no such file or folder",
    }.items():
        with pytest.raises(EgocacheError, match=f"^{path}: is not a run.*{words}.*`heads fit` wrote"):
            heads.open_run(path)
