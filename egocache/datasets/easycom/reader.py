"""EasyCom's one-minute files, joined into unbroken recordings."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

from egocache.channels import Channel
from egocache.datasets.easycom import inventory, labels
from egocache.datasets.easycom.inventory import AUDIO, BOXES, SPEECH, VIDEO, file_path, sessions, unbroken_runs
from egocache.datasets.people import anonymise
from egocache.errors import EgocacheError, log
from egocache.media.display import easycom_banner
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer, require_audio, require_video
from egocache.recordings import Box, Dataset, Recording, VideoSource
from egocache.terminal.wording import counted, explain_path

FRONT_MICROPHONE = 2
Minutes = set[tuple[int, str]]  # session and file stem


def read_easycom(root: Path, channel: Channel, boxes: str | None) -> Dataset:
    boxes = boxes or "face"
    box_kind = BOXES.get(boxes)  # None where the boxes are detected
    root = root.parent if root.name == "Main" else root
    if not (root / "Main").is_dir():
        raise EgocacheError(
            f"{root}: no EasyCom here, since there is no Main folder. {explain_path(root)}.\n"
            "Give EasyCom's folder as --root or in EASYCOM_ROOT, or write a small stand-in with `egocache sample DIR`"
        )
    synthetic = (root / inventory.SYNTHETIC_MARK).exists()
    present = {kind: _present(root, kind, synthetic) for kind in (AUDIO, VIDEO, SPEECH, box_kind) if kind}
    usable = _usable(root, present, box_kind)
    licence = None if synthetic else "CC BY-NC 4.0"
    dataset = Dataset("easycom", licence, synthetic, channel=channel or FRONT_MICROPHONE, boxes=boxes)
    for session in sessions():
        for stems in unbroken_runs(stem for number, stem in usable if number == session):
            name = f"session-{session:02d}_{stems[0]}"
            dataset.add(name, partial(_read_run, dataset, root, present, name, session, stems))
    return dataset


def _present(root: Path, kind: str, synthetic: bool) -> Minutes:
    """The minutes for which a kind of file was downloaded. A session of nothing but LFS pointers was not."""
    found: Minutes = set()
    absent: dict[int, list[str]] = {}
    pointers = 0
    for number, session in sessions().items():
        pattern = file_path(root, kind, number, "[0-9][0-9]-[0-9][0-9]-[0-9][0-9][0-9]")
        paths = list(pattern.parent.glob(pattern.name))
        if all(is_lfs_pointer(path) for path in paths):
            pointers += len(paths)
            paths = []
        found |= {(number, path.stem) for path in paths}
        stems = [stem for stem in session.seconds if (number, stem) not in found]
        if stems:
            absent[number] = stems
    why = f"; {pointers} of them are each {LFS_CAUSE}" if pointers else ""
    if kind == AUDIO and not found:
        raise EgocacheError(f"{root / 'Main' / kind}: holds no usable WAV, and those set every file's place{why}")
    if absent and (pointers or not synthetic):
        total = len(inventory.all_files())
        log.warning(f"{kind}: {sum(map(len, absent.values()))} of {total} files are absent ({_list(absent)}){why}")
    return found


def _list(absent: dict[int, list[str]]) -> str:
    whole = [number for number, stems in absent.items() if len(stems) == len(sessions()[number].seconds)]
    parts = [f"all of session {', '.join(map(str, whole))}"] if whole else []
    for number, stems in absent.items():
        if number not in whole:
            spans = (run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in unbroken_runs(stems))
            parts.append(f"session {number}: {', '.join(spans)}")
    return "; ".join(parts)


def _usable(root: Path, present: dict[str, Minutes], box_kind: str | None) -> Minutes:
    """A missing transcript must not pass for silence, nor a missing video for darkness."""
    usable = set(present[AUDIO])
    for kind, without in ((VIDEO, "audio-only"), (SPEECH, "unlabelled")):
        if not present[kind]:
            log.warning(f"no {kind} at all: the recordings are {without}")
            continue
        lacking = sorted(usable - present[kind])
        if lacking:
            log.warning(
                f"leaving out {counted(len(lacking), 'minute')} with no {kind} file; "
                f"the first missing one is {file_path(root, kind, *lacking[0])}"
            )
            usable &= present[kind]
    if not usable:
        raise EgocacheError(f"{root}: no minute has its WAV, its video and its transcript together")
    if box_kind and present[VIDEO] and usable - present[box_kind]:
        log.warning(f"nobody is visible in a minute without {box_kind}; a recording with none pools whole frames")
    return usable


def _read_run(
    dataset: Dataset, root: Path, present: dict[str, Minutes], name: str, session: int, stems: list[str]
) -> Recording:
    def paths(kind: str) -> list[Path]:
        return [file_path(root, kind, session, stem) for stem in stems if (session, stem) in present[kind]]

    with ThreadPoolExecutor(8) as pool:
        sounds = list(pool.map(require_audio, paths(AUDIO)))
        pictures = list(pool.map(_probe_picture, paths(VIDEO)))
    *offsets, duration = itertools.accumulate((sound.end for sound in sounds), initial=Fraction(0))
    audio = tuple(replace(sound, offset=offset) for sound, offset in zip(sounds, offsets, strict=True))
    video = tuple(
        replace(picture, offset=sound.offset, end=min(picture.end, sound.end))
        for picture, sound in zip(pictures, audio, strict=False)
    )
    speech = []
    for path, sound in zip(paths(SPEECH), audio, strict=False):
        speech += labels.read_speech(path, sound)
    boxes = _read_boxes(root, dataset.boxes, present, session, video)
    annotations = anonymise(speech if present[SPEECH] else None, str(inventory.WEARER), boxes, root)
    split = sessions()[session].split
    return Recording(name, split, f"session-{session:02d}", duration, audio, video, dataset.channel, annotations)


def _read_boxes(
    root: Path, kind: str | None, present: dict[str, Minutes], session: int, video: Sequence[VideoSource]
) -> Iterator[Box] | None:
    """The boxes of these minutes, or None if none has a file of that kind or the faces are to be detected."""
    if kind is None or kind not in BOXES:
        return None
    boxed = [source for source in video if (session, source.path.stem) in present[BOXES[kind]]]
    if not boxed:
        return None
    return (box for source in boxed for box in labels.read_boxes(root, kind, session, source))


def _probe_picture(path: Path) -> VideoSource:
    source = require_video(path)
    return replace(source, banner=easycom_banner(source.height, source.width))
