"""Recordings of noise with tables of signals."""

from tests.support.media_files import noise_wav, write_text


def write_table(path, header, rows):
    return write_text(path, header, *(",".join(map(str, row)) for row in rows))


def manifest_of(seconds=4, **tables):
    """A manifest with a recording for each name, whose value is its table's file, or empty for none."""
    rows = [f"{noise_wav(f'{name}.wav', seconds, 8000, seed)},{tables[name]}" for seed, name in enumerate(tables)]
    return write_text("m.csv", "audio,signals", *rows)
