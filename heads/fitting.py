"""`fit`: check the caches, train, calibrate, score, and write the run."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egocache import EgocacheError, Stream, counted, open_cache
from egocache.files.outputs import Reservation
from heads.batches.corpus import CachePaths, Corpus, JoinedRecording, added_arrays, open_corpus, origins_in, verify
from heads.batches.leaks import Side, independent_sets
from heads.fusions import stream_of
from heads.labels.castings import SAME_FEATURES
from heads.models.own_code import with_head_loaded
from heads.models.responses import Behaviour
from heads.notices import log
from heads.runs.destination import commit_run, reserve_run
from heads.runs.held_out import adapter_saw
from heads.runs.run import Run
from heads.runs.writer import describe, truth_of
from heads.scores.metrics import require_onsets
from heads.settings import Callback, Execution, Settings

if TYPE_CHECKING:
    from heads.models.parts import FusionHead
    from heads.models.trial import Trial


def fit(
    features: str | Path,
    settings: Settings,
    out: str | Path | None = None,
    *,
    audio_from: str | Path | None = None,
    visual_from: str | Path | None = None,
    with_: str | Path | Iterable[str | Path] = (),
    callback: Callback | None = None,
    execution: Execution | None = None,
) -> Run:
    """Train a head for each seed and score it.

    `features` is the cache that gives the labels. `audio_from` and `visual_from` take those streams from other caches
    of the same media, and `with_` adds other caches' local streams. After each epoch of each head, `callback` gets
    that entry of `Run.learning_curve`. The run is written to `out`, by default `runs/<cache>-<fusion>`.
    """
    execution = execution or Execution()
    paths = CachePaths.given(features, audio_from, visual_from, with_)
    planned = PlannedFit(paths, settings, callback, execution.device)
    main, *added = (Path(each).resolve().name for each in (features, *paths.added))
    name = "-with-".join([f"{main}-{str(planned.settings.fusion).rpartition(':')[2]}", *added])
    with reserve_run(out, Path("runs", name[:200]), planned.record) as reservation:
        return planned.run(reservation, execution)


class PlannedFit:
    """A fit whose caches are checked. Its `record` describes the run, which decides where that may be written."""

    def __init__(
        self, paths: CachePaths, settings: Settings, callback: Callback | None = None, device: str | None = None
    ) -> None:
        settings = with_head_loaded(settings).with_row(added=added_arrays(paths))
        if paths.added and not settings.row.arrays:
            raise EgocacheError(f"--with: {settings.fusion} reads no features, so there is nothing to add to")
        self._corpus = corpus = open_corpus(paths, settings, settings.splits)
        if not settings.row.source:  # a user's head gets the values as they are stored
            arrays = (array for array in settings.arrays if array != "person_valid")
            by_hand = tuple(array for array in arrays if made_by_code(corpus.streams[stream_of(array)]))
            settings = settings.with_row(standardised=by_hand)
        if "global" in corpus.shapes:
            settings = replace(settings, layers=corpus.shapes["global"][0])
        self.settings, self._cache, self._callback = settings, paths.main, callback
        _require_unseen(corpus, paths.main)
        self._folds = make_folds(corpus, settings.folds, paths.main) if settings.folds else []
        self.record = describe(corpus, settings) | {"folds": [[each.id for each in fold] for fold in self._folds]}
        self._trial: Trial | None = None
        if settings.row.source:
            self._trial, self.record["behaviour"] = _rehearse(settings, self.record, device)

    def run(self, reservation: Reservation, execution: Execution) -> Run:
        self.write(reservation.draft, execution)
        run = commit_run(reservation)
        return replace(run, settings=run.settings.with_row(code=self.settings.row.code))

    def write(self, draft: Path, execution: Execution, trained: list["FusionHead"] | None = None) -> None:
        """Write the run into the folder `draft`. If heads are given as `trained`, they are scored as they are."""
        dev = truth_of(self._corpus.calibration, self.settings) if self._corpus.calibration else None
        if dev and not trained:  # a tuning has checked this before it trained
            require_onsets(dev, self._cache)
        if self.settings.wearer == "each" and self.settings.arrays:
            log.warning(SAME_FEATURES)
        with ThreadPoolExecutor(1) as meanwhile:
            verified = meanwhile.submit(verify, self._corpus)
            from heads.learning import Learner  # torch is imported only now, so that a mistake is answered quickly

            verified.result()
        learner = Learner(self._corpus, self.settings, self._folds, dev, self._callback, self._trial)
        learner.write(draft, dict(self.record), execution, trained)


def _rehearse(settings: Settings, record: dict[str, Any], device: str | None) -> tuple["Trial", Behaviour]:
    """Only a user's head gets here, and loading that has imported torch already."""
    from egocache import choose_device
    from heads.devices import within_memory
    from heads.models.trial import Trial

    trial = Trial(settings, record, choose_device(device))
    with within_memory():
        return trial, trial.rehearse()


def made_by_code(stream: Stream) -> bool:
    return "code" in stream.settings


def _require_unseen(corpus: Corpus, cache: str | Path) -> None:
    """Refuse held-out recordings that a LoRA adapter was trained on, since their labels are in its features."""
    stream = corpus.streams.get("global")
    if stream is None or not stream.settings.get("adapter_saw"):
        return
    origins = origins_in(open_cache(cache))
    sets = independent_sets(origins)
    seen = {name for name, origin in origins.items() if adapter_saw(stream, origin)}
    seen_sets = {sets[name] for name in seen}
    for use, recordings in (("calibrate on", corpus.calibration), ("be scored on", corpus.scored)):
        for recording in (joined.main for joined in recordings):
            is_tied = sets[recording.id] in seen_sets and recording.group not in corpus.shared_groups
            if recording.id in seen or is_tied:
                what = recording.id if recording.id in seen else f"the media or the group of {recording.id}"
                raise EgocacheError(
                    f"{cache}: its adapter was trained on {what}, so a head can't {use} that; tune with --calibrate"
                )


def sets_for_folds(recordings: Side, folds: int, cache: object) -> dict[str, str]:
    """What each recording must share its fold with, as `independent_sets` names it."""
    sets = independent_sets(recordings)
    count = len(set(sets.values()))
    if count < folds:
        is_joined = count < len({identity["group"] for identity in recordings.values()})
        reason = ", since groups that share a file count as one" if is_joined else ""
        raise EgocacheError(f"--folds {folds}: {cache} has only {counted(count, 'group')} in train and dev{reason}")
    return sets


def make_folds(corpus: Corpus, count: int, cache: object) -> list[list[JoinedRecording]]:
    """Give each whole group, longest first, to the shortest fold so far. Every seed and fusion gets the same folds."""
    recordings = corpus.training
    sets = sets_for_folds({recording.id: corpus.identities[recording.id] for recording in recordings}, count, cache)
    lengths: Counter[str] = Counter()
    for recording in recordings:
        lengths[sets[recording.id]] += recording.cutoffs
    sizes = [0] * count
    fold_of = {}
    for name in sorted(lengths, key=lambda name: (-lengths[name], name)):
        fold_of[name] = sizes.index(min(sizes))
        sizes[fold_of[name]] += lengths[name]
    return [[recording for recording in recordings if fold_of[sets[recording.id]] == fold] for fold in range(count)]
