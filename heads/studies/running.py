"""Does a study's work, and says how it is going."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from egocache import choose_device, counted
from egocache.errors import blaming
from egocache.terminal.text import printable
from heads.batches.shared import sharing_reads
from heads.fitting import PlannedFit
from heads.notices import log
from heads.runs.destination import is_finished, reserve_run
from heads.runs.run import Run, open_run
from heads.settings import for_the_backbone
from heads.studies.arms import Arm
from heads.studies.caches import extract_together
from heads.studies.choosing import Choice, choose
from heads.studies.finishing import Finisher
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


def fit_arms(job: StudyJob, tasks: Sequence[StudyTask]) -> tuple[dict[str, Run], list[Choice]]:
    """Each arm's run, by its name, and what each `choose` found. A run that is already finished is only opened."""
    arms = in_reading_order(job)
    fitted_before = {task.name for task in tasks if task.task == FITTED}
    durations: list[float] = []  # in seconds, of the arms that were fitted just now
    choices: dict[str, Choice] = {}
    with sharing_reads(_room_for_reads(job)), Finisher() as finisher:
        for number, arm in enumerate(arms, 1):
            started = time.monotonic()
            folder = job.default_folder(arm)
            if arm.of or arm.candidates or any(job.default_folder(earlier) == folder for earlier in arms[: number - 1]):
                finisher.wait()  # this arm needs an earlier run, or may turn out to share one
            with blaming(f"arm {arm.name}"), ExitStack() as held:
                if arm.candidates:
                    choices[arm.name] = choose(job, arm, finisher.runs, partial(say, job))
                    arm = choices[arm.name].chosen
                planned = job.prepare(arm, finisher.runs)
                reservation = held.enter_context(reserve_run(None, folder, planned.record))
                is_done = is_finished(reservation.output, planned.record)
                arms_left = 1 + sum(later.name not in fitted_before for later in arms[number:])
                status = ", done" if is_done else time_left(durations, arms_left)
                say(job, f"arm {number} of {len(arms)}: {printable(arm.name)}{status}")
                # A finished tuning trains nothing, but may have a checkpoint to clear away.
                if is_done and not arm.tuning:
                    finisher.runs[arm.name] = open_run(reservation.output)
                elif isinstance(planned, PlannedFit):
                    finisher.add(arm.name, planned.start(reservation, job.execution), held)
                else:
                    finisher.runs[arm.name] = planned.run(reservation, job.execution)
            finisher.wait(leave=1)
            if not is_done:
                durations.append(time.monotonic() - started)
        finisher.wait()
    runs = {arm.name: finisher.runs[arm.name] for arm in job.recipe.arms}
    return runs, [choices[name] for name in runs if name in choices]


def in_reading_order(job: StudyJob) -> list[Arm]:
    """Arms that read the same rows of a cache go together. One that builds on another still comes after it."""
    caches = list(dict.fromkeys(paths.main for paths in job.paths.values()))
    places: dict[str, tuple[int, bool]] = {}
    for arm in job.recipe.arms:
        cache = caches.index(job.paths[arm.name].main)
        places[arm.name] = places[arm.of] if arm.of else (cache, arm.settings.hold)
    return sorted(job.recipe.arms, key=lambda arm: places[arm.name])


def _room_for_reads(job: StudyJob) -> float:
    """In bytes. Only a card with its own memory leaves the host's share free."""
    has_own_memory = choose_device(job.execution.device).type == "cuda"
    return job.execution.memory * 1e9 if has_own_memory else 0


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
