"""A click and a flash at a known time land on the right cutoff, however the file was recorded."""

import os
from pathlib import Path

import av
import numpy as np
import pytest

from egocache import Inputs
from egocache.datasets import read_dataset
from egocache.recordings import MediaError
from tests.support.flashes import (
    CLICK_MS,
    CODECS,
    FLASH_SLOT,
    assert_click,
    click,
    decode,
    flash,
    flashes,
    noise,
    write,
)
from tests.support.media_files import grey, noise_frames, write_media, write_text, write_wav

# The click comes just after one cutoff and the flash exactly on a slot, so that an error either way shows.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"v.{suffix}", {}) for suffix in CODECS),
        ("v.mkv", {"sound_codec": "aac"}),
        ("v.mkv", {"sound_codec": "libmp3lame"}),
        ("v.mp4", {"sound_codec": "libopus"}),
        ("v.mp4", {"sound_codec": "libmp3lame"}),
        ("v.mp4", {"rotation": -90}),
    ],
)
def test_containers_codecs_and_rotation(name, options):
    recording, blocks = decode(write(name, flash(), click(), **options))
    assert_click(blocks, late_ms=2)
    assert (flashes(blocks), recording.cutoffs) == ([FLASH_SLOT], 20)
    assert recording.picture == ((64, 36) if "rotation" in options else (36, 64))


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.m4a", "aac", 44_100),
        ("a.opus", "libopus", 48_000),
        ("a.mp3", "libmp3lame", 44_100),
        ("a.flac", "flac", 8000),
    ],
)
@pytest.mark.parametrize("beside_video", [False, True])
def test_an_encoder_s_delay_is_not_part_of_the_recording(name, codec, rate, beside_video):
    video = write("v.mkv", flash()) if beside_video else ""
    recording, blocks = decode(video, write(name, sounds=click(rate), rate=rate, sound_codec=codec))
    assert_click(blocks)
    assert recording.cutoffs == 20
    assert flashes(blocks) == [FLASH_SLOT] if beside_video else blocks[0].frames is None


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_a_variable_frame_rate_and_no_audio(name):
    _, blocks = decode(write(name, flash([0, 33, 66, 900, 1700, 2490, 2500, 2510, 2520, 3400, 3950])))
    assert flashes(blocks) == [FLASH_SLOT]
    assert not any(block.real_audio.any() for block in blocks)


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.webm"])
def test_audio_that_starts_late(name):
    # MP4 stores the start of AAC's 1,024 samples of lead-in in whole milliseconds.
    start = 0.68 + 1024 / 48_000 if name == "v.mp4" else 0.7
    _, blocks = decode(write(name, flash(), click(start=start)))
    assert_click(blocks, late_ms=2)
    assert (flashes(blocks), blocks[0].real_audio.tolist()) == ([FLASH_SLOT], [False] * 3 + [True] * 7)


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.webm"])
def test_video_that_starts_late(name):
    _, blocks = decode(write(name, flash(range(700, 4000, 50)), click()))
    assert_click(blocks, late_ms=2)
    assert (flashes(blocks), blocks[0].frame_valid.tolist()) == ([FLASH_SLOT], [False, False, True, True])


def test_zero_is_the_start_of_the_earliest_stream():
    frames, ((_, samples),) = [(ms + 9000, picture) for ms, picture in flash()], click()
    recording, blocks = decode(write("v.mkv", frames, [(9 * 48_000, samples)]))
    assert_click(blocks)
    assert (flashes(blocks), recording.cutoffs) == ([FLASH_SLOT], 20)


@pytest.mark.parametrize("name", ["v.mkv", "v.mp4"])
@pytest.mark.parametrize("stride", [928, 1120])
def test_timestamps_that_drift_from_the_sample_count(name, stride):
    """Each packet holds 1,024 samples, so counting them would put the click a whole cutoff out."""
    packets = 4 * 48_000 // stride
    samples = np.zeros((packets, 1024), np.int16)
    packet = CLICK_MS * 48 // stride + 1
    samples[packet, 100:124] = 30_000
    sounds = [(n * stride, each) for n, each in enumerate(samples)]
    _, blocks = decode(write(name, flash(), sounds, packet_samples=1024))
    assert_click(blocks, (packet * stride + 100) / 48 - 1, late_ms=22)
    assert flashes(blocks) == [FLASH_SLOT]


def test_of_several_streams_the_first_of_each_kind_is_read():
    wanted, decoy = write("a.mkv", flash(), click()), write("b.mkv", flash(at=1000), click(at=1000))
    with av.open(wanted) as one, av.open(decoy) as other, av.open("v.mkv", "w") as file:
        copies = [[file.add_stream_from_template(stream) for stream in each.streams] for each in (one, other)]
        for each, streams in zip((one, other), copies, strict=True):
            for packet in each.demux():
                if packet.size:
                    packet.stream = streams[packet.stream.index]
                    file.mux(packet)
    _, blocks = decode("v.mkv")
    assert_click(blocks)
    assert flashes(blocks) == [FLASH_SLOT]


