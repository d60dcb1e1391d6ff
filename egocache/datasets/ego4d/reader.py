"""The clips of Ego4D's audio-visual diarization benchmark, in EgoSpeak's split."""

import math
import tomllib
from collections.abc import Iterator
from functools import cache, partial
from importlib import resources
from pathlib import Path

import numpy as np

from egocache.channels import Channel
from egocache.datasets.ego4d.labels import WEARER, Clip, read_clips
from egocache.datasets.manifest.agreement import are_astray
from egocache.datasets.manifest.labels import CORNERS
from egocache.datasets.people import anonymise
from egocache.errors import EgocacheError, log
from egocache.files.hashes import hash_bytes
from egocache.media.probe import probe_audio, require_video
from egocache.plan import MICROSECONDS
from egocache.recordings import Box, Dataset, Recording, VideoSource, align, covered
from egocache.settings import DETECT
from egocache.terminal.wording import counted, explain_path, some_of

LICENCE = "Ego4D licence agreement: this cache may go to Ego4D licence holders only"
# Boxes are in the pixels of their own clips, so these pairs never mix.
FOLDERS = {"clips": "annotations", "clips_540ss": "annotations_540ss"}
LABEL_FILES = ("av_train.json", "av_val.json")
VERSIONS = ("v2", "v2_1", "v1")  # the downloader's folders, in order of preference
FRAME_RATE = 30
DEV_ONE_IN = 8


@cache
def egospeak_split() -> dict[str, str]:
    """Train or test, by clip."""
    listing = resources.files("egocache.datasets.ego4d") / "splits.toml"
    clips_by_split = tomllib.loads(listing.read_text("utf-8"))
    return {uid: split for split, uids in clips_by_split.items() for uid in uids}


def is_dev_video(video_uid: str) -> bool:
    return int(hash_bytes(video_uid.encode()), 16) % DEV_ONE_IN == 0


def read_ego4d(root: Path, channel: Channel, boxes: str | None) -> Dataset:
    if boxes not in (None, DETECT):
        raise EgocacheError(f"--boxes {boxes}: Ego4D has only one kind of box; leave the option out, or give {DETECT}")
    sides = egospeak_split()
    media, labels = _choose_folders(_choose_version(root))
    clips: dict[str, Clip] = {}
    for path in (labels / name for name in LABEL_FILES):
        if path.is_file():
            clips |= {clip.uid: clip for clip in read_clips(path, sides)}
        else:
            log.warning(f"{path} is absent, and both train and test draw on it")
    downloaded = _downloaded(media)
    absent = sorted(sides.keys() - downloaded)
    if absent:
        log.warning(f"{len(absent)} of the split's {len(sides)} clips are absent from {media}: {some_of(absent)}")
    unlisted = sorted(downloaded - clips.keys())
    if unlisted:
        log.warning(f"leaving out {counted(len(unlisted), 'clip')} not listed in {labels}: {some_of(unlisted)}")
    if len(unlisted) == len(downloaded):
        raise EgocacheError(f"{labels}: lists none of the clips in {media}")

    # From the annotations, not the downloads, so that a clip's split is the same for everyone.
    tested = {clip.video for clip in clips.values() if sides[clip.uid] == "test"}
    shared = tested & {clip.video for clip in clips.values() if sides[clip.uid] == "train"}
    if shared:
        log.warning(
            f"EgoSpeak's split puts clips of {counted(len(shared), 'source video')} in both train and test: "
            + ", ".join(sorted(shared))
        )
    boxed = boxes != DETECT
    dataset = Dataset("ego4d", LICENCE, channel=channel, boxes=boxes)
    for uid in sorted(downloaded & clips.keys()):
        clip = clips[uid]
        split = "dev" if clip.video not in tested and is_dev_video(clip.video) else sides[uid]
        dataset.add(uid, partial(_read_clip, media / f"{uid}.mp4", clip, split, channel, boxed))
    used = [clips[recording.id] for recording in dataset.recordings]
    _report_coverage(dataset.recordings, used, boxed)
    return dataset


def _downloaded(folder: Path) -> set[str]:
    return {path.stem for path in folder.glob("*.mp4")} & egospeak_split().keys()


