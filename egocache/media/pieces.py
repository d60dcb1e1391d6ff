"""One long file as pieces that can be decoded at once. Neighbours share a keyframe, their seam."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction

from av.video.frame import PictureType

from egocache.media.packets import REORDER_PACKETS, Decoder, TimedFrame, TimedPacket, first_needed, read_packets
from egocache.recordings import MediaError, VideoSource

SPLIT_CODECS = ("h264", "hevc", "vp9")  # after a whole keyframe, these need nothing from before it
# A piece ends at the first keyframe after either of these.
PIECE_SECONDS = 8
PIECE_BYTES = 16 * 10**6
MAX_HELD_PACKETS = 4000
MAX_HELD_BYTES = 64 * 10**6


@dataclass(frozen=True)
class PacketRun:
    first: int  # its first packet's number in the stream
    packets: list[TimedPacket] | None  # None: too long to hold, so it reads the rest of the file itself
    opening: Fraction | None  # the times of its seams, where it has them
    closing: Fraction | None


def cut(source: VideoSource, since: Fraction) -> Generator[PacketRun, None, None]:
    """Cut the stream into runs of packets at keyframes, reading the file only once."""
    first = first_needed(source, since)
    opening = None
    held: list[TimedPacket] = []
    size = 0  # of the held packets, in bytes
    seam = 0  # the closing keyframe's place among them, once it is chosen
    begin = latest = max(since, source.offset + source.start)
    for marked in read_packets(source, first):
        if marked.time is not None and marked.time > latest:
            latest = marked.time
            is_long_enough = latest - begin >= PIECE_SECONDS or size >= PIECE_BYTES
            if not seam and marked.packet.is_keyframe and is_long_enough:
                seam = len(held)
                begin = latest
        held.append(marked)
        size += marked.packet.size
        # In an open group, frames shown before the keyframe are stored after it.
        if seam and len(held) > seam + REORDER_PACKETS:
            yield PacketRun(first, held, opening, begin)
            first += seam
            opening = begin
            held = held[seam:]
            size = sum(kept.packet.size for kept in held)
            seam = 0
        elif len(held) > MAX_HELD_PACKETS or size > MAX_HELD_BYTES:
            yield PacketRun(first, None, opening, None)
            return
    yield PacketRun(first, held, opening, None)


def decode_piece(piece: PacketRun, decoder: Decoder, source: VideoSource, since: Fraction) -> Iterator[TimedFrame]:
    """Decode one run's frames, including the keyframes that it shares with its neighbours."""
    packets = read_packets(source, piece.first) if piece.packets is None else piece.packets
    opening = piece.opening
    frames = decoder.decode(packets, since if opening is None else opening)
    if opening is not None:
        key = next(((time, frame) for time, frame in frames if time >= opening), None)
        # Containers also call the start of a gradual refresh a keyframe.
        if key is None or key[0] != opening or not key[1].key_frame or key[1].pict_type != PictureType.I:
            raise MediaError(f"{source.path}: can't be decoded from {float(opening):.1f} s on its own")
        frames = itertools.chain([key], frames)
    for time, frame in frames:
        yield time, frame
        if time == piece.closing:
            return
