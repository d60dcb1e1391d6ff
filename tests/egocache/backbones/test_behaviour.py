"""A function is known by its source and by what it returns, and may remember nothing between calls."""

import json
import logging
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import egocache
import heads
from egocache import EgocacheError, Inputs, LiveFeatures, load_code
from egocache.backbones.function import behaviour_of
from egocache.store.behaviour import disagreement
from egocache.store.format import encode_json
from tests.support.commands import arrays, run, summary
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text, write_wav
from tests.support.own_functions import own
from tests.support.paths import RELEASED

MINE = """import os
import numpy as np
import torch
from tests.support.paths import CHECKOUT, RELEASED

CENTRE = False
torch.manual_seed(0)
LAYERS = [torch.nn.Linear(16, 16), torch.nn.Tanh()]
NET = torch.nn.Sequential(torch.nn.Linear(16, 16), *LAYERS)
NET[0].load_state_dict(torch.load("a.pt"))
SIGNS = np.load("signs.npy")

def feature(samples):
    from late import finish
    bands = np.log(np.abs(np.fft.rfft(samples[-3200:]))[:1600].reshape(16, -1).mean(1) + 1e-4) / 5
    row = NET(torch.tensor(bands, dtype=torch.float32)).detach().numpy() * SIGNS
    return finish(row - CENTRE * row.mean()) * float(os.environ.get("MY_GAIN", 1))
"""
NAME = "mine.py:feature"
LABELS = rttm_line("me", 0.4, 0.6), rttm_line("you", 1.2, 0.6)


def save_checkpoint(path, seed=1, step=0.0):
    torch.manual_seed(seed)
    state = torch.nn.Linear(16, 16).state_dict()
    torch.save({key: value * (1 + step * torch.randn(value.shape)) for key, value in state.items()}, path)


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))
    sys.modules.pop("late", None)


@pytest.fixture
def manifest(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)
    write_text("late.py", "def finish(row): return row")
    save_checkpoint("a.pt")
    save_checkpoint("b.pt", seed=2)
    np.save("signs.npy", np.ones(16))
    yield write_text("m.csv", "audio", noise_wav("a.wav", 2), noise_wav("b.wav", 1))
    sys.modules.pop("late", None)


EDITS = {
    "a retrained checkpoint": lambda _: save_checkpoint("a.pt", seed=3),
    "a little more training": lambda _: save_checkpoint("a.pt", step=0.005),
    "another checkpoint": lambda _: edit("mine.py", "a.pt", "b.pt"),
    "another seed": lambda _: edit("mine.py", "manual_seed(0)", "manual_seed(1)"),
    "another layer": lambda _: edit("mine.py", "NET = ", "LAYERS.append(torch.nn.ReLU())\nNET = "),
    "a flag": lambda _: edit("mine.py", "CENTRE = False", "CENTRE = True"),
    "flipped signs": lambda _: np.save("signs.npy", np.resize([1, -1], 16)),
    "the environment": lambda monkeypatch: monkeypatch.setenv("MY_GAIN", "1.01"),
    "a late import": lambda _: edit("late.py", "return row", "return row**3"),
}


@pytest.mark.parametrize("change", EDITS)
def test_an_edit_behind_the_source_is_refused_wherever_two_streams_would_be_one(manifest, monkeypatch, change):
    first = own(manifest, "first", {"shard": (0, 2)}, audio_encoder=NAME)
    finished = own(manifest, "finished", audio_encoder=NAME)
    before = arrays(finished)
    EDITS[change](monkeypatch)

    second = own(manifest, "second", {"shard": (1, 2)}, audio_encoder=NAME)
    then, now = first.streams["audio"], second.streams["audio"]
    assert then.id == now.id and list(then.differences(now)) == ["behaviour"]
    assert egocache.made_by(now, load_code(NAME)) and not egocache.made_by(then, load_code(NAME))
    for command in (
        ["extract", "--manifest", manifest, "--audio-encoder", NAME, "--out", "first", "--no-audit"],
        ["extract", "--manifest", manifest, "--audio-encoder", NAME, "--out", "finished", "--dry-run"],
        ["merge", "first", "second", "--out", "both"],
        ["audit", "finished", "--manifest", manifest, "--audio-encoder", NAME],
    ):
        result = run("egocache", *command)
        assert result.status == 1 and "its results for" in result.err, (command, result.err)
    with pytest.raises(EgocacheError, match="is not the code that made the audio stream"):
        LiveFeatures(finished.streams, audio_encoder=NAME)
    with pytest.raises(EgocacheError, match="holds other files or another cache"):
        egocache.copy(own(manifest, "second", audio_encoder=NAME).path, "finished")
    assert all(np.array_equal(values, before[key]) for key, values in arrays(finished).items())


