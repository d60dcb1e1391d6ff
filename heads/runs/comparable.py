"""Checks that runs can be compared, and loads their forecasts for that. It needs no cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from egocache import EgocacheError
from egocache.files.hashes import hash_bytes
from heads.batches.leaks import Identity
from heads.labels.truth import Truth
from heads.runs import folder
from heads.runs.forecasts import read_probabilities, read_timelines
from heads.runs.run import Run, require_predictions
from heads.scores.forecast import entry_scores
from heads.scores.intervals import Bootstrap, Estimates
from heads.scores.metrics import estimate_run
from heads.scores.threads import in_threads

# The media may differ, as a noisy copy's do. The caveats then say so.
DIFFERENT = {
    "labels": "other speech labels or another wearer",
    "split": "another split",
    "group": "another group",
}
READ_AT_ONCE = 3  # runs, since reading a seed takes several times the memory that it keeps


@dataclass(frozen=True, eq=False)
class LoadedRun:
    run: Run
    truth: Truth
    probabilities: np.ndarray  # [seeds, rows, horizons, classes]; zero where a pair doesn't count

    @property
    def scores(self) -> np.ndarray:
        return entry_scores(self.probabilities)

    def only(self, ids: Sequence[str]) -> "LoadedRun":
        numbers = {timeline.id: number for number, timeline in enumerate(self.truth.timelines)}
        if list(numbers) == list(ids):
            return self
        truth, rows = self.truth.part(numbers[name] for name in ids)
        return LoadedRun(self.run, truth, self.probabilities[:, rows])

    def estimates(self, bootstrap: Bootstrap) -> Estimates:
        """Every measure, on a bootstrap of the same recordings."""
        record = self.run.record
        seeds = self.run.settings.seeds
        return estimate_run(bootstrap, seeds, self.probabilities, record.frozen_thresholds, record.is_trained)


class _TruthKey(NamedTuple):
    """Runs that agree on these share one truth."""

    timelines: str  # the hash of the file
    scored_on: tuple[str, ...]
    label_rule: str


def load_runs(runs: Sequence[Run]) -> list[LoadedRun]:
    shared: dict[_TruthKey, Truth] = {}
    truths = []
    for run in runs:
        require_timelines(run)
        timelines = folder.read_file(run, run.path / folder.TIMELINES_FILE)
        key = _TruthKey(hash_bytes(timelines), tuple(run.record.scored_on), run.settings.label_rule)
        if key not in shared:
            shared[key] = Truth(read_timelines(run), run.settings.label_rule)
        truths.append(shared[key])
    _require_same_lengths(runs, truths)
    return in_threads(_with_forecasts, runs, truths, most=READ_AT_ONCE)


def _require_same_lengths(runs: Sequence[Run], truths: Sequence[Truth]) -> None:
    """Other media may have the same labels and another length. Their rows would then not line up."""
    lengths: dict[str, tuple[Run, int]] = {}
    for run, truth in zip(runs, truths, strict=True):
        for timeline in truth.timelines:
            first, cutoffs = lengths.setdefault(timeline.id, (run, timeline.cutoffs))
            if cutoffs != timeline.cutoffs:
                raise EgocacheError(
                    f"{first.path} and {run.path} can't be compared: in the second, {timeline.id} has other media, "
                    f"with {timeline.cutoffs:,} cutoffs in place of {cutoffs:,}. A copy must keep its length"
                )


def _with_forecasts(run: Run, truth: Truth) -> LoadedRun:
    return LoadedRun(run, truth, read_probabilities(run, truth))


def require_timelines(run: Run) -> None:
    require_predictions(run)
    if not run.record.holds.timelines:
        raise EgocacheError(
            f"{run.path}: is in format 1, which holds no speech times. "
            f"`heads eval {run.path} --features CACHE` writes a run that does"
        )


def common_recordings(a: Run, b: Run) -> list[str]:
    """The recordings that both runs scored. Runs that disagree about a recording are refused."""
    require_timelines(a)
    require_timelines(b)
    refusal = f"{a.path} and {b.path} can't be compared"
    if a.settings.label_rule != b.settings.label_rule:
        rules = f"{a.settings.label_rule} and {b.settings.label_rule}"
        raise EgocacheError(f"{refusal}: their label rules are {rules}")
    if a.settings.wearer != b.settings.wearer:
        raise EgocacheError(f"{refusal}: only one of them was scored with --wearer each")
    for name in sorted(a.record.recordings.keys() & b.record.recordings.keys()):
        in_a: Identity = a.record.recordings[name]
        in_b: Identity = b.record.recordings[name]
        for key, cause in DIFFERENT.items():
            if in_a[key] != in_b[key]:
                raise EgocacheError(f"{refusal}: in the second, {name} has {cause}")
    scored_by_b = set(b.record.scored_on)
    common = [name for name in a.record.scored_on if name in scored_by_b]
    if not common:
        raise EgocacheError(f"{refusal}: no recording was scored by both")
    return common


def require_same_recordings(runs: list[Run]) -> list[str]:
    """Refuse runs that scored different recordings. Returns the recordings' ids, in the first run's order."""
    for later, run in enumerate(runs):
        for earlier in runs[: later + 1]:
            common = common_recordings(earlier, run)
            if max(len(earlier.record.scored_on), len(run.record.scored_on)) > len(common):
                raise EgocacheError(
                    f"{earlier.path} and {run.path} scored different recordings, so one table would mislead. "
                    "Use `heads compare`, which keeps only the recordings that both scored"
                )
    return list(runs[0].record.scored_on)
