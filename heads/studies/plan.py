"""A study's plan: what each cache and each arm still needs, and the disk that takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from egocache import EgocacheError, Summary, counted
from egocache.errors import blaming
from heads.reporting.table import Cell, Number, Table, as_text
from heads.runs.destination import find_folder, is_finished
from heads.runs.run import Run, open_run
from heads.settings import for_the_backbone
from heads.studies.arms import Arm
from heads.studies.caches import DETECT, StudyCache, extract_together
from heads.studies.choosing import earlier_choice
from heads.studies.disk import free_space, predictions_size
from heads.studies.job import StudyJob

Summaries = Mapping[Path, Summary]  # of each cache's planned extraction; empty if the study extracts nothing
FITTED = "is fitted"


class StudyTask(NamedTuple):
    """One line of a study's plan."""

    name: str  # of a cache or an arm
    task: str
    size: int  # about how many bytes of disk it takes


def survey_inputs(job: StudyJob) -> Summaries:
    """Read the recordings' labels and lengths, for all the checks and sizes that follow."""
    if not job.extracts:
        return {}
    wanted = [(cache, cache.missing or cache.streams) for cache in job.caches.values()]
    return extract_together(job.inputs, wanted, for_the_backbone(job.execution), dry_run=True)


def plan_caches(job: StudyJob, summaries: Summaries) -> tuple[list[StudyTask], set[Path]]:
    """A task for each cache, and the paths of those that are unfinished."""
    tasks = []
    unfinished = set()
    for path, cache in job.caches.items():
        summary = summaries.get(path)
        missing = cache.missing
        if summary and cache.streams and not missing and cache.lacks_recordings(summary):
            missing = sorted(cache.streams)
        if not missing and not cache.lacks_labels(summary):
            held = ", ".join(sorted(cache.streams)) or "labels"
            tasks.append(StudyTask(str(path), f"has {held}", 0))
        elif summary:
            unfinished.add(path)
            tasks.append(_extraction_task(cache, missing, summary))
        else:
            lacked = f"{missing[0]} stream" if missing else "labels"
            raise EgocacheError(f"{path}: has no finished {lacked}, and --no-extract adds none")
    return tasks, unfinished


def _extraction_task(cache: StudyCache, missing: Sequence[str], summary: Summary) -> StudyTask:
    if not missing:
        return StudyTask(str(cache.path), "extract labels", 0)
    task = f"extract {', '.join(missing)}"
    if cache.boxes == DETECT:
        task = f"find faces, and {task}"
    return StudyTask(str(cache.path), task, summary.size)


def plan_arms(job: StudyJob, summaries: Summaries, unfinished: set[Path]) -> list[StudyTask]:
    wearer = job.recipe.arms[0].settings.wearer  # they all have the same
    cutoffs = {path: cache.cutoffs_by_split(summaries.get(path), wearer) for path, cache in job.caches.items()}
    tasks = []
    runs: dict[str, Run] = {}
    for arm in job.recipe.arms:
        with blaming(f"arm {arm.name}"):
            run = _finished_run(job, arm, runs, unfinished)
            if not run and arm.tuning and not job.extracts:
                raise EgocacheError("tuning needs the media, so it can't go with --no-extract or --features")
        if run:
            runs[arm.name] = run
            tasks.append(StudyTask(arm.name, FITTED, 0))
            continue
        main = job.main_cache(arm).path
        size = predictions_size(arm, cutoffs[main])
        if arm.tuning:  # it extracts the cache again, with the adapter
            size += summaries[main].size
        tasks.append(StudyTask(arm.name, _describe_work(arm), size))
    return tasks


def _finished_run(job: StudyJob, arm: Arm, runs: Mapping[str, Run], unfinished: set[Path]) -> Run | None:
    """The arm's run, if an earlier study made it from what the caches hold now."""
    if unfinished.intersection(job.paths[arm.name]):
        return None
    if arm.of is not None and arm.of not in runs:
        return None
    if arm.candidates:
        choice = earlier_choice(job, arm, runs)
        if choice is None:
            return None
        arm = choice.chosen
    record = job.prepare(arm, runs).record
    folder = find_folder(job.default_folder(arm), record)
    return open_run(folder) if is_finished(folder, record) else None


def _describe_work(arm: Arm) -> str:
    if arm.tuning:
        return f"tune {arm.of}, and extract again"
    if arm.counterfactual:
        return f"score {arm.of} under {arm.counterfactual}"
    fit = f"fit {arm.settings.fusion}, {counted(len(arm.settings.seeds), 'seed')}"
    return f"try {len(arm.candidates)} candidates on dev, then {fit}" if arm.candidates else fit


def describe_plan(job: StudyJob, tasks: Sequence[StudyTask], summaries: Summaries, unfinished: set[Path]) -> str:
    """A table of the tasks, the disk that they need, and how each model will run."""
    size = sum(task.size for task in tasks)
    free = min(free_space(job.folder), free_space(next(iter(job.caches))))
    note = f"It needs about {size / 1e9:.2f} GB more for features and predictions, and {free / 1e9:.1f} GB are free."
    rows: list[list[Cell]] = [[task.name, task.task, Number(task.size / 1e9, 2)] for task in tasks]
    table = Table("plan", job.recipe.title, ["Cache or arm", "Task", "GB"], rows, note)
    setups = [setup for path in summaries if path in unfinished for setup in summaries[path].setups]
    return "\n".join([as_text(table), *dict.fromkeys(setups)])
