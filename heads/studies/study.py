"""`run_study`: check everything, extract what is missing, fit each arm, and write the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import egocache
from egocache import Inputs
from egocache.files import outputs
from heads.runs.run import Run
from heads.settings import Execution, with_device
from heads.studies.checks import (
    check_arms,
    check_folders,
    check_other_data,
    check_splits_before_encoders,
    check_tunings,
)
from heads.studies.choosing import choice_tables
from heads.studies.job import lay_out_study
from heads.studies.keeping import KeptRecipe
from heads.studies.plan import StudyTask, describe_plan, plan_arms, plan_caches, survey_inputs
from heads.studies.recipe import read_recipe
from heads.studies.report import check_published, write_study_report
from heads.studies.running import extract_caches, fit_arms, say


@dataclass(frozen=True)
class Study:
    """What `run_study` gives. After a dry run it has no runs and no report."""

    plan: str  # what there was to do, as text
    size: int  # about how many bytes of disk its features and predictions take
    runs: Mapping[str, Run]  # by arm
    report: Path | None
    tasks: tuple[StudyTask, ...] = ()  # the plan as data


@egocache.each_notice_once()
def run_study(
    recipe: str | Path,
    inputs: Inputs | None = None,
    out: str | Path | None = None,
    *,
    features: str | Path | None = None,
    allow_code: bool = False,
    caches: str | Path = "caches",
    overrides: Mapping[str, Any] | None = None,
    weights: Mapping[str, str | Path] | None = None,
    extract: bool = True,
    execution: Execution | None = None,
    dry_run: bool = False,
) -> Study:
    """Run a recipe, or resume it, on the recordings of `inputs` or on the finished cache `features`.

    `overrides` replace keys in every arm, and `weights` maps models to local folders.
    A recipe that names Python code is refused without `allow_code`.
    """
    overrides = overrides or {}
    execution = with_device(execution)
    written = read_recipe(recipe, overrides, allow_code)
    job = lay_out_study(written, inputs, features, out, Path(caches), weights or {}, extract, execution)

    # Find now what would stop the study hours later. None of this writes anything.
    check_published(written)
    check_folders(job)
    kept = KeptRecipe(written, overrides, job.folder)
    check_tunings(job)
    check_splits_before_encoders(job)
    summaries = survey_inputs(job)
    cache_tasks, unfinished = plan_caches(job, summaries)
    check_arms(job, summaries)
    check_other_data(job, unfinished)
    tasks = (*cache_tasks, *plan_arms(job, summaries, unfinished))
    plan = describe_plan(job, tasks, summaries, unfinished)
    planned = Study(plan, sum(task.size for task in tasks), runs={}, report=None, tasks=tasks)
    if dry_run:
        return planned

    # Holding the report from the start keeps a second study out of this folder.
    with outputs.reserve(job.report) as reservation:
        say(job, plan + "\n")
        kept.write()
        extract_caches(job)
        if unfinished:
            check_other_data(job, unfinished=set())
        runs, choices = fit_arms(job, tasks)
        say(job, "writing the report")
        report = write_study_report(job, runs, overrides, reservation, choice_tables(choices))
    return replace(planned, runs=runs, report=report)
