"""A tuning from start to end: train, extract with the adapter, and score that cache as any fit would."""

import hashlib
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import egocache
from egocache import EgocacheError, Inputs, Tunable, choose_device
from heads.batches.corpus import Features, open_corpus, verify
from heads.batches.feed import Feed
from heads.evaluation import count_seen, require_same_streams
from heads.fitting import Fit
from heads.fusions import STREAM_OF
from heads.runs import folder as runs
from heads.runs.destination import checkpoint_of, commit_run, is_checkpoint_of, is_finished, reserve_run
from heads.runs.folder import Run, record_of
from heads.runs.outputs import Reservation, require_writable
from heads.runs.weights import choose_seed, head_bytes, load_head
from heads.runs.writer import describe, truth_of
from heads.scores.metrics import require_onsets
from heads.settings import Execution, Settings, Tuning, arrays_of, splits_of
from heads.training.inference import for_the_backbone, resolved, within_memory
from heads.training.loop import seeded
from heads.training.lora import Descent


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
    """Train an adapter, from a run on the frozen `features` of `inputs`. The adapted features go to `cache`."""
    run = runs.as_run(run)
    planned = Tune(run, Features(features, audio_from, visual_from), inputs, tuning or Tuning(), weights, cache)
    with reserve_run(out, Path("runs", f"{run.path.resolve().name}-lora"), planned.record) as reservation:
        return planned.run(reservation, resolved(execution))


def require_tunable(settings: Settings) -> None:
    if "global" not in arrays_of(settings) or settings.hold or settings.folds:
        raise EgocacheError("tuning needs a run that reads global at every cutoff, with no --hold or --folds")


class Tune:
    """Checked and described, but not yet run."""

    def __init__(
        self,
        run: Run,
        features: Features,
        inputs: Inputs,
        tuning: Tuning,
        weights: str | Path | None,
        cache: str | Path | None = None,
    ) -> None:
        self._run, self._features, self._inputs, self._tuning = run, features, inputs, tuning
        self._weights, self._cache, seed = weights, cache, choose_seed(run, tuning.seed)
        require_tunable(run.settings)
        self._settings = settings = replace(
            run.settings, seeds=[seed], calibrate=tuning.calibrate or run.settings.calibrate
        )
        self._corpus = corpus = open_corpus(features, settings, splits_of(settings))
        require_same_streams(run, corpus.streams, features.main)
        held_out = {each.id: corpus.recordings[each.id] for each in (*corpus.calibration, *corpus.scored)}
        if count_seen(record_of(run), "trained_on", held_out):
            advice = "; fit it with --calibrate too" * (not run.settings.calibrate and settings.calibrate)
            raise EgocacheError(f"{run.path}: its head was trained on recordings that are held out here{advice}")
        head = hashlib.sha256(head_bytes(run, seed)).hexdigest()
        if corpus.calibration:
            require_onsets(truth_of(corpus.calibration, settings), features.main)
        self.record: dict[str, Any] = describe(corpus, settings)
        start = {key: self.record[key] for key in ("streams", "labels_digest", "media_digest")} | {"head": head}
        self.record["tuning"] = asdict(replace(tuning, seed=seed, calibrate=settings.calibrate)) | {"from": start}

    def prepare(self, execution: Execution) -> tuple[Tunable, Descent]:
        corpus, settings, tuning, device = self._corpus, self._settings, self._tuning, choose_device(execution.device)
        verify(corpus)
        self._head = load_head(self._run, settings.seeds[0], corpus.shapes)
        with seeded(device, settings.seeds[0]):
            model = Tunable(
                egocache.open_cache(self._features.main),
                self._inputs,
                [example.id for example in corpus.training],
                rank=tuning.rank,
                alpha=tuning.alpha,
                upper=tuning.upper,
                weights=self._weights,
                execution=for_the_backbone(execution),
            )
        feed = Feed(corpus.training, corpus.shapes, settings, device, execution.memory)
        return model, Descent(model, self._head, feed, settings, tuning)

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        """A tuning that is finished is not done again."""
        folder, checkpoint = reservation.output, checkpoint_of(reservation.output)
        if is_finished(folder, self.record):
            tuned = runs.open_run(folder)
        else:
            self._write(reservation.draft, checkpoint, execution)
            tuned = commit_run(reservation)
        if is_checkpoint_of(checkpoint, self.record["tuning"]):
            checkpoint.unlink()
        return tuned

    def _write(self, scratch: Path, checkpoint: Path, execution: Execution) -> None:
        if self._cache and not checkpoint.exists():
            _require_free(self._cache)
        require_writable(Path(self._cache or Path(self._features.main).resolve().parent))
        with within_memory():
            model, descent = self.prepare(execution)
            descent.run(checkpoint, self.record["tuning"], execution.progress)
            name, inputs = model.save(scratch / runs.ADAPTER_FOLDER), model.inputs
            added = {"parameters": sum(each.numel() for each in descent.parameters), "tuning_losses": descent.losses}
            del model, descent  # the extraction loads its own
            main = Path(self._features.main).resolve()
            self.cache = Path(self._cache or main.with_name(f"{main.name}-{name}"))
            self._extract(inputs, scratch / runs.ADAPTER_FOLDER, execution)
            scoring = Fit(self._features._replace(main=self.cache), self._settings)
            scoring.record |= added | {"tuning": self.record["tuning"], "adapted_cache": self.cache.name}
            scoring.write(scratch, execution, [self._head])

    def _extract(self, inputs: Inputs, adapter: Path, execution: Execution) -> None:
        """All that the run read from the frozen cache, so that the new one can take its place."""
        frozen, features = egocache.open_cache(self._features.main), self._features
        names = {STREAM_OF[array] for array in arrays_of(self._settings) if features.holding(array) == features.main}
        names |= {"visual"} if "people" in names else set()  # jitter pools people again
        streams = {name: stream for name, stream in frozen.streams.items() if name in names}
        extracting = for_the_backbone(execution)
        for part in egocache.settings_for(streams, weights=self._weights, adapter=adapter):
            try:
                if faults := egocache.extract(inputs, part, self.cache, execution=extracting).faults:
                    raise EgocacheError(next(iter(faults.values())))
            except EgocacheError as error:
                cause = str(error).replace("--out", "--cache")
                raise EgocacheError(f"{cause}\nThe tuning is kept for when you run this again") from None


def _require_free(cache: str | Path) -> None:
    """Found now, and not after the training."""
    path = Path(cache)
    if re.match(r"\w\w+:/", str(cache)) or (path.exists() and (path.is_file() or any(path.iterdir()))):
        raise EgocacheError(f"--cache {cache}: the adapted features need a new folder of their own")
