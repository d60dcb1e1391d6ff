"""Estimates how long the work that a study still has to do will take, from the rates in `rates.py`."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import egocache
from egocache import Summary, counted
from egocache.constants import BLOCK_STEPS, STREAM_OF
from egocache.terminal.text import printable
from egocache.terminal.wording import listed
from heads.batches.corpus import CachePaths
from heads.reporting.table import TEXT_WIDTH
from heads.studies import rates
from heads.studies.caches import StudyCache
from heads.studies.recipe import Arm

PARTS = FEATURES, FITS, COUNTERFACTUALS, TUNING, REPORT = "features", "fits", "counterfactuals", "tuning", "report"
UNTIMED_SETTINGS = ("frame_tokens", "query")  # a rate holds only for the values that it was measured with


class StreamWork(NamedTuple):
    cache: StudyCache
    stream: str
    cutoffs: int  # that are still to be extracted


class TimeEstimate:
    """Adds up a study's work as it is planned."""

    def __init__(self, plain: bool) -> None:
        self._plain, self._seconds, self._left_out = plain, dict.fromkeys(PARTS, 0.0), list[str]()

    def add_extraction(
        self, missing: Sequence[tuple[StudyCache, Sequence[str]]], summaries: Mapping[Path, Summary]
    ) -> None:
        passes: dict[int, list[StreamWork]] = defaultdict(list)
        for cache, streams in missing:
            for stream in streams:
                summary = summaries[cache.path]
                left = max(0, summary.cutoffs - cache.finished_cutoffs(stream))
                passes[summary.passes[stream]].append(StreamWork(cache, stream, left))
        for work in passes.values():
            self._add_pass(FEATURES, work)

    def add_arm(self, arm: Arm, paths: CachePaths, main: StudyCache, cutoffs: Counter[str]) -> None:
        """Add an arm that is not yet fitted. `cutoffs` are those of its main cache, by split."""
        settings = arm.settings
        training, calibration, scored = (sum(cutoffs[name] for name in names) for names in settings.splits)
        if arm.tuning:
            streams = {STREAM_OF[array] for array in settings.arrays if paths.holding(array) == paths.main}
            if self._is_timed(main, rates.TUNING_MS, "LoRA on"):
                passed = arm.tuning.epochs * training
                self._seconds[TUNING] += rates.START_UP_SECONDS + _seconds(passed, rates.TUNING_MS[str(main.model)])
            self._add_pass(TUNING, [StreamWork(main, stream, cutoffs.total()) for stream in streams])
        on_windows = settings.row.recurs_over_history and not settings.recurrent
        too_long = (settings.history or 0) > rates.FIT_HISTORY.get(settings.row.timed_as, math.inf)
        if on_windows or too_long or not (rate := rates.FITS.get(settings.row.timed_as)):
            self._left_out.append(f"the {settings.fusion} head")
            return
        read = scored if arm.counterfactual or settings.folds else training + calibration + scored
        part = TUNING if arm.tuning else COUNTERFACTUALS if arm.counterfactual else FITS
        self._seconds[part] += rate.arm * read / (rates.FIT_TRAINING_ROWS + rates.FIT_SCORED_ROWS)
        if arm.of is None:
            repeats = settings.folds - 1 if settings.folds else 1  # each row is in the training of all folds but one
            passed = len(settings.seeds) * repeats * settings.epochs * training
            self._seconds[part] += rate.head * passed / (rates.FIT_EPOCHS * rates.FIT_TRAINING_ROWS)

    def add_to_report(self, arm: Arm, cutoffs: Counter[str]) -> None:
        """The report is written anew each time, so a finished arm counts too."""
        scored = sum(cutoffs[name] for name in arm.settings.splits.scored)
        seeds = 1 if arm.tuning else len(arm.settings.seeds)
        self._seconds[REPORT] += rates.REPORT_SECONDS * seeds * scored / rates.FIT_SCORED_ROWS

    def as_data(self) -> dict[str, Any]:
        total, left_out = sum(self._seconds.values()), list(dict.fromkeys(self._left_out))
        return {"machine": rates.MACHINE, "seconds": total, "parts": dict(self._seconds), "left_out": left_out}

    def _add_pass(self, part: str, work: Sequence[StreamWork]) -> None:
        timed = [each for each in work if self._is_timed(each.cache, rates.BLOCK_MS | rates.ENCODER_MS, "running")]
        if not timed:
            return
        # Streams that are further along join the pass only for the cutoffs that they lack.
        done, seconds = 0, rates.START_UP_SECONDS
        for left in sorted({each.cutoffs for each in timed}):
            seconds += _seconds(left - done, _pass_ms([each for each in timed if each.cutoffs >= left]))
            done = left
        self._seconds[part] += seconds

    def _is_timed(self, cache: StudyCache, measured: Collection[str], action: str) -> bool:
        """Whether there is a rate for this cache's model as it will run. If not, it is noted as left out."""
        settings, model = cache.settings, getattr(cache.model, "name", None) or str(cache.model)
        timed = {key: getattr(egocache.Settings, key) for key in UNTIMED_SETTINGS} | rates.TIMED_WITH.get(model, {})
        unusual = [f"another {key}" for key, value in timed.items() if getattr(settings, key) != value]
        if settings.backbone:
            unusual += ["float32"] * (settings.dtype == "float32") + ["--plain"] * self._plain
        if model not in measured:
            self._left_out.append(f"{action} {model}")
        elif unusual:
            self._left_out.append(f"{action} {model} with {listed(unusual)}")
        return model in measured and not unusual


