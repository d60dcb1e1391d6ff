"""With no option repeated, `predict` and `live` hear and see what the run did, or else they refuse."""

import json

import av
import numpy as np
import pytest

import heads
from egocache import EgocacheError, Inputs
from heads.runs.folder import record_hashes
from tests.support.commands import extract, fit, run
from tests.support.media_files import noise_frames, write_media, write_text, write_wav
from tests.support.playing import QUIET, assert_same, forecasts, play, played, scores_of

RATE = 16_000
SPEECH = {"labels": [("me", 0.5, 1), ("you", 1.2, 1.6), ("me", 2, 2.6)], "wearer": "me"}
TRAINING = {"seeds": (0,), "lr": 3e-3, "batch_size": 4}


def sound(seed, channels=3):
    """Each channel has a loudness of its own."""
    noise = np.random.default_rng(seed).integers(-900, 900, (3 * RATE, channels), np.int16)
    return noise * np.array([1, 30, 6], np.int16)[:channels]


def write_tracks(path, samples):
    """Each column becomes a mono track."""
    with av.open(str(path), "w") as file:
        streams = [file.add_stream("pcm_s16le", RATE, layout="mono") for _ in samples.T]
        for start in range(0, len(samples), 1600):
            for stream, track in zip(streams, samples.T, strict=True):
                frame = av.AudioFrame.from_ndarray(track[None, start : start + 1600].copy(), "s16", "mono")
                frame.sample_rate, frame.pts = RATE, start
                file.mux(stream.encode(frame))
    return path


