"""`tune`: train a LoRA adapter, extract features with it, and score those as a fit would."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

import egocache
from egocache import EgocacheError, Inputs, Tunable, choose_device
from egocache.constants import STREAM_OF
from egocache.files.hashes import hash_bytes
from egocache.files.outputs import Reservation, require_writable
from heads.batches.corpus import open_corpus, verify
from heads.batches.feed import Feed
from heads.batches.paths import CachePaths, is_url
from heads.devices import seeded, within_memory
from heads.fitting import PlannedFit
from heads.labels.castings import refuse_tuning
from heads.models.parts import FusionHead
from heads.runs.destination import commit_run, is_finished, reserve_run
from heads.runs.folder import ADAPTER_FOLDER
from heads.runs.input_changes import other_inputs
from heads.runs.other_data import with_warnings_of
from heads.runs.run import Run, as_run, open_run
from heads.runs.train_overlap import seen_in_training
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

    `features` is the cache that the run was fitted on, and `inputs` are its media. The adapted
    features go to `cache`.
    """
    run = as_run(run)
    paths = CachePaths(features, audio_from, visual_from)
    planned = PlannedTuning(run, paths, inputs, tuning or Tuning(), weights, cache)
    default = Path("runs", f"{run.path.resolve().name}-lora")
    with reserve_run(out, default, planned.record) as reservation:
        return planned.run(reservation, with_device(execution))


