"""`fit`: check the caches, train, calibrate, score, and write the run."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from torch import Tensor

from egocache import EgocacheError, choose_device, counted, each_notice_once, open_cache
from egocache.files.outputs import Reservation
from heads.batches.corpus import Corpus, open_corpus, verify
from heads.batches.feed import Feed
from heads.batches.hours import first_hours, hours_in
from heads.batches.identities import origins_in
from heads.batches.joining import JoinedRecording
from heads.batches.leaks import Side, independent_sets
from heads.batches.paths import CachePaths, added_arrays
from heads.batches.voices import suited_to_voices
from heads.devices import within_memory
from heads.fusions import has_own_units, stream_of
from heads.labels.castings import SAME_FEATURES
from heads.labels.truth import Truth
from heads.models.own import trial_batch
from heads.models.own_code import with_head_loaded
from heads.models.parts import FusionHead
from heads.models.responses import Response
from heads.models.state import save_state, state_of
from heads.models.trial import Trial
from heads.notices import log
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import HEAD_FILE, seed_folder
from heads.runs.other_data import AlsoCaches, StartingHeads
from heads.runs.provenance import provenance
from heads.runs.record import Calibration, Epoch, Provenance, Record
from heads.runs.run import Run
from heads.runs.train_overlap import adapter_saw
from heads.runs.weights import trial_for
from heads.runs.writer import Forecasts, describe, joined, truth_of, write_results
from heads.scores.metrics import calibrate, require_onsets
from heads.scores.threads import in_threads
from heads.settings import MIN_HOURS, Callback, Execution, Settings
from heads.training.curve import LearningCurve, feed_like
from heads.training.inference import RecordingForecast, forecast
from heads.training.loop import train, trainable

NAME_LENGTH = 200  # of a run's default folder


class DivergedError(EgocacheError):
    """The trained heads give scores that are not finite."""


def fit(
    features: str | Path,
    settings: Settings,
    out: str | Path | None = None,
    *,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    with_: str | Path | Iterable[str | Path] = (),
    also: str | Path | Iterable[str | Path] = (),
    init: Run | str | Path | None = None,
    callback: Callback | None = None,
    execution: Execution | None = None,
) -> Run:
    """Train a head for each seed and score it.

    `features` is the cache that gives the labels. `audio_from` and `visual_from` take those streams
    from other caches of the same media, and `with_` adds other caches' local streams. `also` adds
    the training recordings of other caches, and `init` is a run whose heads to start from. After each
    epoch of each head, `callback` gets that entry of `Run.learning_curve`. The run is written to
    `out`, by default `runs/<cache>-<fusion>`.
    """
    execution = execution or Execution()
    start = init.path if isinstance(init, Run) else init
    paths = CachePaths.given(features, audio_from, visual_from, with_, also, start)
    planned = PlannedFit(paths, settings, callback, execution.device)
    with reserve_run(out, _default_folder(paths, planned.settings), planned.record) as reservation:
        return planned.run(reservation, execution)


def _default_folder(paths: CachePaths, settings: Settings) -> Path:
    fusion = str(settings.fusion).rpartition(":")[2]  # a user's head goes by its class's name
    name = f"{Path(paths.main).resolve().name}-{fusion}"
    for added in paths.added:
        name += f"-with-{Path(added).resolve().name}"
    return Path("runs", name[:NAME_LENGTH])


class _Round(NamedTuple):
    """One training of all the seeds. A fit has one round, or one for each fold."""

    fold: int | None
    training: list[JoinedRecording]
    held_out: list[list[JoinedRecording]]  # the sets that it then forecasts, with dev first


@dataclass
class _Outcome:
    """What the rounds of a fit have given so far."""

    forecasts: dict[str, RecordingForecast] = field(default_factory=dict)  # by recording
    curve: list[Epoch] = field(default_factory=list)
    responses: dict[str, Response] = field(default_factory=dict)  # of a user's head, by seed
    unsaved: dict[Path, dict[str, Tensor]] = field(default_factory=dict)  # weights, by their file
    parameters: int = 0
    provenance: Provenance = field(default_factory=Provenance)


class PlannedFit:
    """A fit whose caches are checked. Its `record` decides where the run may be written."""

    def __init__(
        self,
        paths: CachePaths,
        settings: Settings,
        callback: Callback | None = None,
        device: str | None = None,
    ) -> None:
        settings = with_head_loaded(settings).with_row(added=added_arrays(paths))
        if paths.added and not settings.row.arrays:
            raise EgocacheError(f"--with: {settings.fusion} reads no features, so there is nothing to add to")
        settings = suited_to_voices(settings, paths)
        if settings.detector_errors and settings.row.hears_voices and not paths.also:
            raise EgocacheError(f"--detector-errors acts on labels, and this head reads the voices of {paths.main}")
        self._cache = paths.main
        self._callback = callback
        self._corpus = open_corpus(paths, settings, settings.splits)
        self.settings = _suited_to(self._corpus, settings)
        _require_unseen(self._corpus, paths.main)
        self._folds = make_folds(self._corpus, settings.folds, paths.main) if settings.folds else []
        fold_names = [[recording.id for recording in fold] for fold in self._folds]
        self.record = structs.replace(describe(self._corpus, self.settings), folds=fold_names)
        if settings.hours:
            fewest = min(hours_in(round_.training) for round_ in self._rounds())
            self.record = structs.replace(self.record, trained_hours=fewest)
        self._also = AlsoCaches(paths, self.settings, self._corpus)
        self.record = self._also.added_to(self.record)
        self._start: StartingHeads | None = None
        if paths.init:
            self._start = StartingHeads(paths.init, self.settings, self._corpus, paths.main)
            self.record = self._start.added_to(self.record)
        self._trial: Trial | None = None  # it checks a user's head
        if settings.row.source:
            self._trial = trial_for(self.settings, self.record, choose_device(device))
            with within_memory():
                self.record = structs.replace(self.record, behaviour=self._trial.rehearse())

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        """Write the run into the reserved draft, and then move it into place."""
        return self.start(reservation, execution)()

    def start(self, reservation: Reservation, execution: Execution) -> Callable[[], Run]:
        """Train and forecast. The function that this gives saves, scores and commits the run.

        It needs neither the device nor a user's code, so another thread may call it.
        """
        write_rest = self._compute(reservation.draft, execution)

        def finish() -> Run:
            write_rest()
            run = commit_run(reservation)
            # The run keeps a user's code, so that it can be evaluated without naming that again.
            return replace(run, settings=run.settings.with_row(code=self.settings.row.code))

        return finish

    def write(self, draft: Path, execution: Execution, trained: list[FusionHead]) -> None:
        """Score heads that are already trained, and write their run into the folder `draft`."""
        write_rest = self._compute(draft, execution, trained)
        write_rest()

    @within_memory()
    @each_notice_once(log)  # and not once for each seed and fold
    def _compute(
        self, draft: Path, execution: Execution, trained: list[FusionHead] | None = None
    ) -> Callable[[], None]:
        """All the work on the device. Gives the function that writes the rest of the run."""
        dev = self._truth_of_dev(needs_onsets=not trained)  # a tuning has checked its onsets
        self._check_features()
        truth = truth_of(self._corpus.scored, self.settings)
        device = choose_device(execution.device)
        outcome = _Outcome()
        for round_ in self._rounds():
            _save_weights(outcome.unsaved)  # of the fold before, so that only one fold's are held
            training = [*round_.training, *self._also.recordings]
            feed = Feed(training, self._corpus.shapes, self.settings, device, execution.memory)
            heads = trained or self._train(round_, feed, execution, outcome)
            feed.free()
            # The weights are taken first, so that `_keep` sees whatever forecasting changes.
            states = [state_of(head) for head in heads]
            outcome.forecasts |= self._forecast(round_, heads, feed)
            self._keep(draft, round_, heads, states, feed, outcome)

        def write_rest() -> None:
            _save_weights(outcome.unsaved)
            write_results(draft, self._finished_record(outcome, dev), truth, outcome.forecasts)

        return write_rest

    def _truth_of_dev(self, needs_onsets: bool) -> Truth | None:
        """What the thresholds are chosen on, if the run is calibrated."""
        if not self._corpus.calibration:
            return None
        dev = truth_of(self._corpus.calibration, self.settings)
        if needs_onsets:
            require_onsets(dev, self._cache)
        return dev

    def _check_features(self) -> None:
        if self.settings.wearer == "each" and self.settings.arrays:
            log.warning(SAME_FEATURES)
        asked = self.settings.hours
        found = self.record.trained_hours
        if asked and found and found < asked - MIN_HOURS:
            log.warning(f"--hours {asked:g}: {self._cache} has only {found:.3g} h to train on, so all of it is used")
        verify(self._corpus)
        self._also.verify()

    def _rounds(self) -> list[_Round]:
        corpus = self._corpus
        if self._folds:
            rounds = []
            for number, fold in enumerate(self._folds):
                others = [recording for recording in corpus.training if recording not in fold]
                rounds.append(_Round(number, first_hours(others, self.settings.hours), [fold]))
            return rounds
        if corpus.calibration and corpus.calibration != corpus.scored:
            return [_Round(None, corpus.training, [corpus.calibration, corpus.scored])]
        return [_Round(None, corpus.training, [corpus.scored])]

    def _train(self, round_: _Round, feed: Feed, execution: Execution, outcome: _Outcome) -> list[FusionHead]:
        if feed.streamed:
            log.warning(f"the features don't fit in memory, so they stream within {execution.memory:g} GB")
        has_dev = self.settings.calibrate or self.settings.eval == "dev"
        dev = round_.held_out[0] if has_dev else []
        curve = LearningCurve(feed, dev, round_.fold, self._callback)

        def after_epoch(epoch: int, heads: list[FusionHead], losses: list[float]) -> None:
            if self._trial:  # so that a mistake in a user's head doesn't wait for the last epoch
                rows = trial_batch(feed)
                self._trial.require_rows_apart(heads[0], rows)
                self._trial.require_saved(heads[0], self.settings.seeds[0], real=[rows])
            curve.add_epoch(epoch, heads, losses)

        start = self._start.heads(feed.device) if self._start else None
        heads = train(feed, execution.progress, after_epoch, start)
        outcome.curve += [Epoch(**entry) for entry in curve.entries]
        return heads

    def _forecast(self, round_: _Round, heads: list[FusionHead], trained_on: Feed) -> Forecasts:
        forecasts: dict[str, RecordingForecast] = {}
        for recordings in round_.held_out:
            forecasts |= forecast(heads, feed_like(trained_on, recordings))
        if not all(np.isfinite(found.probabilities).all() for found in forecasts.values()):
            raise DivergedError(f"the training diverged; give a lower --lr than {self.settings.lr:g}")
        return forecasts

    def _keep(
        self,
        draft: Path,
        round_: _Round,
        heads: list[FusionHead],
        states: list[dict[str, Tensor]],
        feed: Feed,
        outcome: _Outcome,
    ) -> None:
        """Note in `outcome` each seed's weights, and what the record will say of the heads."""
        for seed, head, state in zip(self.settings.seeds, heads, states, strict=True):
            if self._trial:
                self._trial.require_saved(head, seed, state, [trial_batch(feed)])
                if round_.fold is None:
                    outcome.responses[str(seed)] = self._trial.response(head)
            folder = seed_folder(draft, seed)
            if round_.fold is not None:
                folder /= f"fold-{round_.fold}"
            folder.mkdir(parents=True)
            outcome.unsaved[folder / HEAD_FILE] = state
        outcome.parameters = sum(parameter.numel() for parameter in trainable(heads[0]))
        outcome.provenance = provenance(feed)

    def _finished_record(self, outcome: _Outcome, dev: Truth | None) -> Record:
        """The planned record with what the training gave, and with the thresholds that `dev` chooses."""
        record = structs.replace(self.record, learning_curve=outcome.curve, provenance=outcome.provenance)
        if not record.tuning:  # a tuning has counted its adapter's parameters too
            record = structs.replace(record, parameters=outcome.parameters)
        if record.behaviour:
            record = structs.replace(record, behaviour=record.behaviour | {"trained": outcome.responses})
        if dev:
            chosen = calibrate(dev, self.settings.seeds, joined(outcome.forecasts, dev))
            record = structs.replace(record, calibration=Calibration(**chosen))
        return record


