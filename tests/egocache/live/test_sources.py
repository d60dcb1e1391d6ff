"""Streams that stall or fall silent, and the order in which their pieces are handed on."""

import itertools
import os
import socket
import threading
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from egocache import EgocacheError, LiveSource
from egocache.live.source import MediaPiece, in_order
from tests.support.media_files import grey, noise_wav, write_media


@pytest.mark.parametrize("size", [0, 8_000, 300_000], ids=["never starts", "stops at once", "stops later"])
@pytest.mark.parametrize("kind", ["tcp", "pipe"])
def test_a_silent_stream_is_an_error_after_one_timeout(monkeypatch, kind, size):
    monkeypatch.setattr("egocache.live.source.TIMEOUT", 1)
    data, over = noise_wav("a.wav", 13).read_bytes()[:size], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"tcp://127.0.0.1:{server.getsockname()[1]}" if kind == "tcp" else os.mkfifo("pipe") or "pipe"

        def send():
            with server.accept()[0].makefile("wb") if kind == "tcp" else Path("pipe").open("wb") as sink:
                sink.write(data)
                sink.flush()
                over.wait(4)

        threading.Thread(target=send, daemon=True).start()
        last = time.monotonic()
        with pytest.raises(EgocacheError, match=f"{source}: sent no sound or picture for 1 s"):
            for _ in LiveSource(source):
                last = time.monotonic()
        over.set()
    assert 1 <= time.monotonic() - last < 1.8


def test_a_slow_reader_is_not_taken_for_a_silent_stream(monkeypatch):
    monkeypatch.setattr("egocache.live.source.TIMEOUT", 0.5)
    source = LiveSource("sine=duration=1", format="lavfi")
    time.sleep(1)
    assert max(piece.end for piece in source) == 1


def test_sound_waits_for_its_frames_unless_they_have_stalled():
    def order(text):
        times = {"s": itertools.count(), "f": itertools.count()}
        pieces = [
            MediaPiece(t := Fraction(next(times[x])), t + (x == "s"), *((x, None) if x == "s" else (None, x)))
            for x in text
        ]
        return "".join(each.sound or each.picture or "." for each in in_order(iter(pieces), True, True, "stream"))

    assert order("sssfff") == "fsfsfs"
    assert order("fsssssf") == "fsssssf"
    assert order("sffffff") == "fsff.f.f.f.."


@pytest.mark.parametrize("seed", range(20))
def test_nothing_from_the_old_clock_holds_up_the_new(seed):
    random, lead = np.random.default_rng(seed), seed % 9 - 4
    times = [Fraction(n, 5) for count in random.integers(20, 300, 3) for n in range(count)]
    sounds = [(n, MediaPiece(t, t + Fraction(1, 5), "s")) for n, t in enumerate(times)]
    frames = [(n + lead + 0.5, MediaPiece(t, t, picture="f")) for n, t in enumerate(times)]
    pieces = (piece for _, piece in sorted(sounds + frames, key=lambda pair: pair[0]))
    text = "".join(each.sound or each.picture or "" for each in in_order(pieces, True, True, "stream"))
    assert len(text) >= 2 * len(times) - 8
    assert "s" * 7 not in text and "f" * 7 not in text


def test_a_file_s_sound_waits_for_frames_that_the_decoder_holds_back():
    """H.264 gives a frame only once later ones have come, and here they are four seconds apart."""
    frames = [(ms, grey(ms // 200)) for ms in range(0, 40_000, 4000)]
    sound = [(0, np.zeros(40 * 8000, np.int16))]
    path = write_media("slow.mkv", frames, sound, 8000, "libx264", bf="3", **{"x264-params": "b-adapt=0:scenecut=0"})
    heard, late = 0, []
    for piece in LiveSource(path):
        heard = piece.end if piece.sound is not None else heard
        late += [heard - piece.time] if piece.picture else []
    assert len(late) == 10 and max(late) <= 0.1
