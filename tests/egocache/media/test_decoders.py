import threading
import time

import numpy as np
import pytest
import torch

from egocache.media import video
from egocache.media.decoders import Decoders
from egocache.recordings import MediaError
from tests.support.media_files import noise_frames, write_media
from tests.support.slots import slots_of

SIZE = (180, 338)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(video, "GPU_MIN_PIXELS", 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_the_gpu_decodes_to_the_bit_what_the_cores_do(codec, caplog):
    path, decoders = write_media("v.mp4", noise_frames(3, size=SIZE), codec=codec), Decoders(2, gpu=0)
    assert np.array_equal(slots_of(path, 7, SIZE, decoders=decoders), slots_of(path, 7, SIZE))
    assert decoders.frames_from_gpu
    assert not caplog.text


@pytest.mark.parametrize("fault", [0, 1, 25, "wrong pixels", None])
def test_whenever_the_gpu_fails_the_frames_are_the_same(monkeypatch, caplog, fault):
    path = write_media("v.mp4", noise_frames(4), codec="libx264", g="10")
    expected, decode, decoders = slots_of(path, 9), video.decode_wanted, Decoders(2, gpu=0)

    def on_a_stand_in(source, since, threads, engine):
        for number, (stamp, frame) in enumerate(decode(source, since, threads, None)):
            if engine and number == fault:
                raise MediaError("out of memory")
            if engine and fault == "wrong pixels":
                frame = frame.reformat(width=32)
            yield stamp, frame.reformat(format="nv12") if engine else frame

    monkeypatch.setattr(decoders, "engine", lambda: "engine")
    monkeypatch.setattr(video, "decode_wanted", on_a_stand_in)
    assert np.array_equal(slots_of(path, 10, decoders=decoders)[:9], expected)
    assert ("the cores do it" in caplog.text) == (fault is not None)


def test_a_core_goes_to_the_file_that_is_needed_first():
    decoders, order = Decoders(1), []

    def work(*rank):
        with decoders.core(*rank):
            order.append(rank)

    threads = [threading.Thread(target=work, args=rank) for rank in [(2, 0), (1, 5), (3, 1), (1, 2)]]
    with decoders.core(0, 0):
        for thread in threads:
            thread.start()
        while len(decoders._waiting) < len(threads):
            time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert order == [(1, 2), (1, 5), (2, 0), (3, 1)]
