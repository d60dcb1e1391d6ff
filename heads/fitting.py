"""`fit`: check the caches, train, calibrate, score, and write the run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from egocache import EgocacheError, Stream, counted
from heads.batches.corpus import CachePaths, Corpus, JoinedRecording, added_arrays, open_corpus, verify
from heads.fusions import stream_of
from heads.labels.castings import SAME_FEATURES
from heads.models.own_code import with_head_loaded
from heads.runs.destination import commit_run, reserve_run
from heads.runs.folder import Run
from heads.runs.outputs import Reservation
from heads.runs.writer import describe, truth_of
from heads.scores.metrics import require_onsets
from heads.settings import Callback, Execution, Settings
from heads.wording import log

if TYPE_CHECKING:
    from heads.models.parts import FusionHead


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
    paths = CachePaths.given(features, audio_from, visual_from, with_)
    planned = PlannedFit(paths, settings, callback)
    main, *added = (Path(each).resolve().name for each in (features, *paths.added))
    name = "-with-".join([f"{main}-{str(planned.settings.fusion).rpartition(':')[2]}", *added])
    with reserve_run(out, Path("runs", name[:200]), planned.record) as reservation:
        return planned.run(reservation, execution or Execution())


class PlannedFit:
    """A fit whose caches are checked. Its `record` describes the run, which decides where that may be written."""

    def __init__(self, paths: CachePaths, settings: Settings, callback: Callback | None = None) -> None:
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
        self._folds = make_folds(corpus.training, settings.folds, paths.main) if settings.folds else []
        self.record = describe(corpus, settings) | {"folds": [[each.id for each in fold] for fold in self._folds]}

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
        learner = Learner(self._corpus, self.settings, self._folds, dev, self._callback)
        learner.write(draft, dict(self.record), execution, trained)


def made_by_code(stream: Stream) -> bool:
    return "code" in stream.settings


def _require_unseen(corpus: Corpus, cache: object) -> None:
    """Refuse held-out recordings that a LoRA adapter was trained on, since their labels are in its features."""
    if (stream := corpus.streams.get("global")) is None:
        return
    for use, recordings in (("calibrate on", corpus.calibration), ("be scored on", corpus.scored)):
        seen = {each.id: stream.adapter_saw(each.main.media_id) for each in recordings}
        if names := [name for name in seen if seen[name]]:
            raise EgocacheError(
                f"{cache}: its adapter was trained on {names[0]}, so a head can't {use} that; tune with --calibrate"
            )
        if None in seen.values():
            log.warning(f"the adapter doesn't list its training data; make sure that a head may {use} these recordings")


def require_groups(groups: int, folds: int, cache: object) -> None:
    if groups < folds:
        raise EgocacheError(f"--folds {folds}: {cache} has only {counted(groups, 'group')} in train and dev")


def make_folds(recordings: Sequence[JoinedRecording], count: int, cache: object) -> list[list[JoinedRecording]]:
    """Give each whole group, longest first, to the shortest fold so far. Every seed and fusion gets the same folds."""
    lengths: Counter[str] = Counter()
    for each in recordings:
        lengths[each.main.group] += each.cutoffs
    require_groups(len(lengths), count, cache)
    sizes, fold_of = [0] * count, {}
    for group in sorted(lengths, key=lambda group: (-lengths[group], group)):
        fold_of[group] = sizes.index(min(sizes))
        sizes[fold_of[group]] += lengths[group]
    return [[each for each in recordings if fold_of[each.main.group] == fold] for fold in range(count)]
