"""A video's packets to frames, skipping those that no slot shows and nothing depends on."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
from av.codec.hwaccel import HWAccel

from egocache import plan
from egocache.media.probe import MAX_SHORTFALL, open_media, seconds
from egocache.recordings import MediaError, VideoSource

REORDER_PACKETS = 32
MAX_EMPTY_BYTES = 8  # a packet this small can mean "no change", and rightly give no frame


def decode_wanted(
    source: VideoSource, since: Fraction, threads: int, engine: HWAccel | None
) -> Iterator[tuple[Fraction, av.VideoFrame]]:
    with open_media(source.path, engine) as media:
        stream = media.streams[source.index]
        assert isinstance(stream, av.VideoStream)
        decoder = stream.codec_context
        decoder.thread_type, decoder.thread_count = "AUTO", threads
        packets = _from_keyframe(_checked(media.demux(stream), source), source, since)
        owed: list[Fraction] = []  # a heap: the times of packets that have given no frame yet
        # A capture can begin between keyframes, and the packets before the first give nothing.
        begun = since > source.offset + source.start
        for packet, superseded in _mark_superseded(packets, source):
            if packet.size > MAX_EMPTY_BYTES and (due := _stamp(packet, source)) is not None and due >= since:
                heapq.heappush(owed, due)
            decoder.skip_frame = "NONREF" if superseded else "DEFAULT"
            for frame in decoder.decode(packet):
                if frame.pts is None:
                    raise MediaError(f"{source.path}: its frames have no timestamps; remux it to MP4")
                time = source.offset + seconds(frame.pts, stream)
                passed = []
                while owed and owed[0] <= time:
                    passed.append(heapq.heappop(owed))
                if begun:
                    _refuse_lost([due for due in passed if due < time], source)
                begun = True
                if time >= source.offset + source.end:
                    return
                yield time, frame
        _refuse_lost(owed, source)


def _refuse_lost(times: list[Fraction], source: VideoSource) -> None:
    """A decoder can swallow bad packets without an error. Those that we skip on purpose never span a slot."""
    if times and max(times) - min(times) >= MAX_SHORTFALL:
        first, last = (float(time - source.offset) for time in (min(times), max(times)))
        raise MediaError(f"{source.path}: is corrupt: its picture from {first:.1f} to {last:.1f} s can't be decoded")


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
