"""The model hears and sees what a player gives, or the user is told."""

import shutil
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import egocache
from egocache import EgocacheError, Inputs
from egocache.datasets import read_dataset
from egocache.recordings import MediaError
from tests.support.commands import assert_same_arrays, extract, summary
from tests.support.flashes import CLICK_MS, FLASH_SLOT, assert_click, click, decode, flash, flashes, noise, write
from tests.support.media_files import grey, noise_frames, noise_wav, write_media, write_text, write_wav


def remux(path, *sources, change=lambda stream: None):
    with av.open(path, "w") as file:
        opened = [av.open(source) for source in sources]
        copies = [[file.add_stream_from_template(stream) for stream in each.streams] for each in opened]
        change(copies[0][0])
        for each, streams in zip(opened, copies, strict=True):
            for packet in (packet for packet in each.demux() if packet.size):
                packet.stream = streams[packet.stream.index]
                file.mux(packet)
    return path


def test_a_second_track_is_announced_and_can_be_chosen(caplog):
    samples = noise(2)[0][1]
    remux("a.mka", write("mute.mka", sounds=[(0, 0 * samples)]), write("loud.mka", sounds=[(0, samples)]))
    extract(write_text("m.csv", "id,audio", "r,a.mka"), "cache", streams=["audio"])
    assert "a.mka: only the first of its 2 audio tracks is used" in caplog.text
    assert "a.mka: its sound is digital silence throughout" in caplog.text
    caplog.clear()
    chosen = extract(write_text("m.csv", "id,audio,track", "r,a.mka,2"), "cache", streams=["audio"])
    assert_same_arrays(chosen, extract(write_text("m.csv", "id,audio", "r,loud.mka"), "alone", streams=["audio"]))
    assert "a.mka" not in caplog.text
    with pytest.raises(EgocacheError, match="has 2 audio tracks, so no track 3"):
        summary(write_text("m.csv", "audio,track", "a.mka,3"), "cache")


@pytest.mark.parametrize(
    ("gains", "channel", "notice"),
    [
        ((1, -1), None, "its channels cancel"),
        ((1, -0.8), None, "its channels cancel"),
        ((1, 0), 2, "channel 2 is digital silence"),
        ((1, -1), 1, ""),
        ((1, 1), None, ""),
        ((1, *[0] * 15), None, ""),
    ],
)
def test_channels_that_cancel_or_are_dead(gains, channel, notice, caplog):
    """It is a little over a whole block, so nothing needs its last samples."""
    decode(audio=write_wav("a.wav", (noise(3)[0][1][:100_000, None] * gains).astype(np.int16)), channel=channel)
    assert notice in caplog.text and bool(caplog.text) == bool(notice)


def test_sound_past_a_header_s_length_is_a_fault_and_tags_are_not():
    whole, size = noise_wav("whole.wav", 6).read_bytes(), 2 * 16_000 * 2
    stale = whole[:4] + struct.pack("<I", size + 36) + whole[8:40] + struct.pack("<I", size) + whole[44:]
    for content in (stale, whole[:40] + stale[40:], stale[: 44 + size] + noise_wav("b.wav", 4).read_bytes()):
        Path("a.wav").write_bytes(content)
        with pytest.raises(MediaError, match=r"a.wav: its header declares 2.0 s, but about 4.0 s more follow"):
            decode(audio="a.wav")
    for tail in (b"LIST" + struct.pack("<I", 50_000) + whole[:50_000], b"ID3\4" + whole[:50_000], bytes(50_000)):
        Path("a.wav").write_bytes(whole + tail)
        assert decode(audio="a.wav")[0].cutoffs == 30

    content = bytearray(write("a.flac", sounds=noise(), sound_codec="flac").read_bytes())
    content[22:26] = struct.pack(">I", 2 * 48_000)  # the number of samples
    Path("a.flac").write_bytes(content)
    with pytest.raises(MediaError, match=r"a.flac: its sound goes on past the 2.0 s that its header declares"):
        decode(audio="a.flac")
    Path("a.aiff").write_bytes(2 * write("one.aiff", sounds=noise(2), sound_codec="pcm_s16be").read_bytes())
    with pytest.raises(MediaError, match=r"a.aiff: its header declares 2.0 s"):
        decode(audio="a.aiff")