def test_another_machine_s_rounding_changes_neither_the_id_nor_the_verdict(manifest):
    first = own(manifest, "first", {"shard": (0, 2)}, audio_encoder=NAME).streams["audio"]
    edit("late.py", "return row", "import numpy; return row + 1e-4 * row.std() * numpy.cos(1e6 * row)")
    second = own(manifest, "second", {"shard": (1, 2)}, audio_encoder=NAME).streams["audio"]
    assert first.behaviour != second.behaviour
    assert (first.id, first.differences(second)) == (second.id, {})
    assert not egocache.merge(["first", "second"], "both").unfinished()
    assert own(manifest, "first", audio_encoder=NAME).streams["audio"] == first


def test_a_large_feature_hides_no_change_in_a_small_one_nor_a_wide_result_in_one_value():
    def recorded(gain, size):
        return behaviour_of(load_code(lambda x: np.r_[9000.0, gain * x.std(), np.resize(x[:7], size)]), None)

    for size in (0, 1000):
        assert disagreement(recorded(1, size), recorded(1.00001, size)) is None
        assert "differ by" in disagreement(recorded(1, size), recorded(1.2, size))


def test_a_change_that_only_real_media_shows_is_found_in_the_stored_rows():
    gain = [1]

    def hears_hum(samples):
        return [gain[0] * (0.4 < np.median(samples) < 0.6), 1]

    def sees_grey(frame):
        return [[[gain[0] * (frame.std() < 1 and frame.mean() > 50), 1]]]

    frames = [(500 * slot, np.full((36, 64, 3), 90, np.uint8)) for slot in range(7)]
    manifest = write_text("m.csv", "video", write_media("v.mkv", frames, [(0, np.full(48_000, 16_000, "i2"))], 16_000))
    caches = {
        "audio": {"audio_encoder": hears_hum},
        "visual": {"visual_encoder": sees_grey, "streams": ["visual"]},
        "people": {"visual_encoder": sees_grey, "streams": ["people"]},
    }
    for name in (*caches, *caches):
        own(manifest, name, **caches[name])
    gain[0] = 2
    Path("audio/cache.json").unlink()
    for name, settings in [*caches.items(), ("visual", caches["people"])]:
        with pytest.raises(EgocacheError, match="now gives other rows for v than those that it holds"):
            own(manifest, name, **settings)


def test_a_visual_function_is_known_across_sizes_of_picture_or_at_the_one_that_it_takes():
    gain = [1]

    def colours(frame):
        return gain[0] * frame.mean((0, 1))[None, None]

    def fussy(frame):
        return gain[0] * frame.reshape(36, 64, 3)[:2, :2]

    wide = write_text("wide.csv", "video", write_media("wide.mkv", noise_frames(1)))
    tall = write_text("tall.csv", "video", write_media("tall.mkv", noise_frames(1, size=(48, 32))))
    first = own(wide, "wide", visual_encoder=colours, streams=["visual"]).streams["visual"]
    assert first.differences(own(tall, "tall", visual_encoder=colours).streams["visual"]) == {}
    stream = own(wide, "fussy", visual_encoder=fussy).streams["visual"]
    assert egocache.made_by(stream, load_code(fussy))
    gain[0] = 0.5
    assert not egocache.made_by(stream, load_code(fussy))
    with pytest.raises(EgocacheError, match="behaves differently"):
        own(wide, "wide", visual_encoder=colours, streams=["people"])


STATES = {
    "the last call": "row = [level - S.get('last', 0)]; S['last'] = level",
    "a running mean": "S['mean'] = 0.99 * S.get('mean', 0) + 0.01 * level; row = [level - S['mean']]",
    "the peak so far": "S['peak'] = max(S.get('peak', 1e-9), level); row = [level / S['peak']]",
    "after many calls": "S['n'] = S.get('n', 0) + 1; row = [level + (S['n'] > 150)]",
    "only on real rows": "real = 0.4 < np.median(x) < 0.6; S['n'] = S.get('n', 0) + real; row = [real * S['n']]",
}


@pytest.mark.parametrize("state", STATES)
def test_a_function_that_remembers_is_refused_without_the_audit_and_none_of_its_rows_is_kept(state):
    write_text(
        "bad.py", "import numpy as np", "S = {}", "def f(x):", f"    level = x.std(); {STATES[state]}; return row"
    )
    manifest = write_text("m.csv", "audio", write_wav("a.wav", np.full(16_000 * 40, 16_000, np.int16), 16_000))
    result = run(
        "egocache", "extract", "--manifest", manifest, "--audio-encoder", "bad.py:f", "--no-audit", "--out", "c"
    )
    assert result.status == 1 and "remember nothing between calls" in result.err, result.err
    assert not list(Path().glob("c/recordings/*/features.zarr/audio/c"))


