"""A recording's picture as one small upright frame a slot."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter

from egocache import plan
from egocache.background import Background, started_ahead
from egocache.media.probe import open_media, seconds
from egocache.recordings import MediaError, VideoSource

FRAMES_AHEAD = 128  # a little over a one-minute file, so that several can decode at once
REORDER_PACKETS = 32
MAX_SHORTFALL = Fraction(1, 2)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_slots(
    sources: Sequence[VideoSource], size: tuple[int, int], first_slot: int = 0, cores: int = 1
) -> Generator[np.ndarray | None, None, None]:
    """Yield without end each slot's frame [height, width, 3], or None where the slot is invalid."""
    since = Fraction(first_slot, plan.SLOTS_PER_SECOND) - plan.MAX_FRAME_AGE
    sources = [source for source in sources if source.offset + source.end >= since]
    # Separate files scale better than threads within one.
    at_once = max(1, min(len(sources), cores // 2, 8))
    threads = min(16, max(2, cores // at_once))

    def start(source: VideoSource) -> Background[tuple[Fraction, np.ndarray]]:
        return Background(_shown_frames(source, size, since, threads), FRAMES_AHEAD)

    with closing(started_ahead(start, sources, at_once)) as files:
        frames = itertools.chain.from_iterable(files)
        latest, upcoming = None, next(frames, None)
        for slot in itertools.count(first_slot):
            while upcoming is not None and plan.first_slot_showing(upcoming[0]) <= slot:
                latest, upcoming = upcoming, next(frames, None)
            yield latest[1] if latest is not None and plan.is_fresh(latest[0], slot) else None


def _shown_frames(
    source: VideoSource, size: tuple[int, int], since: Fraction, threads: int
) -> Generator[tuple[Fraction, np.ndarray], None, None]:
    """The frames that some slot shows, with their times in the recording."""
    reformatter = VideoReformatter()
    for _, rivals in itertools.groupby(_decode(source, since, threads), lambda f: plan.first_slot_showing(f[0])):
        time, frame = max(rivals, key=lambda rival: rival[0])
        if time >= since:
            rgb = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield time, resize(np.rot90(rgb, source.turns)[:, source.banner :], size)


def resize(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Antialiased bicubic on bytes, as Qwen's processor does it."""
    planes = torch.from_numpy(picture.copy()).unsqueeze(0).permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def _decode(source: VideoSource, since: Fraction, threads: int) -> Iterator[tuple[Fraction, av.VideoFrame]]:
    with open_media(source.path) as media:
        stream = media.streams[source.index]
        assert isinstance(stream, av.VideoStream)
        decoder = stream.codec_context
        decoder.thread_type, decoder.thread_count = "AUTO", threads
        packets = _from_keyframe(_checked(media.demux(stream), source), source, since)
        for packet, superseded in _mark_superseded(packets, source):
            decoder.skip_frame = "NONREF" if superseded else "DEFAULT"
            for frame in decoder.decode(packet):
                if frame.pts is None:
                    raise MediaError(f"{source.path}: its frames have no timestamps; remux it to MP4")
                if (time := seconds(frame.pts, stream)) < source.end:
                    yield source.offset + time, frame


def _stamp(packet: av.Packet, source: VideoSource) -> Fraction | None:
    """When the packet's frame is shown, if it is and the container says."""
    if packet.pts is None or packet.is_discard:
        return None
    time = seconds(packet.pts, packet.stream)
    return source.offset + time if time < source.end else None


def _checked(packets: Iterable[av.Packet], source: VideoSource) -> Iterator[av.Packet]:
    """FFmpeg ends a cut file as it ends a whole one."""
    reached = source.start
    for packet in packets:
        if packet.is_corrupt:
            raise MediaError(f"{source.path}: is truncated or corrupt near {float(reached):.1f} s")
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
            reached = max(reached, seconds(ticks + (packet.duration or 0), packet.stream))
        if packet.size == 0 and packet.dts is None and reached < source.end - MAX_SHORTFALL:
            raise MediaError(
                f"{source.path}: is truncated: it ends at {float(reached):.1f} of {float(source.end):.1f} s"
            )
        yield packet


def _from_keyframe(packets: Iterator[av.Packet], source: VideoSource, since: Fraction) -> Iterator[av.Packet]:
    """Drop the packets that nothing from `since` on depends on. Unlike seeking, this is exact in every container."""
    if since <= source.offset + source.start:
        return packets
    # A keyframe that only begins a gradual refresh needs one more group before it.
    groups: deque[list[av.Packet]] = deque([[]], maxlen=2)
    for packet in packets:
        time = _stamp(packet, source)
        if time is not None and time <= since and packet.is_keyframe:
            groups.append([])
        groups[-1].append(packet)
        if time is None or time > since:
            break
    return itertools.chain(*groups, packets)


def _mark_superseded(packets: Iterable[av.Packet], source: VideoSource) -> Iterator[tuple[av.Packet, bool]]:
    """Mark a packet once a later frame is known to come before the next slot. No slot can show it then."""
    waiting: deque[tuple[av.Packet, Fraction | None, int]] = deque()
    latest: dict[int, Fraction] = {}

    def release() -> tuple[av.Packet, bool]:
        packet, time, slot = waiting.popleft()
        latest.pop(slot - REORDER_PACKETS, None)
        return packet, time is not None and time < latest.get(slot, time)

    for packet in packets:
        time, slot = _stamp(packet, source), 0
        if time is not None:
            slot = plan.first_slot_showing(time)
            latest[slot] = max(time, latest.get(slot, time))
        waiting.append((packet, time, slot))
        if len(waiting) > REORDER_PACKETS:
            yield release()
    while waiting:
        yield release()
