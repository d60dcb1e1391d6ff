"""A study from start to end: check everything, extract what is missing, fit each arm, and write the report."""

import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import egocache
from egocache import EgocacheError, Inputs, Summary
from heads.batches.corpus import Features
from heads.evaluation import Evaluation
from heads.fitting import Fit
from heads.reporting.contents import Outline
from heads.reporting.report import check_page, write_named
from heads.reporting.table import Cell, Number, Table, as_text, printable
from heads.runs import folder as runs
from heads.runs import outputs
from heads.runs.destination import find_folder, is_finished, reserve_run
from heads.runs.folder import Run
from heads.settings import RESAMPLES, Execution, splits_of
from heads.studies import published
from heads.studies.caches import Caches, name_of, short_hash
from heads.studies.disk import run_size
from heads.studies.labels import check_labels, labels_in
from heads.studies.recipe import Arm, Recipe, blaming, read_recipe
from heads.training.inference import for_the_backbone, resolved
from heads.tuning import Tune

REPORT_FILE, RUNS_FOLDER = "report.html", "runs"


@dataclass(frozen=True)
class Study:
    """Get one from `run_study`. After a dry run it has no runs and no report."""

    plan: str  # what there was to do, as text
    size: int  # about how many bytes that takes
    runs: Mapping[str, Run]  # by arm
    report: Path | None


def run_study(
    recipe: str | Path,
    inputs: Inputs,
    out: str | Path | None = None,
    *,
    caches: str | Path = "caches",
    overrides: Mapping[str, Any] | None = None,
    weights: Mapping[str, str | Path] | None = None,
    extract: bool = True,
    execution: Execution | None = None,
    dry_run: bool = False,
) -> Study:
    """Run a recipe, or go on with it. `overrides` replace keys in every arm; `weights` are folders by model."""
    overrides, weights, execution = overrides or {}, weights or {}, resolved(execution)
    written = read_recipe(recipe, overrides)
    figures = published.read_figures(written)
    folder = Path(out or Path("studies", f"{name_of(inputs)}-{written.path.stem}"))
    work = Work(written, inputs, Caches(Path(caches), inputs, weights), folder, execution, extract)
    if unused := weights.keys() - {each.model for each in work.extractions}:
        raise EgocacheError(f"--weights: no arm of {written.path} uses {min(unused)}")
    plan, size = work.plan()
    if dry_run:
        return Study(plan, size, {}, None)
    # Holding the report from the start keeps a second study out of this folder.
    with outputs.reserve(folder / REPORT_FILE) as reservation:
        work.say(plan + "\n")
        fitted = work.run()

        used = [egocache.open_cache(each.path) for each in work.extractions]
        extras = published.beside_ours(figures, written.source, used, fitted, bool(overrides))
        changes = "; ".join(f"{key} is {value}" for key, value in overrides.items())
        caveats = [f"Not the recipe as written: in every arm, {changes}."] * bool(changes)
        work.say("writing the report")
        outline = Outline(written.title, written.pairs, extras, caveats)
        return Study(plan, size, fitted, write_named(fitted, reservation, outline, RESAMPLES, 0))


