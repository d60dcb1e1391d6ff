"""The two names of `gated`, and what a user is told about a path that is taken or is not a run."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import heads
from egocache import EgocacheError
from heads import Settings
from heads.studies.recipe import read_recipe
from tests.support.commands import fit
from tests.support.planted import talking, write_cache


def write_talks(path, seed=0):
    return write_cache(Path(path), {split: (split, *talking(seed, 20)) for split in ("train", "dev", "test")})


@pytest.mark.parametrize("name", ["gated", "adapter"])
def test_either_name_sets_and_clears_the_gate(name):
    plain, gated = Settings(fusion="sva"), Settings(fusion="sva", gated=True)
    assert Settings(fusion="sva", **{name: True}) == replace(plain, **{name: True}) == gated != plain
    assert replace(gated, **{name: False}) == plain
    assert asdict(gated)["adapter"] is True
    assert (getattr(replace(gated, epochs=1), name), getattr(plain, name)) == (True, False)


def test_a_gated_run_is_stored_under_the_older_name_and_is_the_same_run(narrow):
    first = fit(cache := write_talks("cache"), epochs=1, gated=True)
    stored = json.loads((first.path / "run.json").read_text())["settings"]
    assert (stored["adapter"], "gated" in stored, Settings(**stored)) == (True, False, first.settings)
    assert fit(cache, epochs=1, gated=True).path == first.path != fit(cache, epochs=1).path


@pytest.mark.parametrize(("default", "own"), [("gated", "adapter"), ("adapter", "gated")])
def test_a_recipe_takes_either_name(default, own):
    arms = f'[arms.A]\n[arms.B]\n{own} = false\n[arms."C {{{own}}}"]\n{own} = [false, true]'
    Path("r.toml").write_text(f'[defaults]\nfusion = "sva"\n{default} = true\n{arms}')
    found = {arm.name: arm.settings.gated for arm in read_recipe("r.toml", {}).arms}
    assert found == {"A": True, "B": False, "C False": False, "C True": True}
    assert all(arm.settings.gated for arm in read_recipe("r.toml", {own: True}).arms)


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
