"""Does a study's work, and says how it is going."""

import time
from collections.abc import Sequence

from egocache import counted
from egocache.errors import blaming
from egocache.terminal.text import printable
from heads.notices import log
from heads.runs.destination import is_finished, reserve_run
from heads.runs.run import Run, open_run
from heads.settings import for_the_backbone
from heads.studies.caches import extract_together
from heads.studies.job import StudyJob
from heads.studies.plan import FITTED, StudyTask


def say(job: StudyJob, text: str) -> None:
    if job.execution.progress:
        log.info(text)


def extract_caches(job: StudyJob) -> None:
    """A finished cache is passed to `extract` too, which brings its labels up to date."""
    if not job.extracts:
        return
    say(job, f"extracting {counted(len(job.caches), 'cache')}")
    wanted = [(cache, cache.streams) for cache in job.caches.values()]
    extract_together(job.inputs, wanted, for_the_backbone(job.execution), dry_run=False)


def fit_arms(job: StudyJob, tasks: Sequence[StudyTask]) -> dict[str, Run]:
    """Each arm's run, by its name. A run that is already finished is only opened."""
    arms = job.recipe.arms
    fitted_before = {task.name for task in tasks if task.task == FITTED}
    runs: dict[str, Run] = {}
    durations: list[float] = []  # in seconds, of the arms that were fitted just now
    for number, arm in enumerate(arms, 1):
        started = time.monotonic()
        with blaming(f"arm {arm.name}"):
            planned = job.prepare(arm, runs)
            with reserve_run(None, job.default_folder(arm), planned.record) as reservation:
                is_done = is_finished(reservation.output, planned.record)
                arms_left = 1 + sum(later.name not in fitted_before for later in arms[number:])
                status = ", done" if is_done else time_left(durations, arms_left)
                say(job, f"arm {number} of {len(arms)}: {printable(arm.name)}{status}")
                # A finished tuning trains nothing, but may have a checkpoint to clear away.
                if is_done and not arm.tuning:
                    runs[arm.name] = open_run(reservation.output)
                else:
                    runs[arm.name] = planned.run(reservation, job.execution)
        if not is_done:
            durations.append(time.monotonic() - started)
    return runs


def time_left(durations: Sequence[float], arms_left: int) -> str:
    """The end of an arm's line. It is empty until one arm has set the pace."""
    if not durations:
        return ""
    seconds = arms_left * sum(durations) / len(durations)
    if seconds < 90:
        length = counted(max(1, round(seconds)), "second")
    elif seconds < 7200:
        length = counted(round(seconds / 60), "minute")
    else:
        length = f"{seconds / 3600:.1f} hours"
    return f" (about {length} of fitting left, at the pace so far)"
