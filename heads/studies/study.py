"""`run_study`: check everything, extract what is missing, fit each arm, and write the report.

What needs torch or matplotlib is imported once it is needed, so that a dry run or a mistake is answered quickly.
"""

import glob
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import egocache
from egocache import EgocacheError, Inputs, RecordingLabels, Summary, counted
from egocache.errors import blaming
from egocache.files import outputs
from egocache.terminal.text import printable
from heads.batches.corpus import CachePaths, open_corpus, require_tied
from heads.batches.counterfactuals import arrays_for
from heads.batches.leaks import Side, in_splits, require_apart
from heads.fitting import PlannedFit, sets_for_folds
from heads.fusions import BOX_ARRAYS
from heads.labels.castings import castings
from heads.labels.timelines import Timeline
from heads.labels.truth import Truth
from heads.notices import log
from heads.reporting.destination import check_page
from heads.reporting.table import Cell, Number, Table, as_text
from heads.runs.destination import find_folder, is_finished, reserve_run
from heads.runs.run import Run, open_run
from heads.runs.writer import truth_of
from heads.scores.metrics import require_onsets
from heads.settings import Execution, Splits, for_the_backbone, with_device
from heads.studies import published
from heads.studies.caches import DETECT, CachePlanner, GivenCache, extract_together, short_hash
from heads.studies.disk import free_space, predictions_size
from heads.studies.leaks import identities_before_extraction
from heads.studies.recipe import Arm, Recipe, read_recipe

if TYPE_CHECKING:
    from heads.evaluation import PlannedEvaluation
    from heads.tuning import PlannedTuning

REPORT_FILE, RUNS_FOLDER = "report.html", "runs"


class StudyTask(NamedTuple):
    """One line of a study's plan."""

    name: str  # of a cache or an arm
    task: str
    size: int  # about how many bytes of disk it takes


