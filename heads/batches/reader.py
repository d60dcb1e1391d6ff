"""All that one fusion reads of one recording."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from heads.batches import privileged, vectors
from heads.batches.corpus import Example
from heads.batches.counterfactuals import Counterfactual, changed
from heads.batches.people import MAX_LANES, SLOTS_PER_SECOND, People, pooled_again, read_people, read_vectors
from heads.batches.vectors import LONG_STRIDE, WORKING_STEPS, ByRow, Table, lookup
from heads.labels.targets import BINS_PER_SECOND, CLASSES
from heads.settings import Settings, arrays_of, fusion_of


def steps_in(seconds: float, rate: int = BINS_PER_SECOND) -> int:
    return math.ceil(round(seconds * rate, 6))


class Reader:
    def __init__(
        self,
        example: Example,
        shapes: Mapping[str, tuple[int, ...]],
        settings: Settings,
        counterfactual: Counterfactual | None,
    ) -> None:
        self._example, self._shapes, self._settings, self._counterfactual = example, shapes, settings, counterfactual
        self._fusion = fusion = fusion_of(settings)
        self.tables = {array: self._vectors(array) for array in fusion.vectors}
        self.facts: dict[str, ByRow] = {}  # small inputs, in which zero means nothing
        self.targets: dict[str, ByRow] = {"targets": example.targets.__getitem__}  # a head never gets these
        if fusion.family == "visual":
            tokens = vectors.tokens(example.sources.get("visual"), fusion.slots, shapes["visual"])
            self.tables["visual"] = tokens.seen_from(self._seen)
        elif fusion.family == "people":
            self._add_people()
        elif fusion.family == "egospeak":
            self._add_windows()
        elif fusion.family == "privileged":
            kind, people = settings.fusion.removeprefix("privileged-"), self._people("person_valid")
            self.facts["activity"] = privileged.visible_activity(kind, example, people, settings.label_rule)
        elif fusion.reads_labels:
            self.facts["rule"] = privileged.rule_scores(settings.fusion, example, settings.label_rule).__getitem__
        elif fusion.family == "rule":
            self.facts["rule"] = lambda rows: np.zeros((len(rows), len(CLASSES)), np.float32)

    def _seen(self, rows: np.ndarray) -> np.ndarray:
        """The rows whose vision these get."""
        kind, amount = self._counterfactual or ("", 0)
        return np.full_like(rows, -1) if kind == "remove" else rows - steps_in(amount or 0) * (kind == "shift")

    def _people(self, array: str) -> People:
        people = read_people(self._example.sources.get(array), len(self._example.targets))
        return changed(people, self._counterfactual, self._example.id) if self._counterfactual else people

    def _vectors(self, array: str) -> Table:
        sources, settings = self._example.sources, self._settings
        table = vectors.vectors(sources[array], array, self._shapes[array])
        if array == "global":
            return table.seen_from(vectors.held) if settings.hold else table
        if array == "audio":
            return table.seen_from(lambda rows: rows - steps_in(settings.audio_delay))
        if "person" in sources:
            table = pooled_again(self._people("person"), sources, *table.shape)
        return table.seen_from(self._seen)

    def _add_people(self) -> None:
        settings, people, identity = self._settings, self._people("person"), self._fusion.identity
        slots, shape = steps_in(settings.history or 0, SLOTS_PER_SECOND), self._shapes["person"]
        # Age takes identity, so the rungs without it are told the size of the crowd instead.
        details = (people.ages().clip(max=slots) / slots if identity else people.crowds() / MAX_LANES).astype("f4")

        def at(rows: np.ndarray) -> np.ndarray:
            return people.history(self._seen(rows), slots, identity)

        def lags(rows: np.ndarray) -> np.ndarray:
            source = self._seen(rows)[:, None]
            shown = people.latest_slot(source) - np.arange(slots)
            return ((source + 1) / BINS_PER_SECOND - shown / SLOTS_PER_SECOND).astype("f4")

        heard = np.arange(steps_in(settings.history or 0))
        self.tables["sound"] = self.tables["audio"].seen_from(lambda rows: rows[:, None] - heard)
        self.tables["person"] = Table(at, partial(read_vectors, people, self._example.sources, width=shape[0]), shape)
        self.facts |= {"person_detail": lambda rows: lookup(details, at(rows), 0), "person_lag": lags}
        if settings.asd_weight:
            speakers = privileged.Speakers(self._example, people, settings.label_rule)
            self.targets["speaking"] = lambda rows: speakers(rows[:, None], at(rows)[:, 0])

    def _add_windows(self) -> None:
        lags = np.arange(min(steps_in(self._settings.history or 0), len(self._example.targets)))
        if self._settings.fusion == "egospeak-transformer":
            lags = np.concatenate([lags[:WORKING_STEPS], lags[WORKING_STEPS::LONG_STRIDE]])
        for array in arrays_of(self._settings):
            if array == "audio":
                table = self._vectors(array)
            else:
                table = vectors.frames(self._example.sources.get(array), self._shapes[array]).seen_from(self._seen)
            self.tables[array] = table.seen_from(lambda rows: rows[:, None] - lags)
        self.facts["begun"] = lambda rows: rows[:, None] >= lags
