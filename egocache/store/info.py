"""A cache described for a person who has just received it."""

from collections import Counter

import numpy as np

from egocache.plan import MICROSECONDS, SLOT_MICROSECONDS, STEPS_PER_SECOND, count_slots
from egocache.recordings import MAX_TRACKS, SPLITS, covered
from egocache.store.reader import Cache, CachedRecording

NOT_AUDITED = {
    "skipped": "NOT AUDITED in {}, which were extracted without it",
    "incomplete": "NOT AUDITED in {}, because transformers failed as the reference",
    "unrecorded": "unknown for {}, which were extracted before caches recorded it",
}


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def describe(cache: Cache) -> str:
    streams = cache.streams.values()
    lines = [
        f"cache     {cache.path}, {format_size(sum(recording.size for recording in cache.recordings.values()))}",
        f"origin    {cache.dataset}" + ", SYNTHETIC sample data" * cache.synthetic,
        f"licence   media: {cache.licence or ('none' if cache.synthetic else 'unknown; ask whoever recorded it')}",
        *dict.fromkeys(f"licence   weights: {stream.licence}" for stream in streams if stream.licence),
        *dict.fromkeys(
            f"weights   {s.backbone}, from {s.source}" + ": RANDOM WEIGHTS, so scores mean nothing" * s.random_weights
            for s in streams
        ),
    ]
    unfinished = cache.unfinished()
    state = f"UNFINISHED in {len(unfinished)} of {len(cache.expected)} recordings: {', '.join(unfinished)}"
    lines.append(f"state     {state if unfinished else 'finished'}")
    lines += (f"audit     {line}" for line in _audits(cache))
    if whole := sum(recording.pooling == "whole-frame" for recording in cache.recordings.values()):
        lines += [f"pooling   whole frames in {whole} recording(s), which had no box file"] * (
            "people" in cache.streams
        )

    lines += ["", f"{'stream':8}{'id':34}{'width':7}settings"]
    for stream in streams:
        given = {key: value for key, value in stream.settings.items() if key not in ("weights", "adapter_saw")}
        shown = (f"{key}={value!r}" for key, value in given.items() if value is not None)
        lines.append(f"{stream.name:8}{stream.id:34}{stream.width:<7}{' '.join(shown)}")

    lines += ["", f"{'split':8}recordings    cutoffs    hours   wearer   others  background"]
    for split in SPLITS:
        if members := [recording for recording in cache.recordings.values() if recording.split == split]:
            cutoffs = sum(recording.cutoffs for recording in members)
            hours = cutoffs / STEPS_PER_SECOND / 3600
            lines.append(f"{split:8}{len(members):10}{cutoffs:11,}{hours:9.2f}{_shares(members)}")
    lines += ["", f"{'split':8}with boxes   coverage   people a frame   fragments a track   offscreen speech"]
    for split in SPLITS:
        if members := [recording for recording in cache.recordings.values() if recording.split == split]:
            lines.append(f"{split:8}{_tracks(members)}")
    # A cache may come from a stranger, and a terminal obeys control characters.
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)


def _audits(cache: Cache) -> list[str]:
    counts = Counter(outcome for recording in cache.recordings.values() for outcome in recording.audits)
    if counts.keys() == {"passed"}:
        return ["passed: the model agreed with stock transformers before every extraction"]
    return [
        f"{words.format(f'{counts[outcome]} of {len(cache.recordings)} recordings')}; `egocache audit` can check them"
        for outcome, words in NOT_AUDITED.items()
        if counts[outcome]
    ]


def _tracks(recordings: list[CachedRecording]) -> str:
    """Counted at the frame slots of the recordings that have a box file."""
    people, boxed = [], 0
    tracks = fragments = spoken = unseen = 0
    for recording in recordings:
        if (seen := recording.sightings()) is None:
            continue
        visible = np.zeros((count_slots(recording.cutoffs), MAX_TRACKS), bool)
        visible[seen["slot"], seen["person"]] = True
        people.append(visible.sum(1))
        boxed, tracks = boxed + 1, tracks + visible.any(0).sum()
        fragments += visible[0].sum() + (visible[1:] & ~visible[:-1]).sum()
        for said in (said for said in recording.speech() if said.person != recording.wearer):
            during = visible[slice(*(max(0, -(-time // SLOT_MICROSECONDS)) for time in (said.start_us, said.end_us)))]
            spoken += len(during)
            unseen += len(during) - (during[:, said.person].sum() if 0 <= said.person < MAX_TRACKS else 0)
    if not boxed:
        return f"{0:10}"
    counts = np.concatenate(people)
    crowd, offscreen = f"{counts.mean():.2f} (max {counts.max()})", f"{unseen / spoken:.1%}" if spoken else "-"
    return f"{boxed:10}{(counts > 0).mean():11.1%}{crowd:>17}{fragments / max(tracks, 1):20.1f}{offscreen:>19}"


def _shares(recordings: list[CachedRecording]) -> str:
    total = wearer = others = anyone = 0
    for recording in (recording for recording in recordings if recording.wearer is not None):
        length = recording.cutoffs * MICROSECONDS // STEPS_PER_SECOND
        spans = [
            (said.person == recording.wearer, (said.start_us, min(said.end_us, length))) for said in recording.speech()
        ]
        total += length
        wearer += covered(span for own, span in spans if own)
        others += covered(span for own, span in spans if not own)
        anyone += covered(span for _, span in spans)
    return f"{wearer / total:9.1%}{others / total:9.1%}{1 - anyone / total:12.1%}" if total else "   unlabelled"