def _save_weights(unsaved: dict[Path, dict[str, Tensor]]) -> None:
    """Write the weights, and let go of them."""
    in_threads(save_state, unsaved.values(), unsaved.keys())
    unsaved.clear()


def _suited_to(corpus: Corpus, settings: Settings) -> Settings:
    """The settings, with what only the caches can tell."""
    if not settings.row.source:  # a user's head gets the values as they are stored
        arrays = [array for array in settings.arrays if array != "person_valid"]
        in_own_units = [array for array in arrays if has_own_units(corpus.streams[stream_of(array)].settings)]
        settings = settings.with_row(standardised=tuple(in_own_units))
    if "global" in corpus.shapes:
        settings = replace(settings, layers=corpus.shapes["global"][0])
    return settings


def _require_unseen(corpus: Corpus, cache: str | Path) -> None:
    """Refuse held-out recordings that a LoRA adapter was trained on, since it knows their labels."""
    stream = corpus.streams.get("global")
    if stream is None or not stream.settings.get("adapter_saw"):
        return
    scores_test = any(casting.main.split == "test" for casting in corpus.scored)
    origins = origins_in(open_cache(cache), unread=None if scores_test else "test")
    sets = independent_sets(origins)
    seen = {name for name, origin in origins.items() if adapter_saw(stream, origin)}
    seen_sets = {sets[name] for name in seen}
    for use, castings in (("calibrate on", corpus.calibration), ("be scored on", corpus.scored)):
        for casting in castings:
            recording = casting.main
            if recording.id in seen:
                what = recording.id
            elif sets[recording.id] in seen_sets and recording.group not in corpus.shared_groups:
                what = f"the media or the group of {recording.id}"
            else:
                continue
            raise EgocacheError(
                f"{cache}: its adapter was trained on {what}, so a head can't {use} that; tune with --calibrate"
            )


