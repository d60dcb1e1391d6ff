"""A file decoded in pieces gives what one decoder gives."""

import itertools
import os
from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from egocache.media import packets, pieces, video
from egocache.media.decoders import Decoders
from egocache.media.probe import probe_video
from egocache.recordings import MediaError
from tests.support.media_files import write_media

SIZE = (48, 64)
X265 = "log-level=none:pools=none:frame-threads=1:keyint=25:rc-lookahead=8:"
KINDS = {
    "closed": {"codec": "libx264", "g": "25"},
    "open": {"codec": "libx264", "x264-params": "keyint=25:open-gop=1:scenecut=0:b-adapt=0:bframes=5:ref=4"},
    "4:4:4": {"codec": "libx264", "g": "25", "pixel_format": "yuv444p"},
    "all keyframes": {"codec": "libx264", "g": "1"},
    "open hevc": {"codec": "libx265", "preset": "ultrafast", "x265-params": X265 + "open-gop=1:bframes=5:b-adapt=0"},
    "vp9": {"codec": "libvpx-vp9", "g": "25", "cpu-used": "8", "deadline": "realtime"},
    "no b-frames": {"codec": "libx264", "g": "25", "bf": "0"},
    "refresh": {"codec": "libx264", "x264-params": "keyint=25:intra-refresh=1:scenecut=0:ref=1"},
    "one keyframe": {"codec": "libx264", "x264-params": "keyint=infinite:scenecut=0"},
}
SPLITTING = [
    *(("closed", suffix) for suffix in ("mp4", "mov", "mkv", "ts", "flv")),
    *itertools.product(("open", "open hevc"), ("mp4", "mkv", "ts")),
    *(("4:4:4", "mp4"), ("all keyframes", "mkv"), ("vp9", "webm"), ("vp9", "mp4"), ("no b-frames", "avi")),
]
SEEDS = range(int(os.environ.get("EGOCACHE_TEST_SEEDS", 2)))


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """Makes pieces short, and counts what is done."""
    counts = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: counts.update([label]) or original(*given, **named))

    monkeypatch.setattr(pieces, "PIECE_SECONDS", 1)
    monkeypatch.setattr(video, "GPU_MIN_PIXELS", 0)
    count(video, "decode_piece", "pieces")
    count(video, "decode_wanted", "unsplit")
    count(packets, "open_media", "opened")
    count(packets, "_stamp", "packets read")
    return counts


