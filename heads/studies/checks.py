"""Finds, before any work, what would stop a study hours later."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import egocache
from egocache import EgocacheError, Inputs, Summary
from egocache.channels import name_channel
from egocache.errors import blaming
from egocache.files import outputs
from heads.batches.corpus import open_corpus
from heads.batches.counterfactuals import arrays_for
from heads.batches.inputs import hears
from heads.batches.leaks import Side, in_splits, require_apart
from heads.batches.paths import CachePaths
from heads.batches.requirements import require_boxes, require_splits
from heads.batches.voices import suited_to_voices
from heads.fitting import sets_for_folds
from heads.labels.castings import castings
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.reporting.destination import check_page
from heads.runs.other_data import check_sources
from heads.runs.writer import truth_of
from heads.scores.metrics import require_onsets
from heads.settings import Splits, for_the_backbone
from heads.studies.arms import Arm
from heads.studies.caches import extract_together
from heads.studies.job import StudyJob
from heads.studies.leaks import identities_before_extraction


def check_folders(job: StudyJob) -> None:
    outputs.require_writable(job.runs_folder)
    check_page(job.report)
    for path in job.caches:
        if job.folder.resolve().is_relative_to(path.resolve()):
            raise EgocacheError(f"--out {job.folder}: lies in the cache {path}; choose another --out")
        if job.extracts:
            outputs.require_writable(path)


def check_tunings(job: StudyJob) -> None:
    for arm in job.recipe.arms:
        tuning = arm.tuning
        if tuning is None:
            continue
        if not find_spec("peft"):
            raise EgocacheError(f"{job.recipe.path}: its LoRA arms need peft: pip install 'egocache[lora]'")
        if job.inputs:
            settings = job.main_cache(arm).settings
            with blaming(f"arm {arm.name}"):
                egocache.Tunable.check(settings, rank=tuning.rank, alpha=tuning.alpha, upper=tuning.upper)


def check_splits_before_encoders(job: StudyJob) -> None:
    """The survey tries a user's encoder, and may download it. A mistake in the splits shouldn't wait for that."""
    if not job.extracts:
        return
    custom = [cache for cache in job.caches.values() if cache.settings.has_custom_encoder]
    if not custom:
        return
    labels_only = replace(custom[0], settings=egocache.Settings(labels_only=True))
    execution = for_the_backbone(job.execution)
    (summary,) = extract_together(job.inputs, [(labels_only, ())], execution, dry_run=True).values()
    for where, arm in _every_fit(job):
        with blaming(where):
            require_splits(summary.labels, arm.settings, job.inputs.manifest or job.inputs.name)


def check_arms(job: StudyJob, summaries: Mapping[Path, Summary]) -> None:
    """Check that the recordings have the splits, labels and boxes that each arm needs."""
    identities: dict[tuple[str, ...], Side] = {}  # by the recordings' ids, since caches may differ in those
    for where, arm in _every_fit(job):
        paths = job.paths[arm.name]
        with blaming(where):
            _check_channel(arm, paths, summaries)
            check_sources(paths, arm.settings)
            if not job.extracts:
                _check_finished_caches(arm, paths)
                continue
            # The extraction will bring the caches' labels up to date, so the inputs' are checked.
            main = summaries[Path(paths.main)]
            require_splits(main.labels, arm.settings, job.inputs.manifest or job.inputs.name)
            _check_onsets(arm, main)
            _check_boxes(arm, summaries[Path(paths.holding("person"))])
            ids = tuple(main.labels)
            if ids not in identities:
                identities[ids] = identities_before_extraction(main.labels)
            _check_leaks(arm, identities[ids], job.inputs)


def check_other_data(job: StudyJob, unfinished: set[Path]) -> None:
    """A leak through `also` or `init` shows only in a finished cache, but then before any arm is fitted."""
    for where, arm in _every_fit(job):
        if (arm.also or arm.init) and not unfinished.intersection(job.paths[arm.name]):
            with blaming(where):
                job.prepare(arm, {})


def _every_fit(job: StudyJob) -> Iterator[tuple[str, Arm]]:
    """Each arm, and then each of its candidates as an arm, with what to call it in a message."""
    for arm in job.recipe.arms:
        yield f"arm {arm.name}", arm
        for candidate in arm.candidates:
            yield f"arm {arm.name}: choose tries {candidate} on dev", replace(arm, settings=candidate.on_dev)


def _check_channel(arm: Arm, paths: CachePaths, summaries: Mapping[Path, Summary]) -> None:
    """An arm that names its channels must get them, or its name would mislead. A manifest's own choice wins."""
    asked = arm.features.get("channel")
    if asked is None:
        return
    for array in filter(hears, arm.settings.sources):
        path = Path(paths.holding(array))
        recordings = summaries[path].labels if summaries else egocache.open_cache(path).recordings
        for name, recording in recordings.items():
            if recording.channel != asked:
                raise EgocacheError(
                    f"asks for {name_channel(asked)}, and {name} has {name_channel(recording.channel)}, by its "
                    "manifest or its cache. Choose the channels in only one place"
                )


def _splits_read(arm: Arm) -> Splits:
    """A counterfactual trains nothing, so it reads only what it scores."""
    splits = arm.settings.splits
    return Splits((), (), splits.scored) if arm.counterfactual else splits


def _check_finished_caches(arm: Arm, paths: CachePaths) -> None:
    # An arm that asks for voices must get them, and may not fall back on the labels.
    settings = arm.settings if arm.settings.row.hears_voices else suited_to_voices(arm.settings, paths)
    corpus = open_corpus(paths, settings, _splits_read(arm), arrays_for(arm.counterfactual))
    if corpus.calibration:
        require_onsets(truth_of(corpus.calibration, arm.settings), paths.main)


def _check_onsets(arm: Arm, summary: Summary) -> None:
    """Thresholds are chosen on the onsets in dev."""
    settings = arm.settings
    timelines = []
    for name, labels in summary.labels.items():
        if labels.split in settings.splits.calibration:
            for wearer in castings(name, labels.speech, labels.cutoffs, labels.wearer, settings.wearer).values():
                timelines.append(Timeline("", labels.group, labels.cutoffs, wearer, labels.speech))
    if timelines:
        truth = Truth(timelines, settings.label_rule)
        if not truth.onsets.rows.size:
            require_onsets(truth, summary.cache)


def _check_boxes(arm: Arm, summary: Summary) -> None:
    splits = _splits_read(arm)
    wanted = {split for names in splits for split in names}
    read = {name: labels for name, labels in summary.labels.items() if labels.split in wanted}
    require_boxes(read, arm.arrays, arm.settings, splits, summary.cache)


def _check_leaks(arm: Arm, identities: Side, inputs: Inputs) -> None:
    sides = [in_splits(identities, names) for names in dict.fromkeys(arm.settings.splits)]
    where = inputs.manifest or inputs.name
    require_apart(sides, inputs.dataset, where)
    if arm.settings.folds:
        sets_for_folds(sides[0], arm.settings.folds, where)
