"""The AMI meetings in their standard split, from a clone of pyannote/AMI-diarization-setup. They have no wearer."""

from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

from egocache.channels import Channel
from egocache.datasets.manifest.labels import rttm_rows
from egocache.datasets.people import anonymise
from egocache.datasets.text import as_printable, parse_microseconds, read_fields
from egocache.errors import EgocacheError, log
from egocache.media.probe import require_audio
from egocache.plan import MICROSECONDS
from egocache.recordings import (
    SPLITS,
    AudioSource,
    Dataset,
    MediaError,
    Recording,
    align,
    ami_series,
    check_cutoffs,
    check_stated_length,
)
from egocache.terminal.wording import explain_path

LICENCE = (
    "CC BY 4.0, from the AMI Meeting Corpus (Carletta et al. 2005). The word labels and the split come through "
    "pyannote/AMI-diarization-setup (Apache-2.0; Landini et al. 2022)"
)
CLONE = "AMI-diarization-setup"
SOUND_FOLDERS = ("amicorpus", "pyannote/amicorpus")  # the download script writes wherever it is run
MAX_SHORTFALL = 1  # seconds by which a meeting's sound may end before its UEM does


def read_ami(root: Path, channel: Channel, boxes: str | None, sound: bool = True) -> Dataset:
    if boxes is not None:
        raise EgocacheError(f"--boxes {boxes}: AMI has no boxes; leave the option out")
    root = root / CLONE if (root / CLONE).is_dir() else root
    if not (root / "lists").is_dir():
        raise EgocacheError(
            f"{root}: no AMI here, since there is no lists folder. {explain_path(root)}.\n"
            f"Run `git clone https://github.com/pyannote/{CLONE}`, and give that folder as --root or in AMI_ROOT"
        )
    dataset = Dataset("ami", LICENCE, channel=channel, sound_at=f"{root / _sound_file(SOUND_FOLDERS[0], 'ID')}")
    for name, split in sorted(_meetings(root).items()):
        sound_path = _find_sound(root, name) if sound else None
        dataset.add(name, partial(_read_meeting, root, name, split, sound_path, channel))
    log.warning("AMI has no wearer, so fit heads with --wearer each")
    return dataset


def _sound_file(folder: str, name: str) -> Path:
    return Path(folder, name, "audio", f"{name}.Mix-Headset.wav")


def _find_sound(root: Path, name: str) -> Path | None:
    paths = (root / _sound_file(folder, name) for folder in SOUND_FOLDERS)
    return next(filter(Path.is_file, paths), None)


def _meetings(root: Path) -> dict[str, str]:
    """The split of each meeting."""
    splits: dict[str, str] = {}
    for split in SPLITS:
        path = root / "lists" / f"{split}.meetings.txt"
        lines = list(read_fields(path))
        if not lines:
            raise EgocacheError(f"{path}: lists no meeting; restore it with `git checkout`")
        for where, fields in lines:
            name = as_printable(fields[0])
            if len(fields) > 1 or not name.isalnum() or len(name) > 100:
                raise EgocacheError(f"{where}: is not the name of one meeting, such as ES2002a")
            if splits.setdefault(name, split) != split:
                raise EgocacheError(f"{where}: {name} is in both {splits[name]} and {split}")
    return splits


def _length(path: Path, name: str) -> Fraction:
    """A UEM file gives the stretches that were labelled. AMI's each give the whole meeting."""
    lines = list(read_fields(path))
    where, fields = lines[0] if len(lines) == 1 else ("", [])
    if len(fields) != 4 or as_printable(fields[0]) != name:
        raise EgocacheError(f"{path}: must hold one line for the whole meeting, such as `{name} 1 0.000 1113.845`")
    start, end = fields[2:]
    if parse_microseconds(start, "the start", where):
        raise EgocacheError(f"{where}: starts at {start} s, and a meeting must be labelled from 0")
    length = Fraction(parse_microseconds(end, "the end", where), MICROSECONDS)
    check_cutoffs(path, length)
    return length


def _read_meeting(root: Path, name: str, split: str, sound: Path | None, channel: Channel) -> Recording:
    uem = root / "uems" / split / f"{name}.uem"
    length = _length(uem, name)
    path = root / "only_words" / "rttms" / split / f"{name}.rttm"
    rows = list(rttm_rows(path))
    named = {meeting for meeting, _ in rows}
    if named != {name}:
        found = f"holds the speech of {min(named - {name})}" if named else "holds no speech"
        raise EgocacheError(f"{path}: {found}, and should hold that of {name}; restore it with `git checkout`")
    last_us = max(said.end_us for _, said in rows)
    check_stated_length(uem, length, path, last_us, "Restore both files with `git checkout`")
    annotations = anonymise((said for _, said in rows), None, None, path)
    audio = (_sound(sound, length),) if sound else ()
    return Recording(name, split, ami_series(name), length, audio, (), channel, annotations)


def _sound(path: Path, length: Fraction) -> AudioSource:
    """The UEM sets the length even here, so that a meeting has the same cutoffs with and without its sound."""
    heard, (source,), _ = align(require_audio(path), None)
    if heard < length - MAX_SHORTFALL:
        raise MediaError(f"{path}: lasts {float(heard):.1f} s of the meeting's {float(length):.1f}; download it again")
    return replace(source, end=length - source.offset, cut=True) if heard > length else source