def _pass_ms(work: Sequence[StreamWork]) -> float:
    """The time for a block in one pass, which has one backbone at most and any number of local encoders."""
    own = [each for each in work if each.cache.settings.backbone]
    encoders = {str(each.cache.model) for each in work if not each.cache.settings.backbone}
    total = sum(rates.ENCODER_MS[name] for name in encoders) + (_backbone_ms(own) if own else 0)
    return total if all(each.stream == "audio" for each in work) else max(total, rates.DECODING_MS)


def _backbone_ms(work: Sequence[StreamWork]) -> float:
    """The longest context is paid in full. Every other shares the towers and a tree with it, and adds far less."""
    alone, usual = rates.CONTEXT_MS, rates.BLOCK_MS[rates.SCALED_FROM]
    scale = rates.BLOCK_MS[work[0].cache.settings.backbone] / usual
    if not (contexts := [each.cache.settings.context for each in work if each.stream == "global"]):
        return scale * rates.TOWERS_MS
    longest = float(np.interp(max(contexts), list(alone), list(alone.values())))
    further = (rates.ALL_CONTEXTS_MS - alone[max(alone)]) / (len(alone) - 1)
    local = usual - alone[egocache.Settings.context] if len(work) > len(contexts) else 0
    return scale * (longest + further * (len(contexts) - 1) + local)


def _seconds(cutoffs: int, block_ms: float) -> float:
    return cutoffs / BLOCK_STEPS * block_ms / 1000


def describe_estimate(estimate: Mapping[str, Any]) -> str:
    parts = [f"{_spoken(seconds)} for the {name}" for name, seconds in estimate["parts"].items() if seconds]
    left_out, total = estimate["left_out"], _spoken(estimate["seconds"])
    text = f"We have no measured rate for {listed(left_out, 'or')}. " if left_out else ""
    text += f"On {estimate['machine']}, {'the rest' if left_out else 'it'} takes about {total}"
    text += f": {listed(parts)}." if parts else "."
    text += " Another machine will differ, and we have no rates for a CPU."
    return textwrap.fill(printable(text), TEXT_WIDTH, break_on_hyphens=False)


def _spoken(seconds: float) -> str:
    if seconds < 90:
        return counted(max(1, round(seconds)), "second")
    return counted(round(seconds / 60), "minute") if seconds < 7200 else f"{seconds / 3600:.1f} hours"
