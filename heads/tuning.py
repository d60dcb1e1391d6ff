"""`tune`: train a LoRA adapter, extract features with it, and score those as a fit would."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import egocache
from egocache import EgocacheError, Inputs, Tunable, choose_device
from egocache.constants import STREAM_OF
from egocache.files.outputs import Reservation, require_writable
from heads.batches.corpus import CachePaths, is_url, open_corpus, verify
from heads.batches.feed import Feed
from heads.devices import seeded, within_memory
from heads.fitting import PlannedFit
from heads.labels.castings import refuse_tuning
from heads.runs.destination import commit_run, is_finished, reserve_run
from heads.runs.folder import ADAPTER_FOLDER
from heads.runs.held_out import seen_by
from heads.runs.inputs import inputs_of, other_inputs
from heads.runs.run import Run, as_run, open_run
from heads.runs.weights import choose_seed, head_bytes, load_head, require_same_streams
from heads.runs.writer import describe, truth_of
from heads.scores.metrics import require_onsets
from heads.settings import Execution, Tuning, for_the_backbone, require_tunable, with_device
from heads.training.checkpoint import TuningCheckpoint
from heads.training.lora import LoraTrainer


def tune(
    run: Run | str | Path,
    features: str | Path,
    inputs: Inputs,
    tuning: Tuning | None = None,
    out: str | Path | None = None,
    *,
    cache: str | Path | None = None,
    weights: str | Path | None = None,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    execution: Execution | None = None,
) -> Run:
    """Train a LoRA adapter and the head of `run` together. Call it again to resume.

    `features` is the cache that the run was fitted on, and `inputs` are its media. The adapted features go to `cache`.
    """
    run = as_run(run)
    planned = PlannedTuning(
        run, CachePaths(features, audio_from, visual_from), inputs, tuning or Tuning(), weights, cache
    )
    with reserve_run(out, Path("runs", f"{run.path.resolve().name}-lora"), planned.record) as reservation:
        return planned.run(reservation, with_device(execution))


class PlannedTuning:
    """A tuning whose run and caches are checked. Its `record` describes the new run."""

    def __init__(
        self,
        run: Run,
        paths: CachePaths,
        inputs: Inputs,
        tuning: Tuning,
        weights: str | Path | None,
        cache: str | Path | None = None,
    ) -> None:
        self._run, self._paths, self._inputs, self._tuning = run, paths, inputs, tuning
        self._weights, self._cache, seed = weights, cache, choose_seed(run, tuning.seed)
        refuse_tuning(run.settings.wearer)
        require_tunable(run.settings)
        self._settings = settings = replace(
            run.settings, seeds=[seed], calibrate=tuning.calibrate or run.settings.calibrate
        )
        self._corpus = corpus = open_corpus(paths, settings, settings.splits)
        require_same_streams(run, corpus.streams, paths.main)
        if difference := next(other_inputs(inputs_of(run), corpus.inputs), None):
            raise EgocacheError(f"{paths.main}: {difference}. Give the caches that {run.path} was fitted on")
        held_out = {each.id: corpus.identities[each.id] for each in (*corpus.calibration, *corpus.scored)}
        if seen_by(run, "trained_on", held_out, corpus.dataset).recordings:
            advice = "; fit it with --calibrate too" * (not run.settings.calibrate and settings.calibrate)
            raise EgocacheError(f"{run.path}: its head was trained on recordings that are held out here{advice}")
        head = hashlib.sha256(head_bytes(run, seed)).hexdigest()
        if corpus.calibration:
            require_onsets(truth_of(corpus.calibration, settings), paths.main)
        self.record: dict[str, Any] = describe(corpus, settings)
        start = {key: self.record[key] for key in ("streams", "labels_digest", "media_digest")} | {"head": head}
        self.record["tuning"] = asdict(replace(tuning, seed=seed, calibrate=settings.calibrate)) | {"from": start}

    def prepare(self, execution: Execution) -> LoraTrainer:
        corpus, settings, tuning, device = self._corpus, self._settings, self._tuning, choose_device(execution.device)
        verify(corpus)
        head = load_head(self._run, settings.seeds[0], corpus.shapes, device)
        with seeded(device, settings.seeds[0]):
            model = Tunable(
                egocache.open_cache(self._paths.main),
                self._inputs,
                [each.id for each in corpus.training],
                rank=tuning.rank,
                alpha=tuning.alpha,
                upper=tuning.upper,
                weights=self._weights,
                execution=for_the_backbone(execution),
            )
        feed = Feed(corpus.training, corpus.shapes, settings, device, execution.memory)
        return LoraTrainer(model, head, feed, tuning)

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        """A tuning that is already finished is not done again."""
        checkpoint = TuningCheckpoint.beside(reservation.output, self.record["tuning"])
        if is_finished(reservation.output, self.record):
            tuned = open_run(reservation.output)
        else:
            self._write(reservation.draft, checkpoint, execution)
            tuned = commit_run(reservation)
        if checkpoint.is_ours():
            checkpoint.path.unlink()
        return tuned

    def _write(self, draft: Path, checkpoint: TuningCheckpoint, execution: Execution) -> None:
        main = Path(self._paths.main).resolve()
        if self._cache and not checkpoint.path.exists():
            _require_free(self._cache)
        require_writable(Path(self._cache or main.parent))
        with within_memory():
            trainer = self.prepare(execution)
            trainer.run(checkpoint, execution.progress)
            name, inputs, head = trainer.model.save(draft / ADAPTER_FOLDER), trainer.model.inputs, trainer.head
            added = {"parameters": sum(each.numel() for each in trainer.parameters), "tuning_losses": trainer.losses}
            del trainer  # the extraction loads a model of its own
            cache = Path(self._cache or main.with_name(f"{main.name}-{name}"))
            try:
                self._extract(inputs, draft / ADAPTER_FOLDER, cache, execution)
            except EgocacheError as error:
                raise EgocacheError(f"{error}\nThe tuning is saved, so running this again goes on from here") from None
            scoring = PlannedFit(self._paths._replace(main=cache), self._settings)
            scoring.record |= added | {"tuning": self.record["tuning"], "adapted_cache": cache.name}
            scoring.record["labels_by"] = sorted({*self._corpus.labels_by, *self._run.labels_by})
            scoring.write(draft, execution, [head])

    def _extract(self, inputs: Inputs, adapter: Path, cache: Path, execution: Execution) -> None:
        """Extract every stream that the run read from the frozen cache, so that the new cache can take its place."""
        frozen, paths = egocache.open_cache(self._paths.main), self._paths
        names = {STREAM_OF[array] for array in self._settings.arrays if paths.holding(array) == paths.main}
        names |= {"visual"} if "people" in names else set()  # the jitter counterfactual pools people again
        streams = {name: stream for name, stream in frozen.streams.items() if name in names}
        for part in egocache.settings_for(streams, weights=self._weights, adapter=adapter):
            if faults := egocache.extract(inputs, part, cache, execution=for_the_backbone(execution)).faults:
                raise EgocacheError(next(iter(faults.values())))


def _require_free(cache: str | Path) -> None:
    path = Path(cache)
    if is_url(cache) or (path.exists() and (path.is_file() or any(path.iterdir()))):
        raise EgocacheError(f"--cache {cache}: the adapted features need a new folder of their own")