def write_boxes(boxes):
    return write_text("b.csv", "time,person,x1,y1,x2,y2", *(",".join(map(str, box)) for box in boxes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hearing")
    for seed, split in enumerate(("train", "test")):
        write_wav(folder / f"{split}.wav", sound(seed), RATE)
        write_tracks(folder / f"{split}.mkv", sound(seed, 2))
    write_wav(folder / "mono.wav", sound(1)[:, 1].copy(), RATE)
    write_wav(folder / "stereo.wav", sound(1, 2), RATE)
    return folder


def cache_of(folder, name, suffix="wav", streams=("audio",), test=None, **columns):
    rows = [
        SPEECH | {"id": split, "split": split, "audio": folder / f"{split}.{suffix}"} | columns
        for split in ("train", "test")
    ]
    rows[1] |= test or {}
    return extract(Inputs(recordings=rows), folder / name, streams=streams, context=2).path


@pytest.fixture(scope="module")
def second(folder):
    return cache_of(folder, "second", streams=("global", "audio"), channel=2)


@pytest.fixture(scope="module")
def third(folder):
    return cache_of(folder, "third", channel=3)


def predicted(fitted, media, **options):
    return forecasts(heads.predict(fitted, media, execution=QUIET, **options))


def assert_repeats(fitted, media):
    expected = scores_of(fitted, "test")
    assert_same(predicted(fitted, media), expected)
    assert_same(played(fitted.path, media), expected)


def refusal(fitted, media, *flags):
    """What both commands say, which must be the same."""
    results = [run("heads", command, fitted.path, media, *flags) for command in ("predict", "live")]
    assert [result.status for result in results] == [1, 1]
    (message,) = {result.err.splitlines()[-1] for result in results}
    return message


def as_of_an_earlier_release(fitted):
    record = json.loads((fitted.path / "run.json").read_text())
    del record["inputs"]
    (fitted.path / "run.json").write_text(json.dumps(record))
    record_hashes(fitted.path)
    return heads.open_run(fitted.path)


def test_a_manifest_s_channel_is_heard_again_unless_an_option_overrides_it(folder, second, narrow):
    fitted = fit(second, fusion="audio", **TRAINING)
    expected, media = scores_of(fitted, "test"), folder / "test.wav"
    assert_repeats(fitted, media)
    assert_repeats(fitted, folder / "mono.wav")
    assert_same(forecasts(heads.Live(fitted).add_sound(sound(1))), expected)
    assert_same(forecasts(heads.Live(fitted, channels=3).add_sound(sound(1).tobytes())), expected)
    for channel in (1, "mean"):
        other = predicted(fitted, media, channel=channel)
        assert np.abs(other[:5] - expected).max() > 1e-3
        assert_same(played(fitted.path, media, "--channel", channel), other)
    assert "give a whole number from 1, or mean" in refusal(fitted, media, "--channel", "left")
    assert "mute.mkv: has no sound, and " in refusal(fitted, write_media("mute.mkv", noise_frames(1)))
    assert_repeats(as_of_an_earlier_release(fitted), media)


def test_a_second_track_is_heard_again(folder, narrow):
    fitted = fit(cache_of(folder, "track", "mkv", track=2), fusion="audio", **TRAINING)
    media = folder / "test.mkv"
    assert_repeats(fitted, media)
    assert_repeats(fitted, write_wav("mono.wav", sound(1, 2)[:, 1].copy(), RATE))
    first = predicted(fitted, media, track=1)
    assert np.abs(first[:5] - scores_of(fitted, "test")).max() > 1e-3
    assert_same(played(fitted.path, media, "--track", 1), first)
    assert "heard audio track 2; choose with --track N" in refusal(fitted, folder / "stereo.wav")
    assert "has 2 audio tracks, so no track 3" in refusal(fitted, media, "--track", 3)
    assert "doesn't record which one it heard" in refusal(as_of_an_earlier_release(fitted), media)


@pytest.mark.parametrize("join", ["audio_from", "with_"])
def test_each_cache_s_streams_hear_that_cache_s_channel(folder, second, third, narrow, join):
    settings = heads.Settings(fusion="global+audio", **TRAINING)
    fitted = heads.fit(second, settings, execution=heads.Execution(device="cpu", progress=False), **{join: third})
    assert_repeats(fitted, folder / "test.wav")
    live = heads.Live(fitted)
    with pytest.raises(EgocacheError, match="the sound: has 1 channel, and the global stream"):
        live.add_sound(sound(1)[:, 0])
    assert_same(forecasts(live.add_sound(sound(1))), scores_of(fitted, "test"))
    assert "mono.wav: has 1 channel, and the global stream" in refusal(fitted, folder / "mono.wav")
    assert "heard channel 3; choose with --channel N or --channel mean" in refusal(fitted, folder / "stereo.wav")
    with pytest.raises(EgocacheError, match="would now hear channel 2 in place of channel 3"):
        heads.evaluate(fitted, second, **{join: second if join == "with_" else None})
    assert "OTHER INPUTS" not in str(heads.run_info(heads.evaluate(fitted, second, **{join: third}))["caveats"])
    assert "doesn't record which it heard" in refusal(as_of_an_earlier_release(fitted), folder / "test.wav")


def test_recordings_of_different_channels_leave_the_choice_to_the_user(folder, narrow):
    fitted = fit(cache_of(folder, "mixed", channel=1, test={"channel": 2}), fusion="audio", **TRAINING)
    assert "used channel 1 and channel 2; choose with --channel" in refusal(fitted, folder / "test.wav")
    assert_same(predicted(fitted, folder / "test.wav", channel=2), scores_of(fitted, "test"))
    assert_repeats(fitted, folder / "mono.wav")


def test_an_evaluation_on_another_channel_says_so_for_good(second, third, narrow):
    scored = heads.evaluate(fit(second, fusion="audio", **TRAINING), third)
    caveat = "OTHER INPUTS: audio hears channel 3, where the run heard channel 2."
    assert caveat in heads.run_info(scored.path)["caveats"]


def test_a_manifest_s_banner_is_cut_again_and_its_boxes_are_asked_for(narrow):
    rows = []
    for seed, split in enumerate(("train", "test")):
        media = write_media(f"{split}.mkv", noise_frames(3, seed, (36, 72)))
        rows.append(SPEECH | {"id": split, "split": split, "video": media, "banner": "easycom"})
    fitted = fit(extract(Inputs(recordings=rows), "cache", context=2), "run", "pooled", **TRAINING)
    assert_repeats(fitted, media)
    assert np.abs(np.array(played("run", media, "--no-cut-banner"))[:5] - scores_of(fitted, "test")).max() > 1e-4
    assert "choose with --cut-banner or --no-cut-banner" in refusal(as_of_an_earlier_release(fitted), media)

    boxes = [(time / 2, "you", 20, 5, 40, 30) for time in range(6)]
    boxed = extract(Inputs(recordings=[row | {"boxes": boxes} for row in rows]), "boxed", context=2)
    fitted = fit(boxed, "boxed-run", "pooled", **TRAINING)
    assert "had given boxes. Give the people's boxes with --boxes" in refusal(fitted, media)
    assert len(played(fitted.path, media, "--no-faces")) == 15
    assert_same(predicted(fitted, media, boxes=write_boxes(boxes)), scores_of(fitted, "test"))


def test_a_user_s_boxes_are_read_as_the_run_read_its_tracks(narrow):
    """The tracker gives its id 1 to a second person, over ten seconds after the first has left."""
    boxes = [(0.5, 1, 2, 4, 20, 30), (11.5, 1, 40, 4, 60, 30), (12, 1, 40, 4, 60, 30)]
    rows = []
    for seed, split in enumerate(("train", "test")):
        media = write_media(f"{split}.mkv", noise_frames(15, seed)[::10], [(0, np.tile(sound(seed)[:, 1], 5))], RATE)
        rows.append(SPEECH | {"id": split, "split": split, "video": media, "boxes": boxes, "boxes_by": "a tracker"})
    fitted = fit(
        extract(Inputs(recordings=rows), "cache", context=2), "run", "tracks", history=13, seeds=(0,), epochs=1
    )
    expected = scores_of(fitted, "test")
    assert_same(predicted(fitted, media, boxes=write_boxes(boxes)), expected)
    assert_same(forecasts(play(heads.Live(fitted, picture=(36, 64), boxes=True), media, boxes=boxes)), expected)