def test_a_study_extracts_and_fits_again_after_retraining_and_returns_to_the_first_cache(manifest, standard_fonts):
    rows = []
    for seed, split in enumerate(("train", "test")):
        sound = np.random.default_rng(seed).integers(-3000, 3000, 64_000, np.int16)
        rows.append(f"{write_wav(f'{split}.wav', sound, 16_000)},{write_text(f'{split}.rttm', *LABELS)},me,{split}")
    inputs = Inputs(manifest=write_text("s.csv", "audio,labels,wearer,split", *rows))
    write_text("s.toml", "[arms.A]", 'fusion = "audio"', f'audio_encoder = "{NAME}"', "epochs = 1", "seeds = [0]")
    options = {"allow_code": True, "execution": heads.Execution(device="cpu", progress=False)}
    first = heads.run_study("s.toml", inputs, **options)
    (cache,) = Path("caches").iterdir()

    save_checkpoint("a.pt", seed=3)
    with pytest.raises(EgocacheError, match="was not made by that function as it is now"):
        heads.run_study("s.toml", features=cache, **options)
    second = heads.run_study("s.toml", inputs, **options)
    assert second.tasks[0][:2] == (f"{cache}-2", "extract audio")
    assert second.runs["A"].predictions(0)["p_wearer"] != first.runs["A"].predictions(0)["p_wearer"]

    save_checkpoint("a.pt")
    again = heads.run_study("s.toml", inputs, dry_run=True, **options)
    assert [task[:2] for task in again.tasks] == [(str(cache), "has audio"), ("A", "is fitted")]


@pytest.mark.parametrize(
    "damage", [{"picture": [10**6, 1]}, {"results": {}}, {"results": {"silence": ["1"]}}, {"results": {"a": [0] * 999}}]
)
def test_a_damaged_record_is_refused(manifest, damage):
    stream = own(manifest, audio_encoder=NAME).streams["audio"]
    with pytest.raises(EgocacheError, match="record of what its function returned is damaged"):
        replace(stream, behaviour=stream.behaviour | damage)
    index = json.loads(Path("cache/cache.json").read_text())
    index["streams"]["audio"]["behaviour"] |= damage
    del index["checksum"]
    Path("cache/cache.json").write_bytes(encode_json(index))
    with pytest.raises(EgocacheError, match=r"cache.json: is damaged"):
        egocache.open_cache("cache")


BOTH = {"audio_encoder": "mine.py:level", "visual_encoder": "mine.py:colours"}


@pytest.fixture
def released():
    shutil.copytree(RELEASED / "function-before-format-3", ".", dirs_exist_ok=True)
    shutil.copy("mine.py.txt", "mine.py")
    return egocache.open_cache("cache")


def test_an_earlier_release_s_cache_takes_the_named_function_with_a_notice(released, caplog):
    assert not egocache.verify("cache") and not released.streams["audio"].causality_checked
    assert "NOT CHECKED" in run("egocache", "info", "cache").out
    longer = write_text("more.csv", "video", "v.mkv", write_media("w.mkv", noise_frames(1)))
    with caplog.at_level(logging.WARNING):
        assert own(longer, **BOTH).streams == released.streams
        assert caplog.text.count("is taken to be the same function") == 2
        caplog.clear()
        LiveFeatures(released.streams, **BOTH)
        assert "mine.py:level is taken to be the same function" in caplog.text
        egocache.merge(["cache", shutil.copytree("cache", "twin")], "both")
        assert "only their hash shows that one function did" in caplog.text
    fresh = own("m.csv", "fresh", **BOTH).streams["audio"]
    assert fresh.causality_checked and list(released.streams["audio"].differences(fresh)) == ["unrecorded"]

    edit("mine.py", "GAIN = 2", "GAIN = 3")
    with pytest.raises(EgocacheError, match="now gives other rows for v"):
        own("m.csv", audio_encoder="mine.py:level")


def test_format_3_still_knows_its_function(released):
    stored = egocache.open_cache(shutil.copytree(RELEASED / "cache-format-3/cache", "third"))
    assert json.loads(Path("third/cache.json").read_text())["format_version"] == 3
    assert not egocache.verify("third")
    assert all(np.array_equal(values, arrays(released)[key]) for key, values in arrays(stored).items())
    assert summary("m.csv", "third", backbone=None, frame_tokens=144, **BOTH).extracted == 0
    fresh = own("m.csv", "fresh", **BOTH).streams
    assert [stream.differences(fresh[name]) for name, stream in stored.streams.items()] == [{}, {}, {}]
