"""Small folders for `prepare`."""

import zlib
from pathlib import Path

import egocache
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text

MANIFEST = Path("study/manifest.csv")


def fill(*names):
    """Write a small, valid file of each name under raw/. No two hold the same media."""
    for name in names:
        (path := Path("raw", name)).parent.mkdir(parents=True, exist_ok=True)
        seed = zlib.crc32(name.encode())
        if path.suffix.lower() == ".mkv":
            write_media(path, noise_frames(1, seed))
        elif path.suffix.lower() == ".wav":
            noise_wav(path, 1, seed=seed)
        elif path.suffix == ".rttm":
            write_text(path, rttm_line("Ann", 0.1, 0.3, "<NA>"), rttm_line("Bo", 0.5, 0.3, "<NA>"))
        elif "box" in name:
            write_text(path, "Time;Person;x1;y1;x2;y2", "0,5;Bo;30;10;60;30")
        else:
            write_text(path, *(("speaker,start,end", "Ann,0.1,0.4") if path.suffix == ".csv" else ("Some words.",)))


def prepare(out="study", **options):
    return egocache.prepare("raw", out, **options)


def column(done, name):
    return {id: cells.get(name, "").replace("../raw/", "") for id, cells in done.recordings.items()}