def sets_for_folds(recordings: Side, folds: int, cache: object) -> dict[str, str]:
    """What each recording must share its fold with, as `independent_sets` names it."""
    sets = independent_sets(recordings)
    count = len(set(sets.values()))
    if count < folds:
        message = f"--folds {folds}: {cache} has only {counted(count, 'group')} in train and dev"
        groups = {identity["group"] for identity in recordings.values()}
        if count < len(groups):
            message += ", since groups that share a file count as one"
        raise EgocacheError(message)
    return sets


def make_folds(corpus: Corpus, count: int, cache: object) -> list[list[JoinedRecording]]:
    """Give each whole group, longest first, to the shortest fold so far.

    Every seed and fusion gets the same folds.
    """
    identities = {recording.id: corpus.identities[recording.id] for recording in corpus.training}
    sets = sets_for_folds(identities, count, cache)
    lengths: Counter[str] = Counter()
    for recording in corpus.training:
        lengths[sets[recording.id]] += recording.cutoffs
    sizes = [0] * count
    fold_of = {}
    for name in sorted(lengths, key=lambda name: (-lengths[name], name)):
        shortest = sizes.index(min(sizes))
        fold_of[name] = shortest
        sizes[shortest] += lengths[name]
    folds: list[list[JoinedRecording]] = [[] for _ in range(count)]
    for recording in corpus.training:
        folds[fold_of[sets[recording.id]]].append(recording)
    return folds
