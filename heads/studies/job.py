"""Lays a recipe out on disk: which caches each arm reads, and where its run goes."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import egocache
from egocache import EgocacheError, Inputs
from egocache.errors import blaming
from egocache.files.hashes import hash_bytes
from egocache.terminal.text import printable
from heads.batches.paths import CachePaths
from heads.evaluation import PlannedEvaluation
from heads.fitting import PlannedFit
from heads.notices import log
from heads.runs.run import Run
from heads.runs.weights import with_code
from heads.settings import Execution
from heads.studies.arms import Arm
from heads.studies.caches import DETECT, StudyCache
from heads.studies.planner import CachePlanner, GivenCache
from heads.studies.recipe import Recipe, StudyTable
from heads.tuning import PlannedTuning

REPORT_FILE = "report.html"
RUNS_FOLDER = "runs"


@dataclass(frozen=True)
class StudyJob:
    """One recipe on one set of recordings. Every step of a study takes this."""

    recipe: Recipe
    inputs: Any  # the `Inputs`, or None where every arm reads one given cache
    folder: Path
    caches: Mapping[Path, StudyCache]
    paths: Mapping[str, CachePaths]  # the caches that each arm reads, by its name
    extracts: bool  # true only with `inputs`; if not, only finished caches are read
    execution: Execution

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    @property
    def runs_folder(self) -> Path:
        return self.folder / RUNS_FOLDER

    def main_cache(self, arm: Arm) -> StudyCache:
        return self.caches[Path(self.paths[arm.name].main)]

    def default_folder(self, arm: Arm) -> Path:
        """Where the arm's run goes, unless a run with other settings is there."""
        words = re.findall(r"[a-z0-9+]+(?:\.[0-9]+)?", arm.name.lower()[:60])
        name = "-".join(words) or hash_bytes(arm.name.encode(errors="replace"))[:8]
        return self.runs_folder / name

    def prepare(self, arm: Arm, runs: Mapping[str, Run]) -> PlannedFit | PlannedEvaluation | PlannedTuning:
        """The work that makes the arm's run. Its caches must be finished, and `runs` must hold the arm it builds on."""
        paths = self.paths[arm.name]
        if arm.of and arm.tuning:
            weights = self.main_cache(arm).settings.weights
            return PlannedTuning(runs[arm.of], paths, self.inputs, arm.tuning, weights)
        if arm.of and arm.counterfactual:
            run = with_code(runs[arm.of], arm.settings.row.code)
            return PlannedEvaluation(run, paths, None, *arm.counterfactual)
        return PlannedFit(paths, arm.settings, device=self.execution.device)


def lay_out_study(
    recipe: Recipe,
    inputs: Inputs | None,
    features: str | Path | None,
    out: str | Path | None,
    caches_folder: Path,
    weights: Mapping[str, str | Path],
    extract: bool,
    execution: Execution,
) -> StudyJob:
    planner: CachePlanner | GivenCache
    if features and not inputs:
        if not _has_detected_boxes(Path(features)):
            recipe = _without_detection(recipe, "--features has no detected boxes")
        planner = GivenCache(Path(features))
        extract = False
    elif inputs and not features:
        cause = _why_no_faces(inputs, caches_folder, extract)
        if cause:
            recipe = _without_detection(recipe, cause)
        planner = CachePlanner(caches_folder, inputs, weights, recipe.arms)
    else:
        raise EgocacheError("give either --features, or the recordings with --dataset or --manifest")

    paths = {}
    for arm in recipe.arms:
        with blaming(f"{recipe.path}: arm {arm.name}"):
            paths[arm.name] = planner.provide(arm)._replace(also=arm.also, init=arm.init)
    folder = Path(out or Path("studies", f"{planner.name}-{recipe.path.stem}"))
    job = StudyJob(recipe, inputs, folder, planner.caches, paths, extract, execution)
    _refuse_unused_options(job, weights)
    return job


def _refuse_unused_options(job: StudyJob, weights: Mapping[str, str | Path]) -> None:
    caches = job.caches.values()
    unused = weights.keys() - {cache.model for cache in caches}
    if unused:
        raise EgocacheError(f"--weights: no arm of {job.recipe.path} uses {min(unused)}")
    if job.inputs and job.inputs.face_model:
        kinds = {cache.boxes or job.inputs.boxes for cache in caches}
        if DETECT not in kinds:
            raise EgocacheError(f'--face-model: no arm of {job.recipe.path} reads people with boxes = "{DETECT}"')


def _has_detected_boxes(cache: Path) -> bool:
    people = egocache.open_cache(cache).streams.get("people")
    return people is not None and people.settings.get("boxes") == DETECT


def _why_no_faces(inputs: Inputs, caches_folder: Path, extract: bool) -> str | None:
    """Why the study can't have detected boxes, if it can't."""
    if extract and not find_spec("onnxruntime"):
        return "finding faces needs the extra `faces`, which is not installed"
    if not extract and not any(caches_folder.glob(f"{glob.escape(inputs.name)}-*-boxes-{DETECT}")):
        return "--no-extract finds no faces"
    return None


def _without_detection(recipe: Recipe, cause: str) -> Recipe:
    """Leave out the arms that detect their boxes, if the rest can do without them. If not, they are refused later."""
    left_out = [arm.name for arm in recipe.arms if arm.features.get("boxes") == DETECT]
    kept = tuple(arm for arm in recipe.arms if arm.name not in left_out)
    is_needed = any(name in arm.against for arm in kept for name in left_out)
    if not left_out or not kept or is_needed:
        return recipe
    log.warning(f"leaving out the arm {printable(', '.join(left_out))}, because {cause}")
    tables = []
    for table in recipe.included:
        rows = {row: name for row, name in table.rows.items() if name not in left_out}
        if rows:
            tables.append(StudyTable(table.recipe, rows))
    return replace(recipe, arms=kept, included=tuple(tables))
