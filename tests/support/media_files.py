"""Small media files with known content and timestamps."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from scipy.io import wavfile


def write_wav(path, samples, rate=48_000):
    wavfile.write(path, rate, samples)
    return Path(path)


def noise_wav(path, seconds, rate=16_000, seed=0):
    return write_wav(path, np.random.default_rng(seed).integers(-3000, 3000, round(seconds * rate), np.int16), rate)


def write_media(
    path,
    frames=(),
    sounds=(),
    rate=48_000,
    codec="ffv1",
    sound_codec="pcm_s16le",
    rotation=0,
    muxer=None,
    packet_samples=960,
    **options,
):
    """`frames` are (milliseconds, RGB picture) and `sounds` (first sample's index, int16 mono samples)."""
    muxer = muxer or ({"movflags": "faststart"} if str(path).endswith("mp4") else {})
    with av.open(str(path), "w", options=muxer) as file:
        if frames:
            video = file.add_stream(codec, 20, options)
            video.codec_context.height, video.codec_context.width = frames[0][1].shape[:2]
            video.codec_context.pix_fmt = options.get("pixel_format", "bgr0" if codec == "ffv1" else "yuv420p")
            video.codec_context.time_base = Fraction(1, 1000)
            if rotation:
                video.set_display_rotation(rotation)
        if sounds:
            audio = file.add_stream(sound_codec, rate, layout="mono")
        packets = []
        for milliseconds, picture in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts, frame.time_base = milliseconds, Fraction(1, 1000)
            packets += video.encode(frame)
        for first, samples in sounds:
            for at in range(0, len(samples), packet_samples):
                frame = av.AudioFrame.from_ndarray(samples[None, at : at + packet_samples], "s16", "mono")
                frame.sample_rate, frame.pts, frame.time_base = rate, first + at, Fraction(1, rate)
                packets += audio.encode(frame)
        packets += [packet for stream in file.streams for packet in stream.encode()]
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return Path(path)


def grey(level, size=(36, 64)):
    return np.full((*size, 3), level, np.uint8)


def noise_frames(seconds, seed=0, size=(36, 64)):
    random = np.random.default_rng(seed)
    return [(ms, random.integers(0, 256, (*size, 3), np.uint8)) for ms in range(0, round(1000 * seconds), 50)]


def write_text(path, *lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return Path(path)


def rttm_line(speaker, start, length, recording="clip"):
    return f"SPEAKER {recording} 1 {start} {length} <NA> <NA> {speaker} <NA> <NA>"
