"""`--with`, and a user's head and features on new media."""

import sys
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

import heads
from egocache import EgocacheError
from tests.support.commands import SMALL_FLAGS, extract, run
from tests.support.media_files import noise_frames, write_media, write_text, write_wav
from tests.support.own_heads import ON_CPU, Everything
from tests.support.planted import noise, speech_in_bins, write_cache

FUNCTIONS = """
import numpy as np

def level(samples):
    return np.array([1000 + 1000 * np.abs(samples[-3200:]).mean()])

def peak(samples):
    return np.array([samples.max(), samples.min()])

def corners(frame):
    return frame[:2, :3].astype(float)
"""


@pytest.fixture
def functions():
    Path("mine.py").write_text(FUNCTIONS)
    yield
    sys.modules.pop("mine", None)


def test_a_feature_of_one_number_helps_on_top_of_the_main_head(functions, narrow):
    """The sound is loud for one step just before the wearer speaks. The main cache holds only the other's noise."""
    random, lines = np.random.default_rng(0), []
    for split, steps in (("train", 400), ("test", 100)):
        speaks = random.random(steps) < 0.3
        sound = np.repeat(np.roll(speaks, -1), 3200) * random.integers(-9000, 9000, 3200 * steps) + 1
        write_wav(f"{split}.wav", sound.astype(np.int16), 16_000)
        write_text(f"{split}.csv", "speaker,start,end", *(f"me,{b / 5},{(b + 1) / 5}" for b in np.flatnonzero(speaks)))
        lines.append(f"{split}.wav,{split}.csv,me,{split}")
    manifest = write_text("m.csv", "audio,labels,wearer,split", *lines)
    extract(manifest, "deaf", backbone=None, audio_encoder=lambda samples: np.ones(3), frame_tokens=144)
    assert (
        run("egocache", "extract", "--manifest", manifest, "--audio-encoder", "mine.py:level", "--out", "level").status
        == 0
    )
    flags = "--features", "deaf", "--fusion", "audio", "--epochs", 20, "--lr", 0.01, "--device", "cpu"
    assert run("heads", "fit", *flags).status == run("heads", "fit", *flags, "--with", "level").status == 0
    alone, helped = (heads.open_run(f"runs/deaf-audio{end}") for end in ("", "-with-level"))
    assert alone.metrics["ap"]["wearer"][0] < 45 < 95 < helped.metrics["ap"]["wearer"][0]
    assert heads.evaluate(helped.path, "deaf", with_="level", execution=ON_CPU).predictions(0) == helped.predictions(0)
    assert (
        "--with added audio_2 to this run, and now adds nothing"
        in run("heads", "eval", helped.path, "--features", "deaf").err
    )
    assert (
        "its audio_2 stream is not the one"
        in run("heads", "eval", helped.path, "--features", "deaf", "--with", "deaf").err
    )


@pytest.fixture
def pair(tmp_path):
    """Two caches of the same recordings, with other values."""

    def cache(seed):
        random = np.random.default_rng(seed)
        turns = {"train": [0, 1, 2], "test": [1, 2, 0]}  # the same speech in both would be refused as a leak
        recordings = {split: (split, noise(random, 30), speech_in_bins(turns[split] * 10)) for split in turns}
        return write_cache(tmp_path / f"c{seed}", recordings)

    return cache(0), cache(1)


@pytest.mark.parametrize("fusion", ["global+audio", "tsva", "egospeak-gru", Everything])
def test_every_kind_of_head_reads_each_added_stream(pair, narrow, fusion):
    reads = ("global", "audio") if isinstance(fusion, type) else None
    fusion = type("Reading", (fusion,), {"reads": reads}) if reads else fusion
    fitted = heads.fit(pair[0], heads.Settings(fusion=fusion, epochs=1), with_=[pair[1], pair[0]])
    assert {f"{name}_{n}" for name in ("audio", "visual", "people") for n in (2, 3)} < fitted.streams.keys()
    swapped, blind = (
        heads.evaluate(fitted, pair[0], **options).predictions(0)
        for options in ({"with_": pair}, {"with_": pair[::-1], "counterfactual": "remove"})
    )
    assert heads.evaluate(fitted, pair[0], "again", with_=pair[::-1]).predictions(0) == fitted.predictions(0)
    assert swapped != fitted.predictions(0) != blind