class Work:
    def __init__(
        self, recipe: Recipe, inputs: Inputs, caches: Caches, folder: Path, execution: Execution, extract: bool
    ) -> None:
        self._recipe, self._inputs, self._folder, self._execution = recipe, inputs, folder, execution
        self._features: dict[str, Features] = {}
        for arm in recipe.arms:
            with blaming(f"{recipe.path}: arm {arm.name}"):
                self._features[arm.name] = caches.provide(arm)
        if any(arm.tuning for arm in recipe.arms) and not find_spec("peft"):
            raise EgocacheError(f"{recipe.path}: its LoRA arms need peft: pip install 'egocache[lora]'")
        self.extractions, self._extract = list(caches.extractions.values()), extract
        self._extracting = for_the_backbone(execution)

    def say(self, text: str) -> None:
        if self._execution.progress:
            print(text, file=sys.stderr, flush=True)

    def plan(self) -> tuple[str, int]:
        """It writes nothing, and finds what would stop the study hours later."""
        self._check_folders()
        rows: list[list[Cell]] = []
        summaries: dict[Path, Summary] = {}
        unfinished, sizes = set(), []
        fitted: dict[str, Run] = {}
        for each in self.extractions:
            missing = each.missing()
            if self._extract:
                summaries[each.path] = each.run(self._inputs, missing or each.streams, self._extracting, dry_run=True)
            elif missing:
                raise EgocacheError(f"{each.path}: has no finished {missing[0]} stream, and --no-extract adds none")
            unfinished |= {each.path} if missing else set()
            sizes.append(summaries[each.path].size if missing else 0)
            task = f"extract {', '.join(missing)}" if missing else f"has {', '.join(sorted(each.streams))}"
            rows.append([str(each.path), task, Number(sizes[-1] / 1e9, 2)])
        for arm in self._recipe.arms:
            features = self._features[arm.name]
            with blaming(f"arm {arm.name}"):
                if summaries:
                    _require_splits(arm, summaries[Path(features.main)])
                else:
                    check_labels(arm, labels_in(egocache.open_cache(features.main)))
                if tuning := arm.tuning:
                    settings = self._settings_of(features)
                    egocache.Tunable.check(settings, rank=tuning.rank, alpha=tuning.alpha, upper=tuning.upper)
                if not unfinished & set(features) and (arm.of is None or arm.of in fitted):
                    record = self._prepare(arm, fitted).record
                    if is_finished(folder := find_folder(self._default_folder(arm), record), record):
                        fitted[arm.name] = runs.open_run(folder)
            done = arm.name in fitted
            sizes.append(0 if done else run_size(arm, features, summaries))
            task = f"fit {arm.settings.fusion}, {len(arm.settings.seeds)} seed(s)"
            if arm.of:
                task = (
                    f"tune {arm.of}, and extract again" if arm.tuning else f"score {arm.of} under {arm.counterfactual}"
                )
            if arm.tuning and not (done or self._extract):
                raise EgocacheError(f"arm {arm.name}: tuning needs the media, so leave out --no-extract")
            rows.append([arm.name, "is fitted" if done else task, Number(sizes[-1] / 1e9, 2)])
        free = min(_free_space(path) for path in (self._folder, self.extractions[0].path))
        note = f"It needs about {sum(sizes) / 1e9:.2f} GB more, and {free / 1e9:.1f} GB are free."
        table = as_text(Table("plan", self._recipe.title, ["Cache or arm", "Task", "GB"], rows, note))
        setups = dict.fromkeys(each for path in summaries if path in unfinished for each in summaries[path].setups)
        return "\n".join([table, *setups]), sum(sizes)

    def run(self) -> dict[str, Run]:
        # A finished cache is passed to `extract` too, which brings its labels up to date.
        for each in self.extractions if self._extract else ():
            self.say(f"cache {each.path}")
            each.run(self._inputs, each.streams, self._extracting, dry_run=False)
        fitted: dict[str, Run] = {}
        for number, arm in enumerate(self._recipe.arms, 1):
            with blaming(f"arm {arm.name}"):
                planned = self._prepare(arm, fitted)
                with reserve_run(None, self._default_folder(arm), planned.record) as reservation:
                    done = is_finished(reservation.output, planned.record)
                    self.say(f"arm {number} of {len(self._recipe.arms)}: {printable(arm.name)}{', done' * done}")
                    # A finished tuning trains nothing, but may have a checkpoint to clear away.
                    if done and not arm.tuning:
                        fitted[arm.name] = runs.open_run(reservation.output)
                    else:
                        fitted[arm.name] = planned.run(reservation, self._execution)
        return fitted

    def _check_folders(self) -> None:
        outputs.require_writable(self._folder / RUNS_FOLDER)
        check_page(self._folder / REPORT_FILE)
        for each in self.extractions:
            if self._folder.resolve().is_relative_to(each.path.resolve()):
                raise EgocacheError(f"--out {self._folder}: lies in the cache {each.path}; choose another --out")
            if self._extract:
                outputs.require_writable(each.path)

    def _prepare(self, arm: Arm, fitted: Mapping[str, Run]) -> Fit | Evaluation | Tune:
        features, change = self._features[arm.name], arm.counterfactual
        if arm.of and arm.tuning:
            return Tune(fitted[arm.of], features, self._inputs, arm.tuning, self._settings_of(features).weights)
        if arm.of and change:
            return Evaluation(fitted[arm.of], features, None, *change)
        return Fit(features, arm.settings)

    def _settings_of(self, features: Features) -> egocache.Settings:
        return next(each.settings for each in self.extractions if each.path == features.main)

    def _default_folder(self, arm: Arm) -> Path:
        return self._folder / RUNS_FOLDER / _slug(arm.name)


def _require_splits(arm: Arm, summary: Summary) -> None:
    for names in filter(None, splits_of(arm.settings)):
        if not summary.cutoffs_by_split.keys() & set(names):
            raise EgocacheError(f"it needs {' or '.join(names)} recordings, and there are none")


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9+]+(?:\.[0-9]+)?", name.lower()[:60])) or short_hash(name)


def _free_space(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.absolute().parents) if each.exists())).free
