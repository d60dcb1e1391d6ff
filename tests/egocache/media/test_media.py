import itertools
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from scipy import signal

from egocache.bench.files import write_easycom_like
from egocache.datasets import Inputs, read_dataset
from egocache.media.audio import read_sound
from egocache.media.probe import probe_audio
from egocache.media.resample import CausalResampler
from egocache.media.video import resize
from tests.support.commands import extract, summary
from tests.support.media_files import grey, noise_frames, noise_wav, write_media, write_text, write_wav
from tests.support.slots import slots_of

RATES = [8000, 11_025, 22_050, 32_000, 44_100, 48_000, 96_000]


def sound_of(path, channel=None, blocks=1, first=0):
    return np.concatenate(
        [each for each, _ in itertools.islice(read_sound([probe_audio(path)], channel, first), blocks)]
    )


@pytest.mark.parametrize("rate", RATES)
def test_resampling_is_a_pure_delay_of_4_ms(rate):
    resample, tone = CausalResampler(rate), np.sin(2 * np.pi * 997 * np.arange(3 * rate) / rate).astype(np.float32)
    got = np.concatenate([resample(second) for second in tone.reshape(3, -1)])
    assert np.abs(got - np.sin(2 * np.pi * 997 * (np.arange(48_000) / 16_000 - 0.004)))[200:].max() < 2e-3


