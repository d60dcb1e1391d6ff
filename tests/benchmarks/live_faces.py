"""What `faces=True` adds to a live decision: python -m tests.benchmarks.live_faces RUN FACE_MODEL VIDEO

The video's first frame is shown at 720p and 30 frames a second. The run must read people.
"""

import sys
import time

import numpy as np
from PIL import Image, ImageOps

import egocache
import heads

SECONDS, FRAME_RATE, RATE = 20, 30, 16_000


def measure(live, picture, piece_ms):
    """Of the calls that gave a decision, the wall and CPU milliseconds; and the CPU seconds of all calls."""
    sound, frame, took, began = np.zeros(RATE * piece_ms // 1000, np.int16), 0, [], time.process_time()
    live.reset()
    for end in range(piece_ms, 1000 * SECONDS + 1, piece_ms):
        while 1000 * frame < end * FRAME_RATE:
            live.add_frame(lambda: picture, frame / FRAME_RATE)
            frame += 1
        wall, cpu = time.perf_counter(), time.process_time()
        if live.add_sound(sound):
            took.append((time.perf_counter() - wall, time.process_time() - cpu))
    return 1000 * np.array(took), time.process_time() - began


if __name__ == "__main__":
    run, model, video = sys.argv[1:]
    first = next(piece for piece in egocache.LiveSource(video) if piece.picture).picture()
    picture = np.asarray(ImageOps.pad(Image.fromarray(first), (1280, 720)))
    for options in ({"boxes": True}, {"faces": True, "face_model": model}):
        live = heads.Live(run, picture=picture.shape[:2], device="cpu", **options)
        for piece_ms in (20, 200):
            took, total = measure(live, picture, piece_ms)
            (wall, cpu), (slow_wall, slow_cpu) = np.percentile(took, (50, 95), axis=0)
            print(
                f"{next(iter(options))}, {piece_ms}-ms pieces: median {wall:.0f} ms ({cpu:.0f} of CPU), "
                f"P95 {slow_wall:.0f} ms ({slow_cpu:.0f} of CPU), {total / SECONDS:.2f} CPU s a second"
            )