def test_what_can_t_be_added_is_refused_and_what_is_ignored_is_noticed(pair, talks, caplog):
    class Deaf(Everything):
        reads = ("global",)

        def forward(self, batch):
            return super().forward({name: batch[name] for name in batch if name != "audio_2"})

    heads.fit(pair[0], heads.Settings(fusion=Deaf, epochs=1), with_=pair[1])
    assert [each for each in caplog.messages if "--with" in each] == [
        "test_added_caches.py:Deaf doesn't seem to use batch['audio_2'], which --with adds"
    ]
    for fusion, other, message in (("prior", pair[1], "reads no features"), ("audio", talks, "can't be joined")):
        with pytest.raises(EgocacheError, match=message):
            heads.fit(pair[0], heads.Settings(fusion=fusion), with_=other)


def test_predict_and_live_give_the_stored_scores_once_the_code_is_named(functions):
    sound = np.random.default_rng(0).integers(-9000, 9000, 48_000).astype(np.int16)
    write_wav("a.wav", sound, 16_000)
    video = write_media("v.mkv", frames := noise_frames(3))
    write_text("l.csv", "speaker,start,end", "me,0.4,1.2", "you,1.6,2.4")
    write_text("b.csv", "time,person,x1,y1,x2,y2", *(f"{slot / 2},you,{slot},2,30,20" for slot in (0, 1, 2, 4)))
    other = f"{write_media('w.mkv', noise_frames(3, seed=1))},{write_wav('b.wav', -sound, 16_000)}"
    rows = f"train,{other},l.csv,b.csv,me,train", f"test,{video},a.wav,l.csv,b.csv,me,test"
    manifest = write_text("m.csv", "id,video,audio,labels,boxes,wearer,split", *rows)
    for out, flags in {
        "main": (*SMALL_FLAGS, "--audio-encoder", "mine.py:peak"),
        "more": ("--audio-encoder", "mine.py:level", "--visual-encoder", "mine.py:corners"),
    }.items():
        result = run("egocache", "extract", "--manifest", manifest, *flags, "--out", out)
        assert result.status == 0, result.err
    code = {"fusion": Everything, "visual_encoder": "mine.py:corners"}
    code["audio_encoder"] = ["mine.py:level", "mine.py:peak"]
    fitted = heads.fit("main", heads.Settings(fusion=Everything, epochs=1, lr=1e-6), with_="more")
    stored = fitted.predictions(0).filter(pc.field("horizon") == 0.2)["p_wearer"].to_numpy()
    offline = heads.predict(fitted.path, video, audio="a.wav", boxes="b.csv", **code)
    live, decisions = heads.Live(fitted.path, picture=(36, 64), boxes=True, **code), []
    for ms, frame in frames:
        live.add_frame(frame, ms / 1000)
    for slot in (0, 1, 2, 4):
        live.add_boxes({"you": (slot, 2, 30, 20)}, slot / 2)
    for piece in np.array_split(sound, 7):
        decisions += live.add_sound(piece)
    for got in (offline, decisions):
        np.testing.assert_allclose([each.forecast[0, 1] for each in got[:-1]], stored, atol=2e-3)

    for given, message in (
        (["mine.py:peak"], "--audio-encoder"),
        (["mine.py:peak", "mine.py:corners"], "is not the code that made the audio stream"),
        (["mine.py:peak", "mine.py:level", "mine.py:corners"], "made none of this run's streams"),
    ):
        with pytest.raises(EgocacheError, match=message):
            heads.Live(fitted.path, **code | {"audio_encoder": given})