@dataclass(frozen=True)
class Study:
    """What `run_study` gives. After a dry run it has no runs and no report."""

    plan: str  # what there was to do, as text
    size: int  # about how many bytes of disk that takes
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

    `overrides` replace keys in every arm, and `weights` maps models to local folders. A recipe that names Python code
    is refused without `allow_code`.
    """
    overrides, weights, execution = overrides or {}, weights or {}, execution or Execution()
    written = read_recipe(recipe, overrides, allow_code)
    for table, _ in written.tables:
        published.read_scores(table)  # a mistake in them must not wait for the report
    planner: CachePlanner | GivenCache
    if features and not inputs:
        planner, extract = GivenCache(Path(features)), False
        given = egocache.open_cache(features).streams.get("people")
        if not (given and given.settings.get("boxes") == DETECT):
            written = _without_detection(written, "--features has no detected boxes")
    elif inputs and not features:
        if extract and not find_spec("onnxruntime"):
            written = _without_detection(written, "finding faces needs the extra `faces`, which is not installed")
        elif not extract and not any(Path(caches).glob(f"{glob.escape(inputs.name)}-*-boxes-{DETECT}")):
            written = _without_detection(written, "--no-extract finds no faces")
        planner = CachePlanner(Path(caches), inputs, weights, written.arms)
    else:
        raise EgocacheError("give either --features, or the recordings with --dataset or --manifest")
    if execution.device not in (None, "cpu"):  # the default one is looked for only once the plan holds
        execution = with_device(execution)
    folder = Path(out or Path("studies", f"{planner.name}-{written.path.stem}"))
    runner = StudyRunner(written, inputs, planner, folder, execution, extract)
    if unused := weights.keys() - {each.model for each in runner.caches}:
        raise EgocacheError(f"--weights: no arm of {written.path} uses {min(unused)}")
    if inputs and inputs.face_model and not any((each.boxes or inputs.boxes) == DETECT for each in runner.caches):
        raise EgocacheError(f'--face-model: no arm of {written.path} reads people with boxes = "{DETECT}"')
    planned = runner.plan()
    if dry_run:
        return planned
    from heads.studies.report import write_study_report

    # Holding the report from the start keeps a second study out of this folder.
    with outputs.reserve(folder / REPORT_FILE) as reservation:
        runner.say(planned.plan + "\n")
        fitted = runner.run()

        used = [egocache.open_cache(each.path) for each in runner.caches]
        runner.say("writing the report")
        return replace(planned, runs=fitted, report=write_study_report(written, fitted, used, overrides, reservation))


def _without_detection(recipe: Recipe, cause: str) -> Recipe:
    """Leave out the arms that detect their boxes, if the rest can do without them. If not, they are refused later."""
    names = [arm.name for arm in recipe.arms if arm.features.get("boxes") == DETECT]
    kept = tuple(arm for arm in recipe.arms if arm.name not in names)
    if not (names and kept) or any(name in arm.against for arm in kept for name in names):
        return recipe
    log.warning(f"leaving out the arm {printable(', '.join(names))}, because {cause}")
    tables = (
        each._replace(rows={row: arm for row, arm in each.rows.items() if arm not in names}) for each in recipe.included
    )
    return replace(recipe, arms=kept, included=tuple(each for each in tables if each.rows))


class StudyRunner:
    def __init__(
        self,
        recipe: Recipe,
        inputs: Any,
        planner: CachePlanner | GivenCache,
        folder: Path,
        execution: Execution,
        extract: bool,
    ) -> None:
        self._recipe, self._inputs, self._folder, self._execution = recipe, inputs, folder, execution
        self._paths: dict[str, CachePaths] = {}
        for arm in recipe.arms:
            with blaming(f"{recipe.path}: arm {arm.name}"):
                self._paths[arm.name] = planner.provide(arm)
        if any(arm.tuning for arm in recipe.arms) and not find_spec("peft"):
            raise EgocacheError(f"{recipe.path}: its LoRA arms need peft: pip install 'egocache[lora]'")
        self.caches, self._extract = list(planner.caches.values()), extract
        self._extracting = for_the_backbone(execution)
        self._identities: dict[tuple[str, ...], Side] = {}  # by the recordings' ids, since caches may differ in those

    def say(self, text: str) -> None:
        if self._execution.progress:
            log.info(text)

    def plan(self) -> Study:
        """Say what there is to do, and find now what would stop the study hours later. This writes nothing."""
        self._check_folders()
        self._check_tunings()
        tasks, summaries, unfinished = [], {}, set()
        lacking = [(each, each.missing()) for each in self.caches]
        if self._extract:
            self._check_splits_first()
            wanted = [(each, missing or each.streams) for each, missing in lacking]
            summaries = extract_together(self._inputs, wanted, self._extracting, dry_run=True)
            for each, missing in lacking:
                if each.streams and not missing and each.lacks_recordings(summaries[each.path]):
                    missing += sorted(each.streams)
        for each, missing in lacking:
            if not missing and not each.lacks_labels(summaries.get(each.path)):
                tasks.append(StudyTask(str(each.path), f"has {', '.join(sorted(each.streams)) or 'labels'}", 0))
            elif self._extract:
                unfinished.add(each.path)
                task = f"{'find faces, and ' * (each.boxes == DETECT)}extract {', '.join(missing)}"
                size = summaries[each.path].size if missing else 0
                tasks.append(StudyTask(str(each.path), task if missing else "extract labels", size))
            else:
                lacked = f"{missing[0]} stream" if missing else "labels"
                raise EgocacheError(f"{each.path}: has no finished {lacked}, and --no-extract adds none")
        wearer = self._recipe.arms[0].settings.wearer  # they all have the same
        cutoffs = {each.path: each.cutoffs_by_split(summaries, wearer) for each in self.caches}
        for arm in self._recipe.arms:  # all of them first, since preparing one may import torch
            with blaming(f"arm {arm.name}"):
                self._check_arm(arm, summaries)
        fitted: dict[str, Run] = {}
        for arm in self._recipe.arms:
            paths = self._paths[arm.name]
            with blaming(f"arm {arm.name}"):
                if not unfinished & set(paths) and (arm.of is None or arm.of in fitted):
                    record = self._prepare(arm, fitted).record
                    if is_finished(folder := find_folder(self._default_folder(arm), record), record):
                        fitted[arm.name] = open_run(folder)
                        tasks.append(StudyTask(arm.name, "is fitted", 0))
                        continue
                if arm.tuning and not self._extract:
                    raise EgocacheError("tuning needs the media, so it can't go with --no-extract or --features")
            size = predictions_size(arm, cutoffs[Path(paths.main)])
            if arm.tuning:  # it extracts the cache again, with the adapter
                size += summaries[Path(paths.main)].size
            tasks.append(StudyTask(arm.name, _task_of(arm), size))
        size, free = sum(task.size for task in tasks), min(map(free_space, (self._folder, self.caches[0].path)))
        note = (
            f"It needs about {size / 1e9:.2f} GB more for features and predictions, and {free / 1e9:.1f} GB are free."
        )
        rows: list[list[Cell]] = [[task.name, task.task, Number(task.size / 1e9, 2)] for task in tasks]
        table = as_text(Table("plan", self._recipe.title, ["Cache or arm", "Task", "GB"], rows, note))
        setups = dict.fromkeys(each for path in summaries if path in unfinished for each in summaries[path].setups)
        text = "\n".join([table, *setups])
        return Study(text, size, {}, None, tuple(tasks))

    def run(self) -> dict[str, Run]:
        execution = with_device(self._execution)
        # A finished cache is passed to `extract` too, which brings its labels up to date.
        if self._extract:
            self.say(f"extracting {counted(len(self.caches), 'cache')}")
            extract_together(self._inputs, [(each, each.streams) for each in self.caches], self._extracting, False)
        fitted: dict[str, Run] = {}
        for number, arm in enumerate(self._recipe.arms, 1):
            with blaming(f"arm {arm.name}"):
                planned = self._prepare(arm, fitted)
                with reserve_run(None, self._default_folder(arm), planned.record) as reservation:
                    done = is_finished(reservation.output, planned.record)
                    self.say(f"arm {number} of {len(self._recipe.arms)}: {printable(arm.name)}{', done' * done}")
                    # A finished tuning trains nothing, but may have a checkpoint to clear away.
                    if done and not arm.tuning:
                        fitted[arm.name] = open_run(reservation.output)
                    else:
                        fitted[arm.name] = planned.run(reservation, execution)
        return fitted

    def _check_folders(self) -> None:
        outputs.require_writable(self._folder / RUNS_FOLDER)
        check_page(self._folder / REPORT_FILE)
        for each in self.caches:
            if self._folder.resolve().is_relative_to(each.path.resolve()):
                raise EgocacheError(f"--out {self._folder}: lies in the cache {each.path}; choose another --out")
            if self._extract:
                outputs.require_writable(each.path)

    def _check_splits_first(self) -> None:
        """Trying an encoder imports torch, and may download it. A mistake in the splits shouldn't wait for that."""
        if tried := next((each for each in self.caches if each.is_custom), None):
            labels = replace(tried, settings=egocache.Settings(labels_only=True))
            (summary,) = extract_together(self._inputs, [(labels, ())], self._extracting, dry_run=True).values()
            for arm in self._recipe.arms:
                with blaming(f"arm {arm.name}"):
                    _require_splits(arm, summary.labels.values())
                    self._check_leaks(arm, summary)

    def _check_leaks(self, arm: Arm, summary: Summary) -> None:
        ids = tuple(summary.labels)
        if ids not in self._identities:
            self._identities[ids] = identities_before_extraction(summary.labels)
        sides = [in_splits(self._identities[ids], names) for names in dict.fromkeys(arm.settings.splits)]
        where = self._inputs.manifest or self._inputs.name
        require_apart(sides, self._inputs.dataset, where)
        if arm.settings.folds:
            sets_for_folds(sides[0], arm.settings.folds, where)

    def _check_arm(self, arm: Arm, summaries: Mapping[Path, Summary]) -> None:
        paths, splits = self._paths[arm.name], arm.settings.splits
        if self._extract:  # the extraction will bring the cache's labels up to date, so the inputs' are checked
            _check_labels(arm, summaries[Path(paths.main)], paths.main)
            _check_boxes(arm, summaries[boxed := Path(paths.holding("person"))], boxed)
            self._check_leaks(arm, summaries[Path(paths.main)])
        else:
            read = Splits((), (), splits.scored) if arm.counterfactual else splits
            if calibration := open_corpus(paths, arm.settings, read, arrays_for(arm.counterfactual)).calibration:
                require_onsets(truth_of(calibration, arm.settings), paths.main)

    def _check_tunings(self) -> None:
        for arm in self._recipe.arms:
            if (tuning := arm.tuning) and self._inputs:
                settings = self._settings_of(self._paths[arm.name])
                with blaming(f"arm {arm.name}"):
                    egocache.Tunable.check(settings, rank=tuning.rank, alpha=tuning.alpha, upper=tuning.upper)

    def _prepare(self, arm: Arm, fitted: Mapping[str, Run]) -> "PlannedFit | PlannedEvaluation | PlannedTuning":
        paths = self._paths[arm.name]
        if arm.of and arm.tuning:
            from heads.tuning import PlannedTuning

            return PlannedTuning(fitted[arm.of], paths, self._inputs, arm.tuning, self._settings_of(paths).weights)
        if arm.of and arm.counterfactual:
            from heads.evaluation import PlannedEvaluation
            from heads.runs.weights import with_code

            return PlannedEvaluation(with_code(fitted[arm.of], arm.settings.row.code), paths, None, *arm.counterfactual)
        return PlannedFit(paths, arm.settings, device=self._execution.device)

    def _settings_of(self, paths: CachePaths) -> egocache.Settings:
        return next(each.settings for each in self.caches if each.path == paths.main)

    def _default_folder(self, arm: Arm) -> Path:
        return self._folder / RUNS_FOLDER / _slug(arm.name)