@pytest.mark.parametrize("rate", RATES)
def test_resampling_uses_no_later_input(rate):
    impulse = np.zeros(rate, np.float32)
    impulse[rate // 5] = 1
    assert np.flatnonzero(CausalResampler(rate)(impulse))[0] in (3200, 3201)


@pytest.mark.parametrize("rate", RATES)
def test_resampling_in_pieces_equals_scipy_s_on_the_whole(rate):
    samples, resample = np.random.default_rng(0).normal(size=rate).astype(np.float32), CausalResampler(rate)
    up, down = Fraction(16_000, rate).as_integer_ratio()
    taps, edge = 2 * round(0.004 * rate * up) + 1, 0.95 * min(rate, 16_000) / 2
    expected = signal.upfirdn(up * signal.firwin(taps, edge, window=("kaiser", 8.6), fs=rate * up), samples, up, down)
    got = np.concatenate([resample(piece) for piece in np.split(samples, [down, rate // 5])])
    np.testing.assert_allclose(got, expected[:16_000], 1e-7, 1e-12)


def test_resampling_does_not_alias():
    tone = np.sin(2 * np.pi * 8500 * np.arange(48_000) / 48_000).astype(np.float32)
    assert np.abs(CausalResampler(48_000)(tone)[200:]).max() < 1e-3


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("u1", 2**7, 128), ("i2", 2**15, 0), ("i4", 2**31, 0), ("f4", 1, 0)]
)
def test_16_khz_passes_untouched_in_every_sample_format(dtype, scale, zero):
    values = np.random.default_rng(0).integers(-128, 128, (32_000, 3)) / 128
    path = write_wav("a.wav", (values * scale + zero).astype(dtype), 16_000)
    assert np.array_equal(sound_of(path, channel=2), values[:, 1])
    np.testing.assert_allclose(sound_of(path), values.mean(1), atol=1e-7)


def test_starting_later_gives_the_same_samples():
    path = noise_wav("a.wav", 8, 44_100)
    assert np.array_equal(sound_of(path, blocks=2, first=2), sound_of(path, blocks=4)[64_000:])


def test_a_hole_in_the_sound_is_silence_and_invalid():
    loud = np.full(48_000, 9000, np.int16)
    write_media("a.mkv", sounds=[(0, loud), (3 * 48_000, loud)])
    recording = extract(write_text("m.csv", "audio", "a.mkv"), "cache").recordings["a"]
    # [t - 1, t) lies within the hole from 1 to 3 s for t from 2 to 3 s.
    assert recording.read("time")[~recording.read("audio_valid")].tolist() == [2.0, 2.2, 2.4, 2.6, 2.8, 3.0]
    assert not recording.read("audio")[9:15].any()


def test_a_slot_shows_the_latest_frame_that_is_at_most_a_second_old():
    path = write_media("v.mkv", [(ms, grey(level)) for level, ms in enumerate([0, 499, 501, 1000, 2600, 2990, 3001])])
    assert [frame if frame is None else frame[0, 0, 0] for frame in slots_of(path, 10)] == [
        0,
        1,
        3,
        3,
        3,
        None,
        5,
        6,
        6,
        None,
    ]


@pytest.mark.parametrize("first", [0, 9])
def test_skipping_unwanted_frames_gives_what_decoding_all_gives(tmp_path, first):
    write_easycom_like(tmp_path, 1 / 3, height=108)
    (recording,) = read_dataset(Inputs(dataset="easycom", root=tmp_path)).recordings
    with av.open(recording.video[0].path) as file:
        frames = list(file.decode(video=0))
    assert sum(frame.pict_type == av.video.frame.PictureType.B for frame in frames) > len(frames) / 4
    got = slots_of(recording.video[0].path, 40 - first, (frames[0].height, frames[0].width), first)
    assert np.array_equal(got, [frame.to_ndarray(format="rgb24") for frame in frames[10 * first :: 10]])


def test_resizing_is_antialiased_bicubic():
    picture = noise_frames(0.05, size=(1080, 1920))[0][1]
    expected = np.asarray(Image.fromarray(picture).resize((448, 252), Image.Resampling.BICUBIC))
    assert np.abs(resize(picture, (252, 448)).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_a_rotated_video_comes_out_upright(degrees):
    picture = grey(0)
    picture[:18, :32] = 255
    path = write_media("v.mp4", [(ms, picture) for ms in range(0, 500, 50)], codec="libx264", rotation=degrees)
    upright = np.asarray(Image.fromarray(picture).rotate(degrees, expand=True))
    assert np.abs(slots_of(path, 1, upright.shape[:2])[0].astype(int) - upright).mean() < 3


def test_tags_that_are_not_utf_8_do_not_matter():
    with av.open("a.flac", "w") as file:
        file.metadata["title"] = "caf#"
        stream = file.add_stream("flac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.ones((1, 16_000), np.int16), "s16", "mono")
        frame.sample_rate = 16_000
        file.mux([*stream.encode(frame), *stream.encode()])
    path = Path("a.flac")
    path.write_bytes(path.read_bytes().replace(b"caf#", b"caf\xe9"))
    assert probe_audio(path).end == 1


def test_real_files(data):
    names = ["rotated_phone.mov", "vfr_no_audio.mp4", "multistream_nasa.mp4", "no_duration_silent.webm"]
    rows = [f"{data / 'media' / name}," for name in names] + [f",{data / 'media' / 'mono_8k.wav'}"]
    recordings = extract(write_text("m.csv", "video,audio", *rows), "cache").recordings
    assert [recordings[Path(name).stem].cutoffs for name in (*names, "mono_8k")] == [5, 74, 65, 24, 20]
    _, rows, columns, _ = recordings["rotated_phone"].shape("visual")
    assert rows > columns
    assert not recordings["vfr_no_audio"].read("audio_valid").any()
    assert "visual" not in recordings["mono_8k"].arrays


def spoil(kind):
    if kind == "not finite":
        return write_wav("bad.wav", np.r_[np.zeros(20_000), np.nan].astype(np.float32), 16_000)
    if kind == "0.2 s":
        return noise_wav("bad.wav", 0.19)
    path = write_media("bad.mp4", noise_frames(4), codec="libx264") if kind == "cut video" else noise_wav("bad.wav", 3)
    whole = path.read_bytes()
    stand_ins = {"empty": b"", "LFS": b"version https://git-lfs.github.com/spec/v1\n", "decoded": b"some notes\n" * 50}
    path.write_bytes(stand_ins.get(kind, whole[: len(whole) // 2]))
    return path


@pytest.mark.parametrize("kind", ["empty", "LFS", "decoded", "cut sound", "cut video", "not finite", "0.2 s"])
def test_a_bad_file_costs_only_its_own_recording(kind):
    bad, good = spoil(kind), noise_wav("good.wav", 1)
    manifest = write_text("m.csv", "video,audio", f"{bad}," if kind == "cut video" else f",{bad}", f",{good}")
    result = summary(manifest, "cache")
    cause = {"cut sound": "truncated", "cut video": "truncated", "not finite": "NaN"}.get(kind, kind)
    assert list(result.faults) == ["bad"]
    assert result.faults["bad"].startswith(f"{bad}: ")
    assert cause in result.faults["bad"]
    assert result.extracted == 5


def test_text_and_absurd_rates_are_not_media():
    write_text("notes.txt", *["Some notes about the recording."] * 2000)
    faults = summary(
        write_text("m.csv", "video,audio", "notes.txt,", f",{noise_wav('slow.wav', 9, 1)}"), "cache"
    ).faults
    assert "not media" in faults["notes"]
    assert "a rate outside" in faults["slow"]