class _Tuned(NamedTuple):
    """What is kept of a finished training. It holds no backbone, so the extraction has room."""

    adapter_name: str
    inputs: Inputs
    head: FusionHead
    parameters: int
    losses: list[float]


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
        self._run = run
        self._paths = paths
        self._inputs = inputs
        self._tuning = tuning
        self._weights = weights
        self._cache = cache
        self._seed = choose_seed(run, tuning.seed)
        refuse_tuning(run.settings.wearer)
        require_tunable(run.settings)
        calibrate = tuning.calibrate or run.settings.calibrate
        self._settings = replace(run.settings, seeds=[self._seed], calibrate=calibrate)
        self._corpus = open_corpus(paths, self._settings, self._settings.splits)
        self._require_fitted_caches()
        self._require_held_out()
        if self._corpus.calibration:
            require_onsets(truth_of(self._corpus.calibration, self._settings), paths.main)

        record = describe(self._corpus, self._settings)
        self._identity = asdict(replace(tuning, seed=self._seed, calibrate=calibrate))
        self._identity["from"] = {
            "streams": record.streams,
            "labels_digest": record.labels_digest,
            "media_digest": record.media_digest,
            "head": hash_bytes(head_bytes(run, self._seed)),
        }
        self.record = structs.replace(record, tuning=self._identity)

    def _require_fitted_caches(self) -> None:
        run = self._run
        cache = self._paths.main
        require_same_streams(run, self._corpus.streams, cache)
        difference = next(other_inputs(run.record.inputs, self._corpus.inputs), None)
        if difference:
            raise EgocacheError(f"{cache}: {difference}. Give the caches that {run.path} was fitted on")

    def _require_held_out(self) -> None:
        run = self._run
        corpus = self._corpus
        names = [recording.id for recording in (*corpus.calibration, *corpus.scored)]
        held_out = {name: corpus.identities[name] for name in names}
        if seen_in_training(run.record, held_out, corpus.dataset).recordings:
            message = f"{run.path}: its head was trained on recordings that are held out here"
            if self._settings.calibrate and not run.settings.calibrate:
                message += "; fit it with --calibrate too"
            raise EgocacheError(message)

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        """A tuning that is already finished is not done again."""
        checkpoint = TuningCheckpoint.beside(reservation.output, self._identity)
        if is_finished(reservation.output, self.record):
            tuned = open_run(reservation.output)
        else:
            self._write(reservation.draft, checkpoint, execution)
            tuned = commit_run(reservation)
        if checkpoint.is_ours():
            checkpoint.path.unlink()
        return tuned

    @within_memory()
    def _write(self, draft: Path, checkpoint: TuningCheckpoint, execution: Execution) -> None:
        adapter = draft / ADAPTER_FOLDER
        self._require_place_for_features(is_resuming=checkpoint.path.exists())
        tuned = self._train(adapter, checkpoint, execution)
        cache = self._adapted_cache(tuned.adapter_name)
        try:
            self._extract(tuned.inputs, adapter, cache, execution)
        except EgocacheError as error:
            advice = "The tuning is saved, so running this again goes on from here"
            raise EgocacheError(f"{error}\n{advice}") from None
        self._score(draft, tuned, cache, execution)

    def _require_place_for_features(self, is_resuming: bool) -> None:
        if self._cache and not is_resuming:
            _require_free(self._cache)
        require_writable(Path(self._cache or Path(self._paths.main).resolve().parent))

    def prepare(self, execution: Execution) -> LoraTrainer:
        """Load the backbone, the head and the training rows."""
        corpus = self._corpus
        device = choose_device(execution.device)
        verify(corpus)
        head = load_head(self._run, self._seed, corpus.shapes, device)
        with seeded(device, self._seed):
            model = Tunable(
                egocache.open_cache(self._paths.main),
                self._inputs,
                [recording.id for recording in corpus.training],
                rank=self._tuning.rank,
                alpha=self._tuning.alpha,
                upper=self._tuning.upper,
                weights=self._weights,
                execution=for_the_backbone(execution),
            )
        feed = Feed(corpus.training, corpus.shapes, self._settings, device, execution.memory)
        return LoraTrainer(model, head, feed, self._tuning)

    def _train(self, adapter: Path, checkpoint: TuningCheckpoint, execution: Execution) -> _Tuned:
        trainer = self.prepare(execution)
        trainer.run(checkpoint, execution.progress)
        adapter_name = trainer.model.save(adapter)
        parameters = sum(parameter.numel() for parameter in trainer.parameters)
        return _Tuned(adapter_name, trainer.model.inputs, trainer.head, parameters, trainer.losses)

    def _adapted_cache(self, adapter_name: str) -> Path:
        frozen = Path(self._paths.main).resolve()
        return Path(self._cache or frozen.with_name(f"{frozen.name}-{adapter_name}"))

    def _extract(self, inputs: Inputs, adapter: Path, cache: Path, execution: Execution) -> None:
        """Extract every stream that the run read from the frozen cache, so that `cache` replaces it."""
        paths = self._paths
        arrays = [array for array in self._settings.arrays if paths.holding(array) == paths.main]
        names = {STREAM_OF[array] for array in arrays}
        if "people" in names:  # the jitter counterfactual pools people again
            names.add("visual")
        frozen = egocache.open_cache(paths.main)
        streams = {name: stream for name, stream in frozen.streams.items() if name in names}
        for settings in egocache.settings_for(streams, weights=self._weights, adapter=adapter):
            summary = egocache.extract(inputs, settings, cache, execution=for_the_backbone(execution))
            if summary.faults:
                raise EgocacheError(next(iter(summary.faults.values())))

    def _score(self, draft: Path, tuned: _Tuned, cache: Path, execution: Execution) -> None:
        scoring = PlannedFit(self._paths._replace(main=cache), self._settings)
        scoring.record = structs.replace(
            with_warnings_of(scoring.record, self._run.record),
            tuning=self._identity,
            tuning_losses=tuned.losses,
            adapted_cache=cache.name,
            parameters=tuned.parameters,
            learnt_from=self._run.record.learnt_from,
        )
        scoring.write(draft, execution, [tuned.head])


def _require_free(cache: str | Path) -> None:
    path = Path(cache)
    is_taken = path.exists() and (path.is_file() or any(path.iterdir()))
    if is_url(cache) or is_taken:
        raise EgocacheError(f"--cache {cache}: the adapted features need a new folder of their own")
