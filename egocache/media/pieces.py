"""One long file as pieces that can be decoded at once. Neighbours share a keyframe, their seam."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from fractions import Fraction

from av.video.frame import PictureType

from egocache.media.packets import REORDER_PACKETS, Decoder, TimedFrame, TimedPacket, first_needed, read_packets
from egocache.recordings import MediaError, VideoSource

SPLIT_CODECS = ("h264", "hevc", "vp9")  # after a whole keyframe, these need nothing from before it
PIECE_SECONDS, PIECE_BYTES = 8, 16 * 10**6  # a piece ends at the first keyframe after either
MAX_HELD_PACKETS, MAX_HELD_BYTES = 4000, 64 * 10**6


@dataclass(frozen=True)
class PacketRun:
    first: int  # its first packet's number in the stream
    packets: list[TimedPacket] | None  # None: too long to hold, so it reads the rest of the file itself
    opening: Fraction | None  # the times of its seams, where it has them
    closing: Fraction | None


def cut(source: VideoSource, since: Fraction) -> Generator[PacketRun, None, None]:
    """Cut the stream into runs of packets at keyframes, reading the file only once."""
    first, opening, size, seam = first_needed(source, since), None, 0, 0
    held: list[TimedPacket] = []
    begin = latest = max(since, source.offset + source.start)
    for marked in read_packets(source, first):
        if marked.time is not None and marked.time > latest:
            latest = marked.time
            if not seam and marked.packet.is_keyframe and (latest - begin >= PIECE_SECONDS or size >= PIECE_BYTES):
                seam, begin = len(held), latest
        held.append(marked)
        size += marked.packet.size
        # In an open group, frames shown before the keyframe are stored after it.
        if seam and len(held) > seam + REORDER_PACKETS:
            yield PacketRun(first, held, opening, begin)
            first, held, opening, seam = first + seam, held[seam:], begin, 0
            size = sum(each.packet.size for each in held)
        elif len(held) > MAX_HELD_PACKETS or size > MAX_HELD_BYTES:
            yield PacketRun(first, None, opening, None)
            return
    yield PacketRun(first, held, opening, None)


def decode_piece(piece: PacketRun, decoder: Decoder, source: VideoSource, since: Fraction) -> Iterator[TimedFrame]:
    """Decode one run's frames, including the keyframes that it shares with its neighbours."""
    packets = read_packets(source, piece.first) if piece.packets is None else piece.packets
    frames = decoder.decode(packets, since if piece.opening is None else piece.opening)
    if (opening := piece.opening) is not None:
        key = next((each for each in frames if each[0] >= opening), None)
        # Containers also call the start of a gradual refresh a keyframe.
        if key is None or key[0] != opening or not key[1].key_frame or key[1].pict_type != PictureType.I:
            raise MediaError(f"{source.path}: can't be decoded from {float(opening):.1f} s on its own")
        frames = itertools.chain([key], frames)
    for time, frame in frames:
        yield time, frame
        if time == piece.closing:
            return
