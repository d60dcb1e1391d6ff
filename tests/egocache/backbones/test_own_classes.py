"""The user's class as an encoder with state: one instance for each recording, which hears every step once."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import egocache
from egocache import EgocacheError, LiveFeatures
from egocache.extraction import batching
from egocache.viewing.scene import Scene
from tests.support.commands import assert_same_arrays, extract, run, summary
from tests.support.live_rows import live_audio
from tests.support.media_files import noise_frames, write_media, write_text, write_wav
from tests.support.own_functions import own
from tests.support.paths import CHECKOUT

MINE = """import os
import numpy as np
import torch

class Total:
    total = 0
    def __call__(self, samples):
        self.total += abs(samples).mean()
        return np.array([self.total])

class Careless:
    '''It changes the array that it returned, and the one that it was given.'''
    def __init__(self):
        self.row = np.zeros(3)
    def __call__(self, samples):
        if os.path.exists("stop") and self.row[0] == 310:
            raise KeyboardInterrupt
        self.row += [1, len(samples) == 3200, abs(samples).mean()]
        samples[:] = 0
        return self.row

class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.state = torch.nn.GRUCell(3200, 4), None
    def forward(self, samples):
        self.state = self.cell(torch.from_numpy(samples), self.state)
        assert not self.state.requires_grad
        return self.state

def corners(frame):
    return frame[::12, ::16]
