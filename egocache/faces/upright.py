"""Whether a recording's picture is upright, going by which way up its faces are."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from egocache.faces.detector import Detector
from egocache.media.display import Display
from egocache.media.probe import open_media, seconds
from egocache.recordings import Recording, VideoSource

FRAMES = 48  # at most; a shorter recording gives one for each second
FEWEST_FRAMES = 16
CLEAR = 0.8  # the score of a face that is evidence; upside down, one can still score 0.88, but upright it scores more
FEWEST_VOTES = 3
ENOUGH_LEAD = 6  # of one turn's votes over all others', at which no more frames are looked at
MAJORITY = 2 / 3


def better_rotate(recording: Recording, model: str | Path | None) -> int | None:
    """The `rotate` that sets the faces upright, if it is clearly another than the recording's own.

    Each of some frames is tried all four ways up, and votes for the way that gives its surest face.
    """
    detector = Detector(model)
    votes = np.zeros(4, int)  # by quarter turns clockwise
    for picture in _sample_pictures(recording):
        small = detector.shrink(picture, (picture.shape[0], picture.shape[1]))
        surest = [detector.confirmed(np.rot90(small, -turns))[1].max(initial=0) for turns in range(4)]
        if max(surest) >= CLEAR:
            votes[np.argmax(surest)] += 1
        if 2 * votes.max() - votes.sum() >= ENOUGH_LEAD:
            break
    best = int(votes.argmax())
    if best == 0 or votes[best] < max(FEWEST_VOTES, MAJORITY * votes.sum()):
        return None
    return (recording.rotate + 90 * best) % 360


def explain_rotate(recording: Recording, better: int) -> str:
    lie = "upside down" if (better - recording.rotate) % 360 == 180 else "sideways"
    if recording.rotate:
        return f"with rotate {recording.rotate} its faces are {lie}, and with rotate {better} they are upright"
    return f"its faces are {lie}, and with rotate {better} they are upright"


def _sample_pictures(recording: Recording) -> Iterator[np.ndarray]:
    """The first few are already spread over the whole recording, so one odd stretch doesn't decide."""
    length = sum(source.end - source.start for source in recording.video)
    count = min(FRAMES, max(FEWEST_FRAMES, int(length)))
    used: dict[VideoSource, set[int | None]] = defaultdict(set)
    for number in range(count):
        # The binary digits in reverse give 0, 1/2, 1/4, 3/4 and so on.
        into = length * Fraction(int(f"{number:016b}"[::-1], 2), 2**16)
        for source in recording.video:
            if 0 <= into < source.end - source.start:
                frame = _frame_near(source, source.start + into, used[source])
                if frame is not None:
                    used[source].add(frame.pts)
                    yield Display(source.look, source.path)(frame)[:, source.banner :]
            into -= source.end - source.start


def _frame_near(source: VideoSource, time: Fraction, used: set[int | None]) -> av.VideoFrame | None:
    """The keyframe before this time, which is cheap, or if that is used, a frame from this time on.

    Damage only costs a vote here. The search for faces reads every frame, and reports it.
    """
    with open_media(source.path) as media, suppress(av.FFmpegError):
        stream = media.streams[source.index]
        assert isinstance(stream, av.VideoStream)
        stream.thread_type = "AUTO"
        wanted = int(time / seconds(1, stream))
        media.seek(wanted, stream=stream)
        for number, frame in enumerate(media.decode(stream)):
            if frame.pts not in used and (number == 0 or (frame.pts or 0) >= wanted):
                return frame
    return None