def film(name, kind, seed=0, count=200, size=SIZE, **options):
    """A drifting texture, so that frames lean on one another. Odd seeds have a variable frame rate, with gaps."""
    random = np.random.default_rng(seed)
    texture = random.integers(0, 256, (size[0] // 4, size[1] // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    steps = random.choice([50, 100, 350, 1200], count, p=[0.7, 0.2, 0.08, 0.02]) if seed % 2 else np.full(count, 50)
    steps[0] = 0
    frames = [(int(ms), np.roll(texture, (n // 2, n), (0, 1))) for n, ms in enumerate(steps.cumsum())]
    return write_media(name, frames, **KINDS[kind] | options)


def slots(path, split, first=0, decoders=None):
    source = probe_video(path)
    frames = video.read_slots([source], [SIZE], first, decoders or Decoders(3), split=split)
    return [f if f is None else f[0].tobytes() for f in itertools.islice(frames, int(2 * source.end) + 4 - first)]


def packets_of(path):
    with av.open(str(path)) as file:
        return [(packet.pos, packet.size, packet.is_keyframe) for packet in file.demux() if packet.size]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "suffix"), SPLITTING)
def test_split_equals_unsplit(kind, suffix, seed, work):
    path, random = film(f"v.{suffix}", kind, seed), np.random.default_rng(seed)
    expected = slots(path, False)
    assert len(set(expected)) > 15
    work.clear()
    for first, cores in ((0, 3), (int(random.integers(3, 9)), int(random.choice([2, 8, 40])))):
        assert slots(path, True, first, Decoders(cores)) == expected[first:]
    assert work["pieces"] >= 5
    assert not work["unsplit"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["closed", "open", "open hevc", "vp9", "refresh"])
def test_split_on_the_gpu_equals_unsplit_on_the_cores(kind, work, caplog):
    path, decoders = film("v.mp4", kind, 1, 400, (180, 320)), Decoders(3, gpu=0)
    assert slots(path, True, decoders=decoders) == slots(path, False)
    assert decoders.frames_from_gpu
    assert not caplog.text
    assert work["unsplit"] == 3 + (kind == "refresh")  # two are for the first frame


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_gradual_refresh_is_no_seam(suffix, seed):
    path = film(f"v.{suffix}", "refresh", seed)
    assert sum(key for _, _, key in packets_of(path)) > 3
    assert slots(path, True) == slots(path, False)


@pytest.mark.parametrize("limit", [50, 4000])
def test_a_file_with_one_keyframe_is_decoded_once(limit, work, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_HELD_PACKETS", limit)
    path = film("v.mp4", "one keyframe")
    got = slots(path, True)
    assert (work["pieces"], work["unsplit"]) == (0, 1)
    assert got == slots(path, False)


def joined(*paths):
    """End to end. The first part's headers are the file's own, and a later part's are given once, where it begins."""
    with av.open("joined.mkv", "w") as file:
        start = 0
        for path in paths:
            with av.open(str(path)) as part:
                stream = part.streams[0]
                copy = file.streams[0] if start else file.add_stream_from_template(stream)
                sets = stream.codec_context.extradata
                middle = 8 + int.from_bytes(sets[6:8])
                headers = b"".join(len(unit).to_bytes(4) + unit for unit in (sets[8:middle], sets[middle + 3 :]))
                for number, old in enumerate(packet for packet in part.demux() if packet.size):
                    new = av.Packet(headers + bytes(old) if start and not number else bytes(old))
                    new.pts = new.dts = start + 50 * number
                    new.time_base, new.is_keyframe, new.stream = Fraction(1, 1000), old.is_keyframe, copy
                    file.mux(new)
                start += 50 * (number + 1)
    return paths[0].with_name("joined.mkv")


def with_changing_headers():
    """With one part's headers the other decodes without an error, to other pixels."""
    return joined(*(film(f"{qp}.mp4", "no b-frames", profile="baseline", qp=qp) for qp in ("20", "30")))


def test_headers_that_change_part_way_reach_every_frame():
    """A piece may be handed a decoder that has met the new headers, or not. The threads' timing decides which."""
    path = with_changing_headers()
    assert slots(path, True, decoders=Decoders(8)) == slots(path, False)


def test_a_piece_that_lacks_the_new_headers_is_found_at_its_seam(work, monkeypatch):
    monkeypatch.setattr(video, "SPARE_DECODERS", 0)  # so every piece begins with the first headers
    path = with_changing_headers()
    got = slots(path, True, decoders=Decoders(8))
    assert work["pieces"] > 4
    assert work["unsplit"] == 1
    assert got == slots(path, False)


@pytest.mark.parametrize("split", [False, True])
def test_a_start_after_the_headers_changed_gives_the_same_frames(split):
    """A resumed extraction starts like this."""
    path = with_changing_headers()
    assert slots(path, split, first=29) == slots(path, False)[29:]


def test_the_first_piece_is_right_when_its_thread_starts_last():
    """No seam comes before it, so nothing would show that its decoder had met a later part's headers."""
    source = probe_video(with_changing_headers())
    reader = video._FrameReader([SIZE], Fraction(0), Decoders(8), place=0, on_gpu=False)
    first, *later = pieces.cut(source, Fraction(0))

    def pictures(piece, idle):
        return [picture.tobytes() for _, (picture,) in reader._piece(source, piece, idle, threads=1)]

    used = []
    for piece in later:
        pictures(piece, used)
    assert len(used) == 1
    assert pictures(first, used) == pictures(first, [])


@pytest.mark.parametrize("limit", ["MAX_HELD_PACKETS", "MAX_HELD_BYTES"])
def test_a_long_group_is_not_held_in_memory(limit, monkeypatch, work):
    parts = [film(f"{g}.mp4", "no b-frames", count=n, g=g, profile="baseline") for g, n in (("25", 150), ("999", 600))]
    path = joined(*parts)
    short = sum(size for _, size, _ in packets_of(parts[0]))
    monkeypatch.setattr(pieces, limit, 150 if limit == "MAX_HELD_PACKETS" else short)
    *held, rest = pieces.cut(probe_video(path), Fraction(0))
    assert (len(held) > 1, rest.packets) == (True, None)
    got = slots(path, True)
    assert not work["unsplit"]
    assert got == slots(path, False)


def test_the_file_is_read_once_and_opened_once_a_decoder(work):
    slots(film("v.mp4", "closed", count=800), True)
    assert work["pieces"] > 12
    assert work["packets read"] == 800
    assert work["opened"] <= 1 + 3


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["closed", "open", "vp9"])
@pytest.mark.parametrize("damage", ["zeroed", "cut"])
def test_damage_anywhere_is_still_a_fault(kind, damage, seed):
    path = film("v.mp4", kind)
    start = int(np.random.default_rng([seed, len(kind)]).integers(30, 170))
    places, content = packets_of(path)[start : start + 30], bytearray(path.read_bytes())
    for position, size, _ in places:
        content[position : position + size] = bytes(size)
    path.write_bytes(content if damage == "zeroed" else content[: places[0][0]])
    with pytest.raises(MediaError, match=r"v\.mp4: (is corrupt|is truncated|can't be decoded)"):
        slots(path, True)