"""
TOTAL = {"audio_encoder": "mine.py:Total"}
CARELESS = {"audio_encoder": "mine.py:Careless"}
PLAIN = {"backbone": None, "frame_tokens": 144}


def sound(seconds, seed=0):
    random = np.random.default_rng(seed)
    steps = random.uniform(-1, 1, (round(5 * seconds), 3200)) * random.uniform(300, 9000, (round(5 * seconds), 1))
    return steps.astype(np.int16).ravel()


def totals(samples):
    return np.abs(samples / 32768).reshape(-1, 3200).mean(1).cumsum()


def manifest_of(**sounds):
    return write_text("m.csv", "audio", *(write_wav(f"{name}.wav", sounds[name], 16_000) for name in sounds))


@pytest.fixture(autouse=True)
def mine():
    Path("mine.py").write_text(MINE)


def test_each_recording_gets_a_new_instance_and_the_audit_agrees():
    sounds = {"a": sound(7), "b": sound(3.4, 1)}
    manifest = manifest_of(**sounds)
    flags = "--manifest", manifest, "--audio-encoder", "mine.py:Total"
    assert run("egocache", "extract", *flags).status == 0
    cache = egocache.open_cache("caches/m-Total")
    for name, samples in sounds.items():
        np.testing.assert_allclose(cache.recordings[name].read("audio")[:, 0], totals(samples), 1e-3)
    assert "passed all" in run("egocache", "audit", cache.path, *flags).out
    assert "made by the class mine.py:Total" in run("egocache", "audit", cache.path, *flags[:2]).err
    assert Scene(cache, cache.recordings["a"], None, None).reach(30).sound == range(30)


@pytest.mark.parametrize("name", ["Careless", "Recurrent"])
def test_the_future_the_batch_and_live_use_change_no_row(name):
    encoder = {"audio_encoder": f"mine.py:{name}"}
    samples = sound(7)
    manifest = manifest_of(a=samples, changed=np.r_[samples[: 13 * 3200], sound(4.4, 1)])
    cache = own(manifest, **encoder)
    rows, changed = (cache.recordings[each].read("audio") for each in ("a", "changed"))
    np.testing.assert_array_equal(rows[:13], changed[:13])
    assert (rows[13] != changed[13]).any()
    assert_same_arrays(own(manifest, "by-one", {"batch": 1}, **encoder), cache)
    live = LiveFeatures(cache.streams, rate=16_000, **encoder)
    for _ in range(2):
        np.testing.assert_array_equal(live_audio(cache, samples, live=live), rows)
        live.reset()


def test_a_stopped_extraction_a_lost_shard_and_shares_all_end_with_the_same_arrays():
    samples = sound(123)
    manifest = manifest_of(long=samples, short=sound(1, 1))
    whole = own(manifest, "whole", **CARELESS)
    steps = np.arange(1, 616)
    np.testing.assert_allclose(whole.recordings["long"].read("audio").T, [steps, steps, totals(samples)], 1e-3)
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        own(manifest, **CARELESS)
    Path("stop").unlink()
    shares = [summary(manifest, "cache", {"shard": (i, 2), "batch": 7}, **PLAIN, **CARELESS) for i in (0, 1)]
    assert [share.extracted for share in shares] == [315, 5]
    assert_same_arrays(egocache.open_cache("cache"), whole)
    Path("cache/recordings/long/features.zarr/audio/c/2/0").unlink()
    assert summary(manifest, "cache", {"batch": 7}, **PLAIN, **CARELESS).extracted == 15
    assert_same_arrays(egocache.open_cache("cache"), whole)


@pytest.mark.parametrize("other", [{}, {**PLAIN, "visual_encoder": "mine.py:corners"}], ids=["backbone", "visual"])
def test_it_runs_beside_other_models(other):
    samples = sound(3)
    write_media("v.mkv", noise_frames(3), [(0, samples)], 16_000)
    manifest = write_text("m.csv", "video", "v.mkv")
    both = extract(manifest, "both", **TOTAL, **other).recordings["v"]
    np.testing.assert_allclose(both.read("audio")[:, 0], totals(samples), 1e-3)
    alone = extract(manifest, "alone", **other).recordings["v"]
    np.testing.assert_array_equal(both.read("visual"), alone.read("visual"))


SHARING = {
    "a list of the class": "heard = []\n def __call__(self, x): self.heard.append(x.std()); return [sum(self.heard)]",
    "an array of the class": "total = np.zeros(1)\n def __call__(self, x): self.total += x.std(); return self.total",
    "a default argument": "def __call__(self, x, last=[0]): row = last[-1:]; last.append(x.std()); return row",
    "a global that is reset": "def __init__(self): SHARED.clear()\n"
    " def __call__(self, x): SHARED.append(x.std()); return [sum(SHARED)]",
    "unseeded weights": "def __init__(self): self.w = np.random.rand(4)\n def __call__(self, x): return self.w * x[0]",
    "only on real sound": "def __call__(self, x):\n  SHARED.extend(x[x == 29_999 / 32768])\n"
    "  return [len(SHARED) * (x == 29_999 / 32768).any()]",
}


@pytest.mark.parametrize("body", SHARING.values(), ids=SHARING)
def test_state_that_instances_share_is_refused_before_a_row_is_stored(body):
    Path("mine.py").write_text(f"import numpy as np\nSHARED = []\nclass Total:\n {body}\n")
    samples = sound(2)
    samples[4000] = 29_999
    with pytest.raises(EgocacheError, match="two instances gave different results for the same sound"):
        own(manifest_of(a=samples), **TOTAL)
    assert not list(Path().glob("cache/recordings/*/features.zarr/audio/c/*"))


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("pass", TOTAL, r"needs a method __call__\(self, samples\)"),
        ("def __init__(self, size): ...\n def __call__(self, x): ...", TOTAL, "is built with no arguments.*size"),
        (
            "n = 0\n def __call__(self, x): self.n += 1; return x[: self.n]",
            TOTAL,
            r"shape \[2\] for the sound before 0.4",
        ),
        ("n = 1.0\n def __call__(self, x): self.n *= 9; return [self.n]", TOTAL, "before 1.2 s, and a cache's float16"),
        (
            "def __call__(self, x): ...",
            TOTAL | {"audio_window": 2},
            "nothing to act on in mine.py:Total, which remembers",
        ),
        ("def __call__(self, x): ...", {"visual_encoder": "mine.py:Total"}, "a visual encoder must be a function"),
    ],
)
def test_a_class_that_cannot_work_is_told_why(body, options, message):
    Path("mine.py").write_text(f"class Total:\n {body}\n")
    with pytest.raises(EgocacheError, match=message):
        own(manifest_of(a=sound(2)), **options)


@pytest.mark.parametrize(("limit", "message"), [(3, "behaves differently"), (40, "now gives other rows for a")])
def test_a_class_that_changed_behind_its_source_is_refused(limit, message):
    """The fixed inputs are 26 steps long, so a later change shows only in the stored rows."""
    late = "self.n = getattr(self, 'n', 0) + 1\n        self.total += (self.n > LIMIT) * 5\n        return np.array"
    source = MINE.replace("return np.array", late, 1)
    Path("mine.py").write_text(f"{source}\nLIMIT = 999")
    manifest = manifest_of(a=np.r_[sound(10) // 100, sound(2)])
    own(manifest, **TOTAL)
    assert summary(manifest, "cache", **PLAIN, **TOTAL).extracted == 0
    Path("mine.py").write_text(f"{source}\nLIMIT = {limit}")
    with pytest.raises(EgocacheError, match=message):
        own(manifest, **TOTAL)


def test_a_batch_that_ran_out_of_memory_is_not_heard_twice(monkeypatch):
    def cramped(rows):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(batching, "PendingRows", cramped)
    with pytest.raises(EgocacheError, match="out of GPU memory; free the card, or lower --batch"):
        own(manifest_of(a=sound(7)), **TOTAL)


def test_the_manual_s_class_works():
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/models.md").read_text(), re.DOTALL)
    Path("mine.py").write_text("\n".join(blocks))
    samples = sound(2)
    rows = own(manifest_of(a=samples), **TOTAL).recordings["a"].read("audio")
    np.testing.assert_allclose(rows[:, 0], totals(samples), 1e-3)
