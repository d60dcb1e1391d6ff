"""Formats that don't state their own rate. FFmpeg would assume one, and every time would be wrong."""

from collections.abc import Mapping
from pathlib import Path

from egocache.recordings import MediaError

PCM = [f"{kind}{order}" for kind in ("s16", "s24", "s32", "u16", "u24", "u32", "f32", "f64") for order in ("le", "be")]
RAW_SOUND = (*PCM, "s8", "u8", "alaw", "mulaw", "vidc", "g726", "g726le", "aptx", "aptx_hd", "dfpwm")
RAW_SUFFIXES = (".pcm", ".raw")  # FFmpeg knows no sound format by these


def require_rate(source: str, format: str | None, options: Mapping[str, str]) -> None:
    """Refuse a raw stream unless FFmpeg's options say how fast it runs."""
    if format == "rawvideo" and "framerate" not in options:
        raise MediaError(f"{source}: raw video doesn't state its rate; give it, as in --option framerate=30")
    if format not in RAW_SOUND:
        return
    layout = "--option ch_layout=stereo"
    if "sample_rate" not in options:
        raise MediaError(
            f"{source}: raw {format} sound doesn't state its rate; give it, as in --option sample_rate=16000. "
            f"If it has two channels, add {layout}"
        )
    for ignored in ("channels", "ac"):
        if options.get(ignored, "1") != "1" and "ch_layout" not in options:
            raise MediaError(f"{source}: FFmpeg ignores `{ignored}` for raw sound; give a layout, as in {layout}")


def refuse_raw_file(path: Path, format: str | None = None) -> None:
    """`format` is FFmpeg's guess, once the file is open. Before that, only the file's name is judged."""
    if format is None and path.suffix.lower() in RAW_SUFFIXES and not _is_wav(path):
        format = "s16le"
    if format not in RAW_SOUND:
        return
    raise MediaError(
        f"{path}: is raw sound, which doesn't state its rate. Convert it with your own rate and channels, as in "
        f"`ffmpeg -f {format} -sample_rate 16000 -ch_layout mono -i OLD NEW.wav`, "
        f"or give `heads live` --format {format} --option sample_rate=16000"
    )


def _is_wav(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"RIFF"