@pytest.mark.parametrize(
    ("name", "media"),
    [
        ("v.webm", {"sounds": click(), "muxer": {"live": "1"}}),
        ("v.ts", {"frames": flash(), "codec": "libx264"}),
        ("v.ts", {"sounds": click(), "sound_codec": "aac"}),
    ],
)
def test_a_clock_that_restarts_is_a_fault(name, media):
    Path(name).write_bytes(2 * write(name, **media).read_bytes())
    with pytest.raises(MediaError, match=rf"{name}: its clock restarts after 4\.\d s"):
        decode(**{"video" if "frames" in media else "audio": name})


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.flac", "flac"), ("a.mka", "aac")])
def test_half_a_second_of_damaged_sound_is_marked_and_more_is_a_fault(name, codec, caplog):
    def damaged(start, stop):
        path = write(name, sounds=[(0, noise(4)[0][1] // 100 + click()[0][1])], sound_codec=codec)
        with av.open(path) as file:
            lost = [bytes(each) for each in file.demux() if each.size and start <= each.pts * each.time_base < stop]
        content = path.read_bytes()
        for packet in lost:
            content = content.replace(packet, bytes(len(packet)))
        path.write_bytes(content)
        return decode(audio=path)[1]

    blocks = damaged(0.94, 1.3)
    assert_click(blocks, CLICK_MS - 0.5, late_ms=2)  # Matroska rounds its times to milliseconds
    assert np.flatnonzero(~blocks[0].real_audio).tolist() == [5]
    assert "s of its sound are missing or damaged, in 1 place from " in caplog.text
    with pytest.raises(MediaError, match=r"its sound from 1\.[01] to 2\.0 s can't be decoded"):
        damaged(0.98, 1.99)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_every_display_matrix(degrees, mirrored):
    picture = grey(0)
    picture[:18, :32] = 255
    plain = write_media("plain.mp4", [(ms, picture) for ms in range(0, 500, 50)], codec="libx264")
    path = remux("v.mp4", plain, change=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    turned = Image.fromarray(picture).rotate(degrees, expand=True)
    expected = np.asarray(ImageOps.mirror(turned) if mirrored else turned)
    assert np.abs(decode(path)[1][0].frames[0].astype(int) - expected).mean() < 3
    assert np.abs(next(iter(egocache.LiveSource(path))).picture().astype(int) - expected).mean() < 3


@pytest.mark.parametrize(("rotation", "shown", "box"), [(0, (36, 96), (6, 4, 42, 30)), (90, (96, 36), (4, 6, 28, 45))])
def test_wide_pixels_widen_the_picture_and_its_boxes(rotation, shown, box, caplog):
    write("v.mp4", noise_frames(1), rotation=rotation, **{"x264-params": "sar=3/2"})
    write_text("b.csv", "time,person,x1,y1,x2,y2", "0,Bo,4,4,28,30")
    (recording,) = read_dataset(Inputs(manifest=write_text("m.csv", "video,boxes", "v.mp4,b.csv"))).recordings
    assert recording.picture == egocache.LiveSource("v.mp4").picture == shown
    assert recording.annotations.boxes.tolist() == [(0, 0, *box)]
    assert f"as it is stored, though a player shows it at {shown[1]} x {shown[0]}" in caplog.text


def test_hdr_that_can_not_be_converted_is_announced(data, monkeypatch, caplog):
    monkeypatch.setattr("egocache.media.display.CONVERTS_HDR", False)
    assert decode(data / "cases/hdr/hlg.mov")[0].treatments == []
    assert "hlg.mov: is HDR, which this FFmpeg can't convert" in caplog.text


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.m4a", "aac"), ("a.opus", "libopus")]
)
def test_sound_with_no_clock_starts_when_its_video_does(name, codec):
    video = write("v.ts", [(ms + 9000, picture) for ms, picture in flash()], codec="libx264")
    recording, blocks = decode(video, write(name, sounds=click(), sound_codec=codec))
    assert_click(blocks)
    assert (flashes(blocks), recording.cutoffs) == ([FLASH_SLOT], 20)


def test_two_files_of_one_clock_keep_their_distance(caplog):
    _, blocks = decode(write("v.mkv", flash(range(700, 4000, 50))), write("a.mka", sounds=click()))
    assert_click(blocks)
    assert flashes(blocks) == [FLASH_SLOT]
    assert "a.mka: by their timestamps it starts at 0.00 s and v.mkv at 0.70 s" in caplog.text


@pytest.mark.parametrize(
    "cells", ["1.mkv|2.mkv|3.mkv,", "1.mkv | 2.mkv | 3.mkv,all.wav", '"1.mkv,2.mkv,3.mkv",1.wav|2.wav']
)
def test_chapters_are_one_recording(cells):
    frames, samples = noise_frames(6), noise()[0][1]
    write("all.mkv", frames, [(0, samples)])
    for number, (start, stop) in enumerate([(0, 1300), (1300, 4050), (4050, 6000)], 1):
        own = [(ms - start, picture) for ms, picture in frames if start <= ms < stop]
        write(f"{number}.mkv", own, [(0, samples[48 * start : 48 * stop])], packet_samples=480)
    for name, part in {"all": samples, "1": samples[:100_001], "2": samples[100_001:]}.items():
        write_wav(f"{name}.wav", part)
    whole = extract(write_text("m.csv", "id,video", "1,all.mkv"), "whole")
    assert_same_arrays(extract(write_text("m.csv", "video,audio", cells), "chapters"), whole)


def test_a_chapter_of_another_size_is_a_fault():
    with pytest.raises(MediaError, match=r"2.mkv: has another picture size than 1.mkv"):
        decode(f"{write('1.mkv', noise_frames(1))}|{write('2.mkv', noise_frames(1, size=(64, 36)))}")


def test_only_the_caches_of_media_that_was_read_wrong_are_stale(data):
    """The ids are those that the release of cache format 1 gave."""
    folder = shutil.copytree(data / "cases", Path("cases"))
    released = {
        "hdr": "7d0eeb8bf4a2",
        "mirrored": "1125a08587d9",
        "anamorphic": "26aac051a133",
        "camcorder-and-wav": "95af4f5af846",
        "second-audio-track": "deb57587bda3",
        "antiphase-stereo": "3b57e3d8c3ba",
    }
    for name, media_id in released.items():
        cache = extract(folder / name / "manifest.csv", name, streams=["audio"])
        assert cache.recordings["r"].media_id.startswith(media_id) == (
            name in ("second-audio-track", "antiphase-stereo")
        )