def _require_splits(arm: Arm, recordings: Collection[RecordingLabels]) -> None:
    for names in arm.settings.splits:
        if names and not any(each.split in names for each in recordings):
            raise EgocacheError(f"it needs {' or '.join(names)} recordings with speech labels, and there are none")


def _check_labels(arm: Arm, summary: Summary, cache: object) -> None:
    settings = arm.settings
    cast = [
        (each, wearer)
        for name, each in summary.labels.items()
        if any(each.split in names for names in settings.splits)
        for wearer in castings(name, each.speech, each.cutoffs, each.wearer, settings.wearer).values()
    ]
    _require_splits(arm, [each for each, _ in cast])
    if settings.splits.calibration:
        own = ((each, wearer) for each, wearer in cast if each.split in settings.splits.calibration)
        timelines = [Timeline("", each.group, each.cutoffs, wearer, each.speech) for each, wearer in own]
        if not (dev := Truth(timelines, settings.label_rule)).onsets.rows.size:
            require_onsets(dev, cache)


def _check_boxes(arm: Arm, summary: Summary, cache: object) -> None:
    splits = Splits((), (), arm.settings.splits.scored) if arm.counterfactual else arm.settings.splits
    read = {name: each for name, each in summary.labels.items() if any(each.split in names for names in splits)}
    require_tied(arm.settings, splits, {name: each.boxes_by for name, each in read.items()}, cache)
    needed = BOX_ARRAYS & {*arm.settings.arrays, *arrays_for(arm.counterfactual)}
    if needed and not any(each.has_boxes or each.boxes_by for each in read.values()):
        raise EgocacheError("no recording has boxes, and this needs them; add a boxes column")


def _task_of(arm: Arm) -> str:
    if arm.of is None:
        return f"fit {arm.settings.fusion}, {counted(len(arm.settings.seeds), 'seed')}"
    return f"tune {arm.of}, and extract again" if arm.tuning else f"score {arm.of} under {arm.counterfactual}"


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9+]+(?:\.[0-9]+)?", name.lower()[:60])) or short_hash(name)
