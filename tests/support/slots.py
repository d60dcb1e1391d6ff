"""The frames that a video's slots show."""

import itertools

from egocache.media.decoders import Decoders
from egocache.media.probe import probe_video
from egocache.media.video import read_slots


def slots_of(path, count, size=(36, 64), first=0, decoders=None):
    slots = read_slots([probe_video(path)], [size], first, decoders or Decoders())
    return [frames and frames[0] for frames in itertools.islice(slots, count)]
