"""A cache described for a person who has just received it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from egocache.plan import MICROSECONDS, SLOT_MICROSECONDS, STEPS_PER_SECOND, count_slots
from egocache.recordings import MAX_TRACKS, SPLITS, covered
from egocache.store.format import SIGNALS, Stream
from egocache.store.reader import Cache, CachedRecording
from egocache.terminal.tables import padded
from egocache.terminal.text import printable
from egocache.terminal.wording import counted, format_size, some_of

SHARES = ("wearer", "others", "background")
HASHES = ("weights", "code", "adapter_saw", "columns")  # too long for the table of streams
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
    recordings = list(cache.recordings.values())
    unfinished = cache.unfinished()
    splits = {}
    for split in SPLITS:
        members = [recording for recording in recordings if recording.split == split]
        if members:
            splits[split] = _amounts(members) | {"boxes": _tracks(members)}
    return {
        "path": cache.path,
        "dataset": cache.dataset,
        "synthetic": cache.synthetic,
        "licence": cache.licence,
        "commands": cache.commands,
        "streams": cache.streams,
        "random_weights": any(stream.random_weights for stream in cache.streams.values()),
        "labels_by": Counter(recording.labels_by for recording in recordings if recording.labels_by),
        "boxes_by": Counter(recording.boxes_by for recording in recordings if recording.boxes_by),
        "bytes": sum(recording.size for recording in recordings),
        "unfinished": unfinished,
        "audits": Counter(outcome for recording in recordings for outcome in recording.audits),
        "splits": splits,
        "recordings": [_recording_facts(recording, recording.id not in unfinished) for recording in recordings],
    }


def describe(cache: Cache, recordings: bool = False) -> str:
    """The cache as text. With `recordings`, a table of them follows."""
    known = facts(cache)
    lines = [*_origin_lines(cache, known), *_state_lines(cache, known)]
    lines += ["", *_streams_table(cache)]
    lines += ["", *_speech_table(known["splits"])]
    lines += ["", *_boxes_table(known["splits"])]
    if known["boxes_by"]:
        lines.append("Offscreen speech leaves out the recordings whose boxes were detected.")
    if recordings:
        lines += ["", *_recordings_table(known["recordings"])]
    # A cache may come from a stranger, and a terminal obeys control characters.
    return "\n".join(printable(line, "?") for line in lines)


def _origin_lines(cache: Cache, known: dict[str, Any]) -> Iterator[str]:
    yield f"cache     {cache.path}, {format_size(known['bytes'])}"
    if cache.synthetic:
        yield f"origin    {cache.dataset}, SYNTHETIC sample data"
        yield f"licence   media: {cache.licence or 'none'}"
    else:
        yield f"origin    {cache.dataset}"
        yield f"licence   media: {cache.licence or 'unknown; ask whoever recorded it'}"
    streams = cache.streams.values()
    yield from dict.fromkeys(f"licence   weights: {stream.licence}" for stream in streams if stream.licence)
    yield from dict.fromkeys(map(_made_by, streams))
    for command in cache.commands:
        yield f"command   {command}"


def _made_by(stream: Stream) -> str:
    if stream.name == SIGNALS:
        return f"signals   {some_of(stream.columns)}, from tables: their causality is NOT CHECKED"
    if not stream.causality_checked:
        return f"made by   {stream.backbone}, which an earlier release ran: its causality is NOT CHECKED"
    if "code" in stream.settings:
        return f"function  {stream.backbone}, whose source has the SHA-256 {stream.settings['code']!s:.16}"
    warning = ": RANDOM WEIGHTS, so scores mean nothing" if stream.random_weights else ""
    return f"weights   {stream.backbone}, from {stream.source}{warning}"


def _state_lines(cache: Cache, known: dict[str, Any]) -> Iterator[str]:
    unfinished = known["unfinished"]
    if unfinished:
        yield f"state     UNFINISHED in {len(unfinished)} of {len(cache.expected)} recordings: {', '.join(unfinished)}"
    else:
        yield "state     finished"
    for line in _audits(known["audits"], cache):
        yield f"audit     {line}"
    for name, line in MACHINE_MADE.items():
        makers = known[name]
        if makers:
            yield line.format(f"{makers.total()} of {len(cache.recordings)} recordings", some_of(makers, 3))
    recordings = cache.recordings.values()
    unboxed = sum(recording.pooling == "whole-frame" for recording in recordings)
    if unboxed and "people" in cache.streams:
        yield f"pooling   whole frames in {counted(unboxed, 'recording')}, which had no box file"
    bare = sum(SIGNALS in recording.arrays and not recording.signals_id for recording in recordings)
    if bare:
        yield f"signals   none in {counted(bare, 'recording')}, which had no table"
    unworn = sum(recording.labelled and recording.wearer is None for recording in recordings)
    if unworn:
        yield f"wearer    none in {counted(unworn, 'recording')}, so fit heads with --wearer each"


def _audits(counts: Counter[str], cache: Cache) -> Iterator[str]:
    if counts.keys() == {"passed"}:
        made = [stream for stream in cache.streams.values() if stream.name != SIGNALS]
        are_functions = ["code" in stream.settings for stream in made if not stream.has_sides]
        findings = []
        if not all(are_functions):
            findings.append("the model agreed with stock transformers")
        if any(stream.has_sides for stream in made):
            findings.append("the detector agreed with Silero's own model")
        if any(are_functions):
            findings.append("the function repeated its results")
        yield f"passed: {' and '.join(findings)} before every extraction"
    for outcome, words in NOT_AUDITED.items():
        if counts[outcome]:
            share = f"{counts[outcome]} of {len(cache.recordings)} recordings"
            yield f"{words.format(share)}; `egocache audit` can check them"


def _streams_table(cache: Cache) -> list[str]:
    if not cache.streams:
        return ["It holds labels only, and no features."]
    rows = [["stream", "id", "width", "settings"]]
    for stream in cache.streams.values():
        hidden = set(HASHES)
        if stream.settings.keys() & {"code", "layer"}:  # a function or an `hf:` model, which sizes its own frames
            hidden.add("frame_tokens")
        shown = [
            f"{key}={value!r}" for key, value in stream.settings.items() if key not in hidden and value is not None
        ]
        rows.append([stream.name, stream.id, str(stream.width), " ".join(shown)])
    return padded(rows, left=range(4))


def _speech_table(splits: dict[str, Any]) -> list[str]:
    rows = [["split", "recordings", "cutoffs", "hours", *SHARES]]
    for split, amounts in splits.items():
        speech = amounts["speech"]
        shares = [_percent(speech[name]) for name in SHARES] if speech else ["unlabelled", "", ""]
        rows.append([split, str(amounts["recordings"]), f"{amounts['cutoffs']:,}", f"{amounts['hours']:.2f}", *shares])
    return padded(rows)


def _boxes_table(splits: dict[str, Any]) -> list[str]:
    rows = [["split", "with boxes", "coverage", "people a frame", "fragments a track", "offscreen speech"]]
    for split, amounts in splits.items():
        boxes = amounts["boxes"]
        if boxes is None:
            rows.append([split, "0", "", "", "", ""])
            continue
        coverage = _percent(boxes["coverage"])
        crowd = f"{boxes['people_a_frame']:.2f} (max {boxes['most_people']})"
        fragments = f"{boxes['fragments_a_track']:.1f}"
        rows.append([split, str(boxes["recordings"]), coverage, crowd, fragments, _percent(boxes["offscreen_speech"])])
    return padded(rows)


def _recordings_table(recordings: list[dict[str, Any]]) -> list[str]:
    rows = [["recording", "split", "minutes", "labels", "boxes", "finished", "group"]]
    for recording in recordings:
        minutes = f"{recording['cutoffs'] / STEPS_PER_SECOND / 60:.2f}"
        labels = "auto" if recording["labels_by"] else _yes_or_no(recording["labelled"])
        boxes = "auto" if recording["boxes_by"] else _yes_or_no(recording["pooling"] == "boxes")
        finished = _yes_or_no(recording["finished"])
        rows.append([recording["id"], recording["split"], minutes, labels, boxes, finished, recording["group"]])
    return padded(rows, left=(0, 1, 3, 4, 5, 6))


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _yes_or_no(answer: bool) -> str:
    return "yes" if answer else "no"


def _recording_facts(recording: CachedRecording, finished: bool) -> dict[str, Any]:
    return {
        "id": recording.id,
        "split": recording.split,
        "group": recording.group,
        "cutoffs": recording.cutoffs,
        "labelled": recording.labelled,
        "pooling": recording.pooling,
        "finished": finished,
        "labels_by": recording.labels_by,
        "boxes_by": recording.boxes_by,
    }


def _tracks(recordings: list[CachedRecording]) -> dict[str, Any] | None:
    """Who is in view, counted at the frame slots of the recordings that have a box file."""
    people = []  # for each recording, how many are in view at each slot
    tracks = fragments = spoken = unseen = 0
    for recording in recordings:
        seen = recording.sightings()
        if seen is None:
            continue
        visible = np.zeros((count_slots(recording.cutoffs), MAX_TRACKS), bool)
        visible[seen["slot"], seen["person"]] = True
        people.append(visible.sum(1))
        tracks += visible.any(0).sum()
        fragments += visible[0].sum() + (visible[1:] & ~visible[:-1]).sum()
        if recording.boxes_by:  # detected tracks are not tied to speakers
            continue
        for said in recording.speech():
            if said.person == recording.wearer:
                continue
            during = visible[_first_slot_from(said.start_us) : _first_slot_from(said.end_us)]
            in_view = during[:, said.person].sum() if 0 <= said.person < MAX_TRACKS else 0
            spoken += len(during)
            unseen += len(during) - in_view
    if not people:
        return None
    counts = np.concatenate(people)
    return {
        "recordings": len(people),
        "coverage": (counts > 0).mean(),
        "people_a_frame": counts.mean(),
        "most_people": counts.max(),
        "fragments_a_track": fragments / max(tracks, 1),
        "offscreen_speech": unseen / spoken if spoken else None,
    }


def _first_slot_from(time_us: int) -> int:
    return max(0, -(-time_us // SLOT_MICROSECONDS))


def _amounts(recordings: list[CachedRecording]) -> dict[str, Any]:
    cutoffs = sum(recording.cutoffs for recording in recordings)
    return {
        "recordings": len(recordings),
        "cutoffs": cutoffs,
        "hours": cutoffs / STEPS_PER_SECOND / 3600,
        "speech": _speech_shares([recording for recording in recordings if recording.labelled]),
    }


def _speech_shares(labelled: list[CachedRecording]) -> dict[str, float | None] | None:
    """The share of the time that each class of speech takes. The wearer's is of the recordings that have one."""
    total = worn = wearer = others = anyone = 0
    for recording in labelled:
        length = recording.cutoffs * MICROSECONDS // STEPS_PER_SECOND
        total += length
        if recording.wearer is not None:
            worn += length
        by_wearer: list[tuple[int, int]] = []
        by_others: list[tuple[int, int]] = []
        for said in recording.speech():
            spans = by_wearer if said.person == recording.wearer else by_others
            spans.append((said.start_us, min(said.end_us, length)))
        wearer += covered(by_wearer)
        others += covered(by_others)
        anyone += covered(by_wearer + by_others)
    if not total:
        return None
    return {"wearer": wearer / worn if worn else None, "others": others / total, "background": 1 - anyone / total}
