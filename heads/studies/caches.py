"""The caches of a study: what each still lacks, and extracting them together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import egocache
from egocache import EgocacheError, Inputs, Speech, Stream, Summary
from egocache.channels import Channel
from egocache.constants import SIGNALS, STREAM_SETTINGS
from heads.labels.castings import castings

DETECT = "detect"


class Labels(NamedTuple):
    """What a fit takes from one recording besides its features."""

    split: str
    group: str
    cutoffs: int
    wearer: int | None
    speech: tuple[Speech, ...]


@dataclass
class StudyCache:
    """One cache that a study needs, with the streams that its arms read from it."""

    path: Path
    settings: Any  # the `egocache.Settings` that make it, or None for a cache that is taken as it is
    streams: set[str] = field(default_factory=set)
    boxes: str | None = None  # the kind that an arm asks for, in place of the inputs' own
    channel: Channel = None  # likewise

    @property
    def model(self) -> Any:
        """The name of its backbone or its encoder, or the user's function."""
        if self.settings is None:
            return None
        return self.settings.backbone or self.settings.audio_encoder or self.settings.visual_encoder

    @cached_property
    def missing(self) -> list[str]:
        """The streams that were absent or unfinished when the study began."""
        if self.settings is None:
            return []
        if not is_begun(self.path):
            return sorted(self.streams)
        cache = egocache.open_cache(self.path)
        for name in (self.streams - {SIGNALS}) & cache.streams.keys():  # no setting decides the signals
            self._require_match(cache.streams[name])
        return sorted(name for name in self.streams if name not in cache.streams or cache.unfinished([name]))

    def _require_match(self, stream: Stream) -> None:
        asked = {}
        if not self.settings.has_custom_encoder:  # such a model's hash is in the cache's name
            asked["backbone"] = self.model
        if self.boxes and stream.name == "people":
            asked["boxes"] = self.boxes
        if self.settings.backbone:
            asked["dtype"] = self.settings.dtype
        asked |= {key: getattr(self.settings, key) for key in STREAM_SETTINGS[stream.name]}
        mismatches = egocache.mismatches(stream, asked)
        if mismatches:
            key, stored, wanted = mismatches[0]
            raise EgocacheError(f"{self.path}: has {key} {stored!r}, not {wanted!r}; choose other --caches")

    def lacks_recordings(self, summary: Summary) -> bool:
        """Whether the inputs have gained recordings since this finished cache was made, or have outdated some."""
        held = set(egocache.open_cache(self.path).expected)
        has_gained = summary.recordings > len(held) or not summary.labels.keys() <= held
        return has_gained or bool(summary.outdated)

    def lacks_labels(self, summary: Summary | None) -> bool:
        """Whether its labels are absent or unfinished, or differ from those of the planned extraction."""
        if self.settings is None:
            return False
        if not is_begun(self.path) or egocache.open_cache(self.path).unfinished([]):
            return True
        return summary is not None and _planned_labels(summary) != self._stored_labels()

    def cutoffs_by_split(self, summary: Summary | None, wearer: str) -> Counter[str]:
        """The rows of a fit. The cache is either finished, or has this summary of its planned extraction."""
        if summary and wearer != "each":
            return Counter(summary.cutoffs_by_split)
        recordings = _planned_labels(summary) if summary else self._stored_labels()
        counts = Counter[str]()
        for labels in recordings.values():
            wearers = 1
            if wearer == "each":
                wearers = len(castings("", labels.speech, labels.cutoffs, labels.wearer, wearer))
            counts[labels.split] += wearers * labels.cutoffs
        return counts

    def _stored_labels(self) -> dict[str, Labels]:
        return {
            name: Labels(stored.split, stored.group, stored.cutoffs, stored.wearer, tuple(stored.speech()))
            for name, stored in egocache.open_cache(self.path).recordings.items()
            if stored.labelled and stored.is_finished()
        }


def is_begun(cache: Path) -> bool:
    return (cache / "cache.json").exists()


def _planned_labels(summary: Summary) -> dict[str, Labels]:
    return {
        name: Labels(planned.split, planned.group, planned.cutoffs, planned.wearer, tuple(planned.speech))
        for name, planned in summary.labels.items()
    }


Wanted = Sequence[tuple[StudyCache, Iterable[str]]]  # caches, each with the streams to extract


def extract_together(
    inputs: Inputs, wanted: Wanted, execution: egocache.Execution, dry_run: bool
) -> dict[Path, Summary]:
    """Caches with the same boxes and channels share their decoding and their models."""
    by_choice: dict[tuple[str | None, Channel], list[tuple[StudyCache, Iterable[str]]]] = {}
    for cache, streams in wanted:
        choice = cache.boxes or inputs.boxes, cache.channel or inputs.channel
        by_choice.setdefault(choice, []).append((cache, streams))
    summaries: dict[Path, Summary] = {}
    # Detection goes first, since it may need a download that fails.
    for boxes, channel in sorted(by_choice, key=lambda choice: choice[0] != DETECT):
        face_model = inputs.face_model if boxes == DETECT else None
        chosen_inputs = replace(inputs, boxes=boxes, channel=channel, face_model=face_model)
        summaries |= _extract_alike(chosen_inputs, by_choice[boxes, channel], execution, dry_run)
    return summaries


def _extract_alike(inputs: Inputs, wanted: Wanted, execution: egocache.Execution, dry_run: bool) -> dict[Path, Summary]:
    settings = [replace(cache.settings, streams=sorted(streams)) for cache, streams in wanted]
    paths = [cache.path for cache, _ in wanted]
    summaries = egocache.extract(inputs, settings, paths, execution=execution, dry_run=dry_run)
    faults = summaries[0].faults
    if faults:
        causes = (f"  {name}: {cause}" for name, cause in faults.items())
        raise EgocacheError("\n".join(["a study needs every recording; fix or remove these:", *causes]))
    return dict(zip(paths, summaries, strict=True))
