"""What a fit learns from besides its own cache: the caches of `--also`, and the run of `--init`."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from msgspec import structs
from safetensors import SafetensorError
from safetensors.torch import load

from egocache import EgocacheError
from egocache.errors import blaming
from egocache.files.hashes import hash_bytes
from egocache.terminal.wording import changes, flag
from heads.batches.corpus import Corpus, open_corpus, verify
from heads.batches.identities import DIGITS
from heads.batches.joining import JoinedRecording
from heads.batches.paths import CachePaths
from heads.batches.voices import suited_to_voices
from heads.models.parts import FusionHead
from heads.models.state import rebuild
from heads.notices import log
from heads.runs.input_changes import other_inputs, require_channels_in_place
from heads.runs.record import OtherData, Record
from heads.runs.run import Run, open_run
from heads.runs.train_overlap import seen_in
from heads.runs.weights import RECORDING_SETTINGS, head_bytes, require_heads, require_same_streams
from heads.runs.writer import describe
from heads.settings import Settings, Splits

SHAPING_SETTINGS = ("recurrent", "history", "layers", "modality", "gated", "asd_weight")  # they may add or size layers


def check_sources(paths: CachePaths, settings: Settings) -> None:
    """The checks that need no main cache, so that a study can make them before it extracts one."""
    for path in paths.also:
        _open_also(path, settings)
    if paths.init:
        with blaming("--init"):
            _open_start(paths.init, settings)


def _open_also(path: str | Path, settings: Settings) -> Corpus:
    splits = Splits(training=settings.splits.training, calibration=(), scored=())
    with blaming("--also"):
        if settings.row.hears_voices:
            settings = suited_to_voices(settings, CachePaths(path))
        return open_corpus(CachePaths(path), replace(settings, hours=None), splits)  # hours limit only the main cache


class AlsoCaches:
    """The training recordings of the `--also` caches. Their test is never read."""

    def __init__(self, paths: CachePaths, settings: Settings, main: Corpus) -> None:
        if paths.also and paths.added:
            raise EgocacheError("--also can't go with --with, since its recordings would lack the added streams")
        _require_distinct(paths)
        self._settings = settings
        self._main = main
        self._corpora = {Path(path): self._open(path) for path in paths.also}
        # Two caches may give different recordings one id. None of the main cache's starts with a slash.
        self.recordings: list[JoinedRecording] = [
            replace(recording, id=f"/{number}/{recording.id}")
            for number, corpus in enumerate(self._corpora.values())
            for recording in corpus.training
        ]

    def _open(self, path: str | Path) -> Corpus:
        corpus = _open_also(path, self._settings)
        for name, stream in corpus.streams.items():
            differences = self._main.streams[name].differences(stream)
            if differences.keys() - RECORDING_SETTINGS:
                causes = "; ".join(differences.values())
                raise EgocacheError(f"--also {path}: its {name} stream is not that of --features: {causes}")
        for difference in other_inputs(self._main.inputs, corpus.inputs):
            log.warning(f"--also {path}: {difference}")
        return corpus

    def added_to(self, record: Record) -> Record:
        for path, corpus in self._corpora.items():
            added = describe(corpus, self._settings)
            content = f"{corpus.labels_digest} {corpus.media_digest}".encode()
            record = _with_other_data(record, "also", path, added, content)
        return record

    def verify(self) -> None:
        for corpus in self._corpora.values():
            verify(corpus)


def _require_distinct(paths: CachePaths) -> None:
    folders = [Path(paths.main).resolve()]
    for path in paths.also:
        folder = Path(path).resolve()
        if folder in folders:
            raise EgocacheError(f"--also {path}: this cache is trained on already; give each cache once")
        folders.append(folder)


class StartingHeads:
    """The heads of the `--init` run. They are taken whole, so they keep the scales that their weights expect."""

    def __init__(self, path: str | Path, settings: Settings, corpus: Corpus, cache: str | Path) -> None:
        self._settings = settings
        self._shapes = corpus.shapes
        with blaming("--init"):
            self._run = _open_start(path, settings)
            _require_same_reads(self._run, describe(corpus, settings))
            shared = {name: stream for name, stream in corpus.streams.items() if name in self._run.streams}
            require_same_streams(self._run, shared, cache)
            require_channels_in_place(self._run, corpus.inputs, cache)
            seeds = starting_seeds(self._run.settings.seeds, settings.seeds)
            self._weights = {seed: head_bytes(self._run, start) for seed, start in seeds.items()}
            self._head(settings.seeds[0], torch.device("cpu"))  # so that weights that don't fit are refused now
        if len(set(seeds.values())) < len(seeds):
            log.warning(
                f"--init {path}: has fewer seeds than this run, so some start from the same head, "
                "and the intervals leave out part of the luck of that first training"
            )

    def heads(self, device: torch.device) -> list[FusionHead]:
        """A fresh copy for each seed, since every fold trains its own."""
        return [self._head(seed, device) for seed in self._settings.seeds]

    def _head(self, seed: int, device: torch.device) -> FusionHead:
        try:
            state = load(self._weights[seed])
        except SafetensorError:
            raise EgocacheError(f"{self._run.path}: its weights are damaged") from None
        head = rebuild(self._settings, self._shapes, seed, state, device)
        if head is None:
            raise EgocacheError(f"{self._run.path}: its weights don't fit this head, because {self._misfit()}")
        return head

    def _misfit(self) -> str:
        then = asdict(self._run.settings)
        now = asdict(self._settings)
        causes = [
            f"{flag(name)} is {then[name]} there and {now[name]} here"
            for name in SHAPING_SETTINGS
            if then[name] != now[name]
        ]
        for array, shape in self._shapes.items():
            stored = self._run.record.shapes.get(array, shape)
            if stored != shape:
                causes.append(f"{array} has the shape {list(stored)} there and {list(shape)} here")
        return "; ".join(causes) or "its layers have other names or sizes"

    def added_to(self, record: Record) -> Record:
        content = b"".join(self._weights.values())
        return _with_other_data(record, "init", self._run.path, self._run.record, content)


def starting_seeds(stored: Sequence[int], wanted: Sequence[int]) -> dict[int, int]:
    """The stored seed that each wanted one starts from: itself, or else the others in turn, unused ones first."""
    spare = itertools.cycle(sorted(stored, key=lambda seed: seed in wanted))
    return {seed: seed if seed in stored else next(spare) for seed in wanted}


def _open_start(path: str | Path, settings: Settings) -> Run:
    """A user's code may have changed, as for another loss, so long as the weights fit it."""
    run = open_run(path)
    require_heads(run)
    then = run.settings
    are_own = then.row.source and settings.row.source
    if not are_own and "fusion" in changes(asdict(then), asdict(settings)):
        raise EgocacheError(f"{run.path}: has the fusion {then.fusion}, and this run has {settings.fusion}")
    if not run.record.is_trained:
        raise EgocacheError(f"{run.path}: {then.fusion} has no weights to start from")
    return run


