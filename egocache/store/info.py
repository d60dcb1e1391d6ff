"""A cache described for a person who has just received it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from egocache.features.identity import is_custom
from egocache.plan import MICROSECONDS, SLOT_MICROSECONDS, STEPS_PER_SECOND, count_slots
from egocache.recordings import MAX_TRACKS, SPLITS, covered
from egocache.store.format import MAKERS, Stream
from egocache.store.reader import Cache, CachedRecording
from egocache.terminal.wording import counted, format_size, some_of

SHARES = {"wearer": 9, "others": 9, "background": 12}  # the width of each column
HASHES = ("weights", "code", "adapter_saw")  # too long for the table of streams
NOT_AUDITED = {
    "skipped": "NOT AUDITED in {}, which were extracted without it",
    "incomplete": "NOT AUDITED in {}, because transformers failed as the reference",
    "unrecorded": "unknown for {}, which were extracted before caches recorded it",
}
MACHINE_MADE = {
    "labels_by": "labels    MACHINE-MADE in {}, by {}",
    "boxes_by": "boxes     DETECTED in {}, by {}; the tracks are not tied to speakers",
}


def facts(cache: Cache) -> dict[str, Any]:
    """All that `egocache info` shows, as plain data."""
    recordings, unfinished = list(cache.recordings.values()), cache.unfinished()
    splits = {split: [each for each in recordings if each.split == split] for split in SPLITS}
    return {
        **{name: getattr(cache, name) for name in ("path", "dataset", "synthetic", "licence", "streams")},
        "random_weights": any(stream.random_weights for stream in cache.streams.values()),
        **{name: Counter(filter(None, (getattr(each, name) for each in recordings))) for name in MAKERS},
        "bytes": sum(each.size for each in recordings),
        "unfinished": unfinished,
        "audits": Counter(outcome for each in recordings for outcome in each.audits),
        "splits": {split: _amounts(own) | {"boxes": _tracks(own)} for split, own in splits.items() if own},
        "recordings": [
            {"id": each.id, "split": each.split, "group": each.group, "cutoffs": each.cutoffs}
            | {"labelled": each.labelled, "pooling": each.pooling, "finished": each.id not in unfinished}
            | {name: getattr(each, name) for name in MAKERS}
            for each in recordings
        ],
    }


def describe(cache: Cache, recordings: bool = False) -> str:
    """The cache as text. With `recordings`, a table of them follows."""
    known, streams = facts(cache), cache.streams.values()
    unfinished = known["unfinished"]
    state = f"UNFINISHED in {len(unfinished)} of {len(cache.expected)} recordings: {', '.join(unfinished)}"
    lines = [
        f"cache     {cache.path}, {format_size(known['bytes'])}",
        f"origin    {cache.dataset}" + ", SYNTHETIC sample data" * cache.synthetic,
        f"licence   media: {cache.licence or ('none' if cache.synthetic else 'unknown; ask whoever recorded it')}",
        *dict.fromkeys(f"licence   weights: {stream.licence}" for stream in streams if stream.licence),
        *dict.fromkeys(map(_made_by, streams)),
        f"state     {state if unfinished else 'finished'}",
        *(f"audit     {line}" for line in _audits(known["audits"], cache)),
    ]
    for name, line in MACHINE_MADE.items():
        if makers := known[name]:
            lines.append(line.format(f"{makers.total()} of {len(cache.recordings)} recordings", some_of(makers, 3)))
    if "people" in cache.streams and (whole := sum(each["pooling"] == "whole-frame" for each in known["recordings"])):
        lines.append(f"pooling   whole frames in {counted(whole, 'recording')}, which had no box file")

    if unworn := sum(each.labelled and each.wearer is None for each in cache.recordings.values()):
        lines.append(f"wearer    none in {counted(unworn, 'recording')}, so fit heads with --wearer each")

    lines += ["", f"{'stream':8}{'id':34}{'width':7}settings" if streams else "It holds labels only, and no features."]
    for stream in streams:
        hidden = (*HASHES, *["frame_tokens"] * is_custom(stream.settings))  # it has no effect on a custom encoder
        given = {key: value for key, value in stream.settings.items() if key not in hidden}
        shown = (f"{key}={value!r}" for key, value in given.items() if value is not None)
        lines.append(f"{stream.name:8}{stream.id:34}{stream.width:<7}{' '.join(shown)}")

    lines += ["", f"{'split':8}recordings    cutoffs    hours   wearer   others  background"]
    for split, own in known["splits"].items():
        shares = _shares_row(own["speech"]) if own["speech"] else "   unlabelled"
        lines.append(f"{split:8}{own['recordings']:10}{own['cutoffs']:11,}{own['hours']:9.2f}{shares}")
    lines += ["", f"{'split':8}with boxes   coverage   people a frame   fragments a track   offscreen speech"]
    lines += (f"{split:8}{_boxes_row(own['boxes'])}" for split, own in known["splits"].items())
    lines += ["Offscreen speech leaves out the recordings whose boxes were detected."] * bool(known["boxes_by"])
    lines += ["", *_recordings_table(known["recordings"])] if recordings else []
    # A cache may come from a stranger, and a terminal obeys control characters.
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)


def _made_by(stream: Stream) -> str:
    if not stream.causality_checked:
        return f"made by   {stream.backbone}, which an earlier release ran: its causality is NOT CHECKED"
    if "code" in stream.settings:
        return f"function  {stream.backbone}, whose source has the SHA-256 {stream.settings['code']!s:.16}"
    warning = ": RANDOM WEIGHTS, so scores mean nothing" * stream.random_weights
    return f"weights   {stream.backbone}, from {stream.source}{warning}"


def _shares_row(shares: dict[str, float | None]) -> str:
    return "".join(("-" if shares[name] is None else f"{shares[name]:.1%}").rjust(SHARES[name]) for name in SHARES)


def _boxes_row(boxes: dict[str, Any] | None) -> str:
    if boxes is None:
        return f"{0:10}"
    crowd = f"{boxes['people_a_frame']:.2f} (max {boxes['most_people']})"
    unseen = "-" if boxes["offscreen_speech"] is None else f"{boxes['offscreen_speech']:.1%}"
    return f"{boxes['recordings']:10}{boxes['coverage']:11.1%}{crowd:>17}{boxes['fragments_a_track']:20.1f}{unseen:>19}"


def _recordings_table(recordings: list[dict[str, Any]]) -> Iterator[str]:
    width = max(map(len, ["recording", *(each["id"] for each in recordings)]))
    yield f"{'recording':{width}}  split  minutes  labels  boxes  finished  group"
    for each in recordings:
        labels, boxes, finished = (
            "yes" if flag else "no" for flag in (each["labelled"], each["pooling"] == "boxes", each["finished"])
        )
        labels, boxes = "auto" if each["labels_by"] else labels, "auto" if each["boxes_by"] else boxes
        minutes = each["cutoffs"] / STEPS_PER_SECOND / 60
        yield f"{each['id']:{width}}  {each['split']:5}{minutes:9.2f}  {labels:8}{boxes:7}{finished:10}{each['group']}"


def _audits(counts: Counter[str], cache: Cache) -> list[str]:
    if counts.keys() == {"passed"}:
        found = {False: "the model agreed with stock transformers", True: "the function repeated its results"}
        kinds = sorted({"code" in stream.settings for stream in cache.streams.values()})
        return [f"passed: {' and '.join(found[kind] for kind in kinds)} before every extraction"]
    return [
        f"{words.format(f'{counts[outcome]} of {len(cache.recordings)} recordings')}; `egocache audit` can check them"
        for outcome, words in NOT_AUDITED.items()
        if counts[outcome]
    ]


def _tracks(recordings: list[CachedRecording]) -> dict[str, Any] | None:
    """Who is in view, counted at the frame slots of the recordings that have a box file."""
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
        tied = () if recording.boxes_by else recording.speech()
        for said in (said for said in tied if said.person != recording.wearer):
            during = visible[slice(*(max(0, -(-time // SLOT_MICROSECONDS)) for time in (said.start_us, said.end_us)))]
            spoken += len(during)
            unseen += len(during) - (during[:, said.person].sum() if 0 <= said.person < MAX_TRACKS else 0)
    if not boxed:
        return None
    counts = np.concatenate(people)
    return {
        "recordings": boxed,
        "coverage": (counts > 0).mean(),
        "people_a_frame": counts.mean(),
        "most_people": counts.max(),
        "fragments_a_track": fragments / max(tracks, 1),
        "offscreen_speech": unseen / spoken if spoken else None,
    }


def _amounts(recordings: list[CachedRecording]) -> dict[str, Any]:
    """How long the recordings are, and the share of the labelled time that each class of speech takes."""
    cutoffs = sum(recording.cutoffs for recording in recordings)
    total = worn = wearer = others = anyone = 0
    for recording in (recording for recording in recordings if recording.labelled):
        length = recording.cutoffs * MICROSECONDS // STEPS_PER_SECOND
        spans = [
            (said.person == recording.wearer, (said.start_us, min(said.end_us, length))) for said in recording.speech()
        ]
        total, worn = total + length, worn + length * (recording.wearer is not None)
        wearer += covered(span for own, span in spans if own)
        others += covered(span for own, span in spans if not own)
        anyone += covered(span for _, span in spans)
    shares = (
        {"wearer": wearer / worn if worn else None, "others": others / total, "background": 1 - anyone / total}
        if total
        else None
    )
    hours = cutoffs / STEPS_PER_SECOND / 3600
    return {"recordings": len(recordings), "cutoffs": cutoffs, "hours": hours, "speech": shares}
