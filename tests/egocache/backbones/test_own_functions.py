"""The user's functions as encoders: what they are handed, what is refused, and that a cache never runs them."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile

import egocache
from egocache import EgocacheError, Execution, Inputs, LiveFeatures, LiveSource, Settings
from egocache.store.format import encode_json
from tests.support.commands import arrays, assert_same_arrays, extract, run, summary
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text, write_wav
from tests.support.own_functions import own
from tests.support.paths import CHECKOUT

MINE = """import numpy as np
open("imported", "a").close()

def ends(samples):
    assert samples.dtype == np.float32 and samples.ndim == 1
    row = np.array([len(samples), samples[0], samples[-1], np.abs(samples).mean()])
    samples[:] = 0
    return row

def corners(frame):
    assert frame.dtype == np.uint8
    grid = frame[::12, ::16].copy()
    frame[:] = 0
    return grid
"""
BOTH = {"audio_encoder": "mine.py:ends", "visual_encoder": "mine.py:corners"}
FLAGS = ("--audio-encoder", "mine.py:ends", "--visual-encoder", "mine.py:corners")
SOUND = np.random.default_rng(0).integers(-3000, 3000, 48_000, np.int16)


@pytest.fixture
def manifest():
    Path("mine.py").write_text(MINE)
    write_media("v.mkv", noise_frames(3), [(0, SOUND)], 16_000)
    write_text("boxes.csv", "time,person,x1,y1,x2,y2", *(f"{k / 2},Bo,16,12,48,24" for k in range(6)))
    return write_text("m.csv", "video,boxes", "v.mkv,boxes.csv")


def test_a_function_gets_exactly_its_window_or_frame_even_if_it_overwrites_them(manifest):
    assert run("egocache", "extract", "--manifest", manifest, *FLAGS).status == 0
    recording = egocache.open_cache("caches/m-ends-corners").recordings["v"]
    windows = [SOUND[max(0, n - 5) * 3200 : n * 3200] / 32768 for n in range(1, 16)]
    expected = [[len(each), each[0], each[-1], np.abs(each).mean()] for each in windows]
    np.testing.assert_allclose(recording.read("audio"), expected, 1e-3)
    grids = np.array([frame[::12, ::16] for _, frame in noise_frames(3)[::10]])
    np.testing.assert_array_equal(recording.read("visual"), grids)
    np.testing.assert_allclose(recording.read("person")[:, 0], grids[:, 1, 1:3].mean(1), 1e-3)

    info = run("egocache", "info", "caches/m-ends-corners").out
    assert re.search("function  mine.py:ends, whose source has the SHA-256 [0-9a-f]{16}", info)
    assert "the function repeated its results" in info and "stock" not in info
    assert not egocache.verify("caches/m-ends-corners")
    assert "passed all" in run("egocache", "audit", "caches/m-ends-corners", "--manifest", manifest, *FLAGS).out


def test_changing_the_future_changes_no_earlier_row(manifest):
    frames = noise_frames(3)[:32] + noise_frames(3, seed=1)[32:]
    Path("other").mkdir()
    write_media("other/v.mkv", frames, [(0, np.r_[SOUND[:25_600], SOUND[25_600:] // 2])], 16_000)
    changed = write_text("other/m.csv", "video,boxes", "v.mkv,../boxes.csv")
    before, after = (own(each, f"cache{n}", **BOTH).recordings["v"] for n, each in enumerate((manifest, changed)))
    for array, kept in {"audio": 8, "pooled": 10, "visual": 4, "person": 4}.items():
        np.testing.assert_array_equal(before.read(array)[:kept], after.read(array)[:kept])
        assert (before.read(array)[kept] != after.read(array)[kept]).any()


def test_live_rows_equal_the_cache_s(manifest):
    cache, source = own(manifest, **BOTH), LiveSource("v.mkv")
    live, cutoffs = LiveFeatures(cache.streams, rate=source.rate, picture=source.picture, **BOTH), []
    for piece in source:
        if piece.picture:
            live.add_frame(piece.picture, piece.time)
        elif piece.sound is not None:
            cutoffs += live.add_sound(piece.sound, piece.time)
    for array in ("audio", "visual"):
        rows = [each.rows[array] for each in cutoffs if array in each.rows]
        np.testing.assert_array_equal(rows, cache.recordings["v"].read(array))


def test_the_id_follows_the_source_and_no_path_is_stored(manifest, tmp_path):
    first = own(manifest, "first", audio_encoder=f"{tmp_path}/mine.py:ends").streams["audio"]
    assert first.backbone == "mine.py:ends"
    assert not any(str(tmp_path) in path.read_text() for path in Path("first").rglob("*.json"))
    Path("my_features.py").write_text(MINE.replace("::12", "::6"))
    assert own(manifest, "module", audio_encoder="my_features:ends").streams["audio"].id == first.id
    function = __import__("my_features").ends
    assert own(manifest, "object", audio_encoder=function).streams["audio"].id == first.id
    Path("mine.py").write_text(MINE.replace("mean()", "max()"))
    assert own(manifest, "edited", audio_encoder="mine.py:ends").streams["audio"].id != first.id
    with pytest.raises(EgocacheError, match=r"was made by mine.py:ends, and this is other code"):
        own(manifest, "first", audio_encoder="mine.py:ends")


def test_only_the_user_s_own_option_imports_code(manifest):
    cache = own(manifest, **BOTH)
    Path("imported").unlink()
    Settings(**BOTH)
    for command in (["info", "cache"], ["verify", "cache"], ["copy", "cache", "copy"]):
        assert run("egocache", *command).status == 0
    refusal = run("egocache", "audit", "cache", "--manifest", manifest).err
    assert "made by the function mine.py:ends" in refusal and "give --audio-encoder FILE:NAME" in refusal
    with pytest.raises(EgocacheError, match="give --visual-encoder FILE:NAME"):
        LiveFeatures({"people": cache.streams["people"]})
    for forged in ({"encoder": "whisper"}, {"encoder": "hf"}):
        index = json.loads(Path("cache/cache.json").read_text())
        index["streams"]["audio"]["settings"] |= forged
        index["streams"]["audio"]["source"] = "mine.py:ends"
        del index["checksum"]
        Path("cache/cache.json").write_bytes(encode_json(index))
        assert run("egocache", "audit", "cache", "--manifest", manifest).status == 1
    assert not Path("imported").exists()

    Path("mine.py").write_text(MINE.replace("mean()", "max()"))
    with pytest.raises(EgocacheError, match=r"--audio-encoder mine.py:ends: is not the code that made the audio"):
        egocache.settings_for(cache.streams, **BOTH)
    with pytest.raises(EgocacheError, match="so leave the option out"):
        egocache.settings_for({"visual": cache.streams["visual"]}, **BOTH)


def test_grids_may_differ_by_recording_and_a_stream_is_added_without_the_code(manifest):
    write_media("tall.mkv", noise_frames(1, size=(400, 480)), [(0, SOUND[:16_000])], 16_000)
    both = write_text("both.csv", "video", "v.mkv", "tall.mkv")
    before = arrays(own(both, visual_encoder="mine.py:corners"))
    assert (before["v", "visual"].shape, before["tall", "visual"].shape) == ((6, 3, 4, 3), (2, 34, 30, 3))
    Path("mine.py").unlink()
    after = arrays(own(both, audio_encoder=lambda samples: samples[-3:]))
    assert all(np.array_equal(after[key], before[key]) for key in before) and ("tall", "audio") in after
    assert not egocache.verify("cache")

    record = json.loads((path := Path("cache/recordings/v/recording.json")).read_text())
    record["streams"]["visual"]["grid"] = [10**6, 10**6]
    path.write_bytes(encode_json({key: value for key, value in record.items() if key != "checksum"}))
    with pytest.raises(EgocacheError, match="the number of tokens a frame is 1000000000000, outside the limits"):
        egocache.open_cache("cache")


def test_a_stopped_extraction_resumes_and_shares_join():
    def loudness(samples):
        assert np.count_nonzero(samples) > 0.99 * len(samples)  # a resumed run must not pad a window with silence
        if Path("stop").exists() and samples.max() > 0.9:
            raise KeyboardInterrupt
        return torch.from_numpy(samples).abs().mean()[None]

    rate, sound = wavfile.read(noise_wav("long.wav", 64))
    sound[-8000] = 32_000
    manifest = write_text("m.csv", "audio", write_wav("long.wav", sound, rate), noise_wav("short.wav", 1))
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        own(manifest, audio_encoder=loudness)
    Path("stop").unlink()
    settings = {"backbone": None, "frame_tokens": 144, "audio_encoder": loudness}
    assert [summary(manifest, "cache", {"shard": (i, 2)}, **settings).extracted for i in (0, 1)] == [20, 5]
    assert_same_arrays(egocache.open_cache("cache"), own(manifest, "whole", audio_encoder=loudness))
    with pytest.raises(EgocacheError, match="can't be sent to several devices"):
        own(manifest, "two", {"devices": ["cpu", "cpu"]}, audio_encoder=loudness)


@pytest.mark.slow
def test_workers_load_the_function_and_send_back_its_traceback(manifest):
    failing = "    if not samples.any(): raise OSError('no pitch here')\n    row ="
    Path("mine.py").write_text(MINE.replace("    row =", failing))
    both = write_text("both.csv", "audio", noise_wav("a.wav", 1), write_wav("b.wav", np.zeros(48_000, np.int16)))
    with pytest.raises(RuntimeError, match=r'(?s)mine.py", line 6, in ends.*OSError: no pitch here'):
        own(both, "cache", {"devices": ["cpu", "cpu"]}, audio_encoder="mine.py:ends")
    alone = own(write_text("one.csv", "audio", "a.wav"), "alone", audio_encoder="mine.py:ends")
    got, expected = (each.recordings["a"].read("audio") for each in (egocache.open_cache("cache"), alone))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("kind", ["OSError", "ValueError", "EgocacheError", "MediaError", "torch.OutOfMemoryError"])
@pytest.mark.parametrize("when", ["True", "len(x) == 6400"])
def test_an_exception_in_the_function_keeps_its_traceback(manifest, kind, when):
    imports = "import torch; from egocache.recordings import EgocacheError, MediaError"
    write_text("bad.py", imports, "def f(x):", f"    if {when}: raise {kind}('mine')", "    return [1.0]")
    with pytest.raises(Exception) as caught:
        run("egocache", "extract", "--manifest", manifest, "--audio-encoder", "bad.py:f")
    assert re.search(r"bad.py:3: \w+Error", str(caught.getrepr(style="long")))


@pytest.mark.parametrize(
    ("flag", "body", "message"),
    [
        ("audio", "x.mean()", r"gave the shape \[\] for a test second of noise, and must give one vector"),
        ("audio", "x[::400]", r"gave the shape \[8\] for a test window of 0.2 s.* and \[40\]"),
        ("audio", "x[: 1 + (len(x) == 9600)]", r"v: bad.py:f gave the shape \[2\] for the sound before 0.6 s"),
        ("audio", "[np.nan if len(x) == 6400 else 0]", "v: bad.py:f gave NaN or infinity for the sound before 0.4 s$"),
        ("audio", "[1e5]", "gave 100000 for the sound before 0.2 s, and a cache's float16 holds at most 65,504"),
        ("audio", "np.zeros(20_000)", "at most 16,384 numbers in a vector"),
        ("audio", "None", "returned None, and must return an array of real numbers"),
        ("audio", "np.fft.rfft(x)[:3]", "returned an array of complex64"),
        ("audio", "[1, [2, 3]]", r"returned \[1, \[2, 3\]\]"),
        ("audio", "np.random.rand(2)", "two different results for the same input"),
        ("visual", "x.mean((0, 1))", r"must give a grid, \[rows, columns, width\]"),
        ("visual", "np.zeros((300, 300, 1))", "65,536 vectors in a grid"),
    ],
)
def test_a_result_that_cannot_be_stored_is_refused(manifest, flag, body, message):
    write_text("bad.py", "import numpy as np", f"def f(x): return {body}")
    result = run("egocache", "extract", "--manifest", manifest, f"--{flag}-encoder", "bad.py:f")
    assert result.status == 1 and re.search(message, result.err), result.err


def test_silence_small_values_and_a_width_that_follows_the_picture_are_explained(manifest, caplog):
    silent = write_text("silent.csv", "video", write_media("mute.mkv", noise_frames(1, size=(48, 48))), "v.mkv")
    with pytest.raises(EgocacheError, match=r"mute: .* which is digital silence"):
        own(silent, "a", audio_encoder=lambda x: [0 if x.any() else -np.inf])
    with pytest.raises(EgocacheError, match="but the width must not"):
        own(silent, "b", visual_encoder=lambda frame: frame[None, None, :, 0, 0])
    with caplog.at_level(logging.WARNING):
        own(manifest, "c", audio_encoder=lambda x: [1e-7])
    assert caplog.text.count("keeps few digits of such small values") == 1


def test_a_shape_that_changed_behind_the_hash_is_refused(manifest):
    def sized(frame):
        return np.ones(np.loadtxt("shape.txt", int))

    write_text("shape.txt", "2 2 3")
    cache = own(manifest, visual_encoder=sized)
    for shape, message in (("2 1 3", "another number of values"), ("2 3 2", "other rows"), ("4 1 3", "other rows")):
        write_text("shape.txt", shape)
        with pytest.raises(EgocacheError, match=message):
            own(manifest, visual_encoder=sized)
    write_text("shape.txt", "2 3 2")
    with pytest.raises(EgocacheError, match="was made with other width"):
        LiveFeatures(cache.streams, picture=(36, 64), visual_encoder=sized)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"audio_encoder": "loudness"}, r"choose from mimi, wav2vec2, .*hf:NAME, FILE.py:CLASS, FILE.py:FUNCTION"),
        ({"audio_encoder": "mine.py:ends", "weights": "."}, "--weights has nothing to act on in mine.py:ends"),
        ({"visual_encoder": "mine.py:corners", "frame_tokens": 8}, "--frame-tokens has nothing to act on in mine.py"),
        ({"backbone": "mine.py:ends"}, "--backbone mine.py:ends: choose from"),
    ],
)
def test_options_that_make_no_sense_are_refused(manifest, settings, message):
    with pytest.raises(EgocacheError, match=message):
        egocache.extract(Inputs(manifest=manifest), Settings(**settings), execution=Execution(progress=False))


def test_a_function_takes_a_backbone_s_place_for_its_streams(manifest):
    cache = extract(manifest, "cache", visual_encoder="mine.py:corners")
    assert [stream.backbone for stream in cache.streams.values()] == ["tiny", "tiny", *["mine.py:corners"] * 2]
    again = egocache.settings_for(cache.streams, visual_encoder="mine.py:corners")
    assert [list(each.streams) for each in again] == [["global", "audio"], ["visual", "people"]]


def test_the_manual_s_functions_work(manifest):
    page = (CHECKOUT / "docs/models.md").read_text()
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    recording = own(manifest, audio_encoder="mine.py:loudness", visual_encoder="mine.py:colours").recordings["v"]
    assert (recording.shape("audio"), recording.shape("visual")) == ((15, 1), (6, 1, 2, 3))