def _require_same_reads(run: Run, record: Record) -> None:
    then = _chosen_arrays(run.record)
    now = _chosen_arrays(record)
    if then != now:
        raise EgocacheError(f"{run.path}: its `reads` and --with give its head {then}, and this one gets {now}")


def _chosen_arrays(record: Record) -> str:
    """What a head reads that its fusion's name doesn't decide."""
    own = record.code.reads if record.code else []
    return ", ".join(sorted([*own, *record.added])) or "nothing"


def _with_other_data(record: Record, option: str, path: Path, other: Record, content: bytes) -> Record:
    """The record of a fit that learns from `other` too, and from all that `other` did. A leak is refused."""
    source = OtherData(
        option=option,
        name=path.resolve().name,
        digest=hash_bytes(content)[:DIGITS],
        dataset=other.dataset,
        trained_on=other.trained_on,
        recordings={name: other.recordings[name] for name in other.trained_on if other.recordings},
    )
    sources = [source, *other.learnt_from]
    shared_groups = set(record.shared_groups)
    for use, names in (("scores", record.scored_on), ("calibrates on", record.calibrated_on)):
        seen = seen_in(sources, record.identities(names), record.dataset)
        shared_groups |= seen.shared_groups
        if seen.recordings:
            name = seen.recordings[0]
            raise EgocacheError(
                f"--{option} {path}: its training data has the media, the group or the speech times of {name}, "
                f"which this run {use}, so a score would reward remembering it. {_advice(source, name)}"
            )
    record = structs.replace(record, learnt_from=[*record.learnt_from, *sources], shared_groups=sorted(shared_groups))
    return with_warnings_of(record, other)


def _advice(source: OtherData, name: str) -> str:
    """The likeliest cause is a fit with the default settings, which learns from dev too."""
    if source.option == "init" and name in source.recordings and source.recordings[name]["split"] == "dev":
        return "That run was trained on dev too; fit it with --calibrate or --eval dev to keep dev out"
    return (
        "Keep it out of that training data. Recordings without media count as one if they have the same id and length"
    )


def with_warnings_of(record: Record, other: Record) -> Record:
    """A head that learnt from `other` is no more to be believed than that."""
    return structs.replace(
        record,
        random_weights=record.random_weights or other.random_weights,
        synthetic=record.synthetic or other.synthetic,
        causality_checked=record.causality_checked and other.causality_checked,
        labels_by=sorted({*record.labels_by, *other.labels_by}),
    )
