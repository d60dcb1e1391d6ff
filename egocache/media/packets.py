"""A video's packets to frames, skipping those that no slot shows and nothing depends on."""

import heapq
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import av
from av.codec.hwaccel import HWAccel

from egocache import plan
from egocache.media.probe import MAX_DAMAGE, demux, naming_errors, open_media, seconds
from egocache.recordings import MediaError, VideoSource

REORDER_PACKETS = 32
CHANGING_HEADERS = ("h264", "hevc")  # their keyframes need not repeat the headers that they use
MAX_EMPTY_BYTES = 8  # a packet this small can mean "no change", and rightly give no frame

TimedFrame = tuple[Fraction, av.VideoFrame]  # with its time in the recording


class TimedPacket(NamedTuple):
    """A packet, with all that is needed to decode it once its file is closed."""

    packet: av.Packet
    time: Fraction | None  # when its frame is shown
    superseded: bool  # no slot can show it


def decode_wanted(source: VideoSource, since: Fraction, threads: int, engine: HWAccel | None) -> Iterator[TimedFrame]:
    first = first_needed(source, since)
    decoder = Decoder(source, threads, engine, midway=first > 0)
    decoder.read_headers_before(first)
    return decoder.decode(read_packets(source, first), since)


def first_needed(source: VideoSource, since: Fraction) -> int:
    """How many packets nothing from `since` on depends on. Unlike seeking, counting is exact in every container."""
    # A keyframe that only begins a gradual refresh needs one more group before it.
    keyframes = deque([0], maxlen=2)
    if since > source.offset + source.start:
        with open_media(source.path) as media:
            for number, packet in enumerate(demux(media, source.index)):
                time = _stamp(packet, source)
                if time is None or time > since:
                    break
                if packet.is_keyframe:
                    keyframes.append(number)
    return keyframes[0]


def read_packets(source: VideoSource, first: int) -> Generator[TimedPacket, None, None]:
    with open_media(source.path) as media:
        packets = _checked(demux(media, source.index), source)
        yield from _mark_superseded(itertools.islice(packets, first, None), source)


class Decoder:
    """Decodes any run of one stream's packets that begins with a keyframe. It keeps no file open."""

    def __init__(self, source: VideoSource, threads: int, engine: HWAccel | None, midway: bool) -> None:
        with open_media(source.path, engine) as media:
            stream = media.streams[source.index]
            assert isinstance(stream, av.VideoStream)
            self._source = source
            self._tick = seconds(1, stream)
            self._codec = stream.codec_context
            self._codec.thread_type = "AUTO"
            self._codec.thread_count = threads
            if midway and self._codec.name == "h264":
                # Only the first packet names the encoder, whose known bugs FFmpeg then allows for.
                self._codec.decode(next(media.demux(stream)))
                self._codec.flush_buffers()

    def read_headers_before(self, first: int) -> None:
        """A keyframe may bring new headers, which hold from then on. Take in those of the packets that are skipped."""
        if not first or self._codec.name not in CHANGING_HEADERS:
            return
        self._codec.skip_frame = "ALL"
        with open_media(self._source.path) as media:
            for packet in itertools.islice(demux(media, self._source.index), first):
                if packet.is_keyframe:
                    with suppress(av.InvalidDataError):  # damage before the start is no fault of what follows
                        self._codec.decode(packet)
        self._codec.flush_buffers()

    def decode(self, packets: Iterable[TimedPacket], since: Fraction) -> Iterator[TimedFrame]:
        """Frames may be missing before `since`, and not after it."""
        source = self._source
        owed: list[Fraction] = []  # a heap: the times of packets that have given no frame yet
        # A capture can begin between keyframes, and the packets before the first give nothing.
        begun = since > source.offset + source.start
        end = source.offset + source.end
        with naming_errors(source.path):
            for packet, due, superseded in itertools.chain(packets, [(None, None, False)]):
                if packet is not None and packet.size > MAX_EMPTY_BYTES and due is not None and due >= since:
                    heapq.heappush(owed, due)
                self._codec.skip_frame = "NONREF" if superseded else "DEFAULT"
                for frame in self._codec.decode(packet):
                    if frame.pts is None:
                        raise MediaError(f"{source.path}: its frames have no timestamps; remux it to MP4")
                    time = source.offset + frame.pts * self._tick
                    passed = []
                    while owed and owed[0] <= time:
                        passed.append(heapq.heappop(owed))
                    if begun:
                        _refuse_lost([due for due in passed if due < time], source)
                    begun = True
                    if time >= end:
                        return
                    yield time, frame
        _refuse_lost(owed, source)

    def reset(self) -> None:
        self._codec.flush_buffers()


def _refuse_lost(times: list[Fraction], source: VideoSource) -> None:
    """A decoder can swallow bad packets without an error. Those that we skip on purpose never span a slot."""
    if times and max(times) - min(times) >= MAX_DAMAGE:
        first = float(min(times) - source.offset)
        last = float(max(times) - source.offset)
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
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is not None:
            reached = max(reached, seconds(ticks + (packet.duration or 0), packet.stream))
        if packet.size or packet.dts is not None:  # not PyAV's mark of the end
            yield packet
    if reached < source.end - MAX_DAMAGE:
        raise MediaError(f"{source.path}: is truncated: it ends at {float(reached):.1f} of {float(source.end):.1f} s")


def _mark_superseded(packets: Iterable[av.Packet], source: VideoSource) -> Iterator[TimedPacket]:
    """Mark a packet once a later frame is known to come before the next slot. No slot can show it then."""
    waiting: deque[tuple[av.Packet, Fraction | None, int]] = deque()
    latest: dict[int, Fraction] = {}

    def release() -> TimedPacket:
        packet, time, slot = waiting.popleft()
        latest.pop(slot - REORDER_PACKETS, None)
        superseded = time is not None and time < latest.get(slot, time)
        return TimedPacket(packet, time, superseded)

    for packet in packets:
        time = _stamp(packet, source)
        slot = 0
        if time is not None:
            slot = plan.first_slot_showing(time)
            latest[slot] = max(time, latest.get(slot, time))
        waiting.append((packet, time, slot))
        if len(waiting) > REORDER_PACKETS:
            yield release()
    while waiting:
        yield release()