def _choose_version(root: Path) -> Path:
    present = [root / name for name in VERSIONS if (root / name).is_dir()]
    with_clips = [folder for folder in present if any(_downloaded(folder / media) for media in FOLDERS)]
    chosen = [*with_clips, *present, root][0]
    if chosen.resolve().name == "v1":
        log.warning(
            f"{chosen}: is Ego4D's first release, and its labels may differ from those of v2. To get v2, run "
            "`ego4d --version v2 --datasets annotations clips --benchmarks av`"
        )
    return chosen


def _choose_folders(root: Path) -> tuple[Path, Path]:
    """The pair with the most clips; on a tie, the full-size one."""
    pairs = [(root / media, root / labels) for media, labels in FOLDERS.items() if _downloaded(root / media)]
    if not pairs:
        raise EgocacheError(
            f"{root}: no Ego4D here (no clip of EgoSpeak's split in {' or '.join(FOLDERS)}). {explain_path(root)}.\n"
            "Give the downloader's folder as --root, or set EGO4D_ROOT"
        )
    labelled = [(media, labels) for media, labels in pairs if any((labels / name).is_file() for name in LABEL_FILES)]
    if not labelled:
        media, labels = pairs[0]
        raise EgocacheError(
            f"{labels}: holds neither {' nor '.join(LABEL_FILES)}; {media.name} needs {labels.name}, "
            "whose boxes are at its scale"
        )
    return max(labelled, key=lambda pair: len(_downloaded(pair[0])))


def _read_clip(path: Path, clip: Clip, split: str, channel: Channel, boxed: bool) -> Recording:
    picture = require_video(path)
    duration, audio, video = align(probe_audio(path), picture)
    is_annotated = clip.speech is not None or clip.tracks
    boxes = _boxes(clip, video[0]) if boxed and is_annotated else None
    end = round(duration * MICROSECONDS)
    speech = None if clip.speech is None else [said._replace(end_us=min(said.end_us, end)) for said in clip.speech]
    annotations = anonymise(speech, WEARER, boxes, path)
    return Recording(clip.uid, split, clip.video, duration, audio, video, channel, annotations)


def _boxes(clip: Clip, video: VideoSource) -> Iterator[Box]:
    """Frames count from the picture's first, which may come after the sound's start."""
    first = math.ceil((video.offset + video.start) * MICROSECONDS)
    frames = round((video.end - video.start) * FRAME_RATE)
    for person, rows in clip.tracks:
        for frame, x, y, width, height in (rows * (1, *video.stretch, *video.stretch)).tolist():
            if 0 <= frame < frames and width > 0 and height > 0:
                time_us = first + math.ceil(frame * MICROSECONDS / FRAME_RATE)
                yield Box(time_us, person, x, y, x + width, y + height)


def _report_coverage(recordings: list[Recording], clips: list[Clip], boxed: bool) -> None:
    annotated = [recording for recording in recordings if recording.annotations.speech is not None]
    wearer = others = silent = unseen = astray = 0
    for recording in annotated:
        labels = recording.annotations
        assert labels.speech is not None and recording.picture is not None
        wearer += covered((said.start_us, said.end_us) for said in labels.speech if said.person == labels.wearer)
        others += covered((said.start_us, said.end_us) for said in labels.speech if said.person != labels.wearer)
        silent += not labels.speech
        if labels.boxes is None:  # they will be detected
            continue
        unseen += not labels.tracks
        corners = np.stack([labels.boxes[side] for side in CORNERS], 1)
        astray += int(are_astray(corners, recording.picture).sum())
    and_unseen = f" and {unseen} no boxes" if boxed else ""
    total = float(sum(recording.duration for recording in annotated) * MICROSECONDS) or 1
    log.warning(
        f"Ego4D labels: {len(annotated)} of {len(recordings)} clips are annotated; the wearer speaks "
        f"{wearer / total:.1%} of their time and others {others / total:.1%}; "
        f"{silent} have no speech{and_unseen}"
    )
    log.warning(
        f"Ego4D flags: we use {counted(sum(not clip.valid for clip in clips), 'clip')} not marked `valid` and "
        f"{counted(sum(clip.suspect_tracks for clip in clips), '`suspect` track')}, "
        f"and ignore {sum(clip.missing_voices for clip in clips)} `missing_voice_segments`"
    )
    if astray:
        log.warning(f"{astray} of the boxes lie outside their picture; are the annotations for clips of this size?")
