"""Fits an arm's candidates on train, and picks the one with the best mean mAP on dev."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from egocache import EgocacheError
from egocache.errors import blaming
from egocache.files.hashes import digest
from egocache.files.writing import write_atomically
from egocache.terminal.text import printable
from heads.fitting import DivergedError
from heads.reporting.table import Cell, Table, number
from heads.runs.destination import find_folder, is_finished, reserve_run
from heads.runs.record import Record, stored_form
from heads.runs.run import Run, open_run
from heads.studies.arms import Arm
from heads.studies.candidates import Candidate
from heads.studies.job import StudyJob

CANDIDATES_FOLDER = "candidates"
NOTE = (
    "Each candidate was fitted on train and scored on dev, as a mean and standard deviation over seeds. "
    "The best one, or the first of equals, was then fitted again on {splits}, and it alone was scored on test."
)


@dataclass(frozen=True)
class Choice:
    arm: Arm
    runs: Sequence[Run | None]  # each candidate's run on dev; None where its training diverged

    @property
    def winner(self) -> int:
        """The number of the best candidate. `max` keeps the first of equals."""
        scores = {place: run.metrics["mean_map"] for place, run in enumerate(self.runs) if run}
        if not scores:
            raise EgocacheError("the training of every candidate diverged; give a lower lr")
        if None in scores.values():
            raise EgocacheError("dev has no mean mAP to choose by; add recordings to it")
        return max(scores, key=lambda place: scores[place])

    @property
    def chosen(self) -> Arm:
        """The arm as if the recipe had given the winner's values."""
        return replace(self.arm, settings=self.arm.candidates[self.winner].settings, candidates=())


def choose(job: StudyJob, arm: Arm, runs: Mapping[str, Run], say: Callable[[str], None]) -> Choice:
    """Fit those of the arm's candidates that no earlier study has."""
    name = printable(arm.name)
    tried = []
    for place, candidate in enumerate(arm.candidates, 1):
        say(f"{name}: candidate {place} of {len(arm.candidates)}, {candidate}")
        with blaming(f"candidate {candidate}"):
            tried.append(_fit(job, arm, candidate, runs))
        if tried[-1] is None:
            say(f"{name}: that candidate diverged, and is left out")
    choice = Choice(arm, tried)
    say(f"{name}: dev chose {arm.candidates[choice.winner]}")
    return choice


def earlier_choice(job: StudyJob, arm: Arm, runs: Mapping[str, Run]) -> Choice | None:
    """The choice, if an earlier study tried every candidate on what the caches hold now. This writes nothing."""
    tried: list[Run | None] = []
    for candidate in arm.candidates:
        record = job.prepare(replace(arm, settings=candidate.on_dev), runs).record
        default = _default_folder(job, arm, candidate)
        folder = find_folder(default, record)
        if is_finished(folder, record):
            tried.append(open_run(folder))
        elif _mark_of_divergence(default, record).exists():
            tried.append(None)
        else:
            return None
    return Choice(arm, tried)


def _fit(job: StudyJob, arm: Arm, candidate: Candidate, runs: Mapping[str, Run]) -> Run | None:
    planned = job.prepare(replace(arm, settings=candidate.on_dev), runs)
    default = _default_folder(job, arm, candidate)
    mark = _mark_of_divergence(default, planned.record)
    if mark.exists():
        return None
    with reserve_run(None, default, planned.record) as reservation:
        if is_finished(reservation.output, planned.record):
            return open_run(reservation.output)
        try:
            return planned.run(reservation, job.execution)
        except DivergedError:
            write_atomically(mark, b"This candidate diverged. Delete this file to have it fitted again.\n")
            return None


def _default_folder(job: StudyJob, arm: Arm, candidate: Candidate) -> Path:
    name = "-".join(f"{key}-{value}" for key, value in candidate.values.items())
    return job.folder / CANDIDATES_FOLDER / job.default_folder(arm).name / name.lower()


def _mark_of_divergence(folder: Path, record: Record) -> Path:
    """Such a candidate leaves no run. Without a mark, a second try might change the winner after test was scored."""
    return folder.with_name(f"{folder.name}-{digest(stored_form(record))[:12]}.diverged")


def choice_tables(choices: Sequence[Choice]) -> list[Table]:
    """For each arm that chose, its candidates and their scores on dev."""
    tables = []
    for count, choice in enumerate(choices, 1):
        candidates = choice.arm.candidates
        rows: list[list[Cell]] = []
        for place, (candidate, run) in enumerate(zip(candidates, choice.runs, strict=True)):
            if run is None:
                rows.append([str(candidate), None, "diverged"])
                continue
            score = number(run.metrics["mean_map"], 2, run.metrics["mean_map_std"])
            rows.append([str(candidate), score, "chosen" if place == choice.winner else ""])
        header = ["Candidate", "Mean mAP on dev", "Outcome"]
        note = NOTE.format(splits=" and ".join(choice.arm.settings.splits.training))
        tables.append(Table(f"candidates-{count}", f"The candidates for {choice.arm.name}", header, rows, note))
    return tables