@pytest.mark.parametrize(("rate", "channels"), [(7350, 1), (11_025, 3), (44_056, 7), (192_000, 2), (22_050, 16)])
def test_odd_rates_and_channel_counts(rate, channels):
    samples = np.zeros((4 * rate, channels), np.int16)
    samples[:, -1] = click(rate)[0][1]
    assert_click(decode(audio=write_wav("a.wav", samples, rate), channel=channels)[1])


@pytest.mark.parametrize("name", ["v.webm", "v.mkv"])
def test_no_duration_in_the_header(name):
    recording, blocks = decode(write(name, flash(), click(), muxer={"live": "1"}))
    assert b"\x44\x89\x88" not in Path(name).read_bytes()[:600]  # Matroska's Duration element
    assert_click(blocks, late_ms=2)
    assert (flashes(blocks), recording.cutoffs) == ([FLASH_SLOT], 20)


def test_under_two_seconds():
    recording, blocks = decode(write("v.mp4", flash(range(0, 900, 50), 500), click(seconds=0.9, at=402)))
    assert_click(blocks, 402)
    assert (flashes(blocks), recording.cutoffs, blocks[0].stop) == ([1], 4, 4)


def test_an_avi_whose_frames_would_come_early_is_refused():
    with pytest.raises(MediaError, match="AVI doesn't record when its reordered frames show"):
        decode(write_media("v.avi", flash(), codec="libx264"))


@pytest.mark.parametrize("with_sound", [False, True])
@pytest.mark.parametrize("suffix", CODECS)
def test_a_cut_video_is_a_fault(suffix, with_sound):
    path = write(f"v.{suffix}", noise_frames(6), noise() if with_sound else ())
    assert decode(path)[0].cutoffs in (29, 30)
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(MediaError, match=rf"v\.{suffix}: (is truncated|can't be decoded)"):
        decode(path)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp3", "libmp3lame"), ("flac", "flac"), ("mka", "flac"), ("mp4", "aac"), ("aiff", "pcm_s16be")],
)
def test_cut_sound_is_a_fault(suffix, codec):
    path = write(f"a.{suffix}", sounds=noise(), sound_codec=codec)
    assert decode(audio=path)[0].cutoffs == 30
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(MediaError, match=rf"a\.{suffix}: (is truncated|can't be decoded)"):
        decode(audio=path)


def test_an_mp3_that_declares_no_length_is_as_long_as_it_is():
    path = write("a.mp3", sounds=noise(), sound_codec="libmp3lame", muxer={"write_xing": "0"})
    os.truncate(path, path.stat().st_size * 3 // 4)
    assert decode(audio=path)[0].cutoffs == 22


def test_a_stream_that_ends_before_the_other_is_no_fault():
    assert decode(write("v.mkv", noise_frames(2), noise()))[0].cutoffs == 30
    assert decode(write("v.mkv", noise_frames(6), noise(2)))[0].cutoffs == 30


def zero_packets(codec, spoilt):
    path = write("v.mp4", noise_frames(6), codec=codec, g="20", bf="0")
    with av.open(path) as file:
        places = [(packet.pos, packet.size) for packet in file.demux()]
    content = bytearray(path.read_bytes())
    for position, size in places[spoilt.start : spoilt.stop]:
        content[position : position + size] = bytes(size)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9", "mpeg4"])
@pytest.mark.parametrize("spoilt", [range(40, 80), range(106, 120)], ids=["middle", "end"])
@pytest.mark.parametrize("cores", [1, 4])
def test_packets_that_are_present_but_zeroed_are_a_fault(codec, spoilt, cores):
    """With many threads, FFmpeg loses the errors of the last packets."""
    with pytest.raises(MediaError, match=r"v\.mp4: (is corrupt|can't be decoded)"):
        decode(zero_packets(codec, spoilt), cores=cores)


def test_a_capture_that_begins_between_keyframes_is_no_fault():
    whole = write("whole.mkv", flash(), codec="libx264", g="40", bf="0", sc_threshold="0")
    with av.open(whole) as source, av.open("v.mkv", "w") as file:
        stream = file.add_stream_from_template(source.streams[0])
        for packet in list(source.demux())[10:-1]:
            packet.stream = stream
            file.mux(packet)
    assert flashes(decode("v.mkv")[1]) == [FLASH_SLOT - 1]


def test_limits_are_refused_from_the_header():
    write("long.mkv", [(0, grey(0)), (25 * 3_600_000, grey(0))])
    write("wide.mkv", [(0, grey(0, (2, 8200)))])
    write_wav("fast.wav", np.zeros(400_000, np.int16), 400_000)
    faults = read_dataset(
        Inputs(manifest=write_text("m.csv", "video,audio", "long.mkv", "wide.mkv", ",fast.wav"))
    ).faults
    assert "lasts 25.0 h; the limit is 24 h" in faults["long"]
    assert "a side over 8192 pixels" in faults["wide"]
    assert "a rate outside 1000 to 384000 Hz" in faults["fast"]
