"""Recordings whose future is changed, and where their features first differ."""

import numpy as np

from tests.support.commands import arrays, extract
from tests.support.media_files import noise_frames, write_media, write_text, write_wav


def record(folder, changed=(), since_ms=0, rate=48_000, seconds=7, **settings):
    def both(make, kind, count):
        past, future = make(0)[:count], make(int(kind in changed))[count:]
        return np.concatenate([past, future]) if kind == "sound" else past + future

    def sound(seed):
        # The future is far louder, which would move any floor or gain taken from it.
        return np.random.default_rng(seed).integers(-1, 2, (seconds * rate, 1)) * (2**30 if seed else 2**20)

    def boxes(seed):
        # In the future, B has moved and A has joined, whose name sorts first.
        people = [["B,10,5,30,20"], ["A,0,0,9,9", "B,40,5,60,20"]][seed]
        return ["\n".join(f"{ms / 1000},{box}" for box in people) for ms in range(0, 1000 * seconds, 50)]

    folder.mkdir()
    write_wav(folder / "a.wav", both(sound, "sound", since_ms * rate // 1000).astype(np.int32), rate)
    write_media(folder / "v.mkv", both(lambda seed: noise_frames(seconds, seed), "picture", since_ms // 50))
    write_text(folder / "b.csv", "time,person,x1,y1,x2,y2", *both(boxes, "boxes", since_ms // 50))
    manifest = write_text(folder / "m.csv", "id,video,audio,boxes", "r,v.mkv,a.wav,b.csv")
    cache = extract(manifest, folder / "cache", **settings)
    return {array: values for (_, array), values in arrays(cache).items()}


def first_change(before, after):
    """The first row of each array that differs, with None for no row."""
    changes = {}
    for name, old in before.items():
        new = after[name][tuple(map(slice, old.shape))]
        differs = (old.view(np.uint8) != np.ascontiguousarray(new).view(np.uint8)).reshape(len(old), -1).any(1)
        changes[name] = int(differs.argmax()) if differs.any() else None
    return changes
