"""One head of a run, ready for new media: its weights, its controller, and how to make its features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from egocache import Code, EgocacheError, Stream, load_code, made_by, names_code
from egocache.constants import LOCAL_WEIGHTS
from egocache.terminal.wording import flag
from heads.fusions import split_added
from heads.live.controller import Controller
from heads.live.hearing import Hearing
from heads.notices import log
from heads.runs.caveats import caveats
from heads.runs.folder import record_of
from heads.runs.run import Run, as_run
from heads.runs.streams import stream_in
from heads.runs.weights import choose_seed, load_head, shapes_of, with_code


class StreamSet(NamedTuple):
    """Streams that are made together: the run's main ones, or those of one `--with` cache."""

    streams: dict[str, Stream]
    options: dict[str, Any]  # the weights, adapter and encoders to give to egocache

    def by_channel(self, suffix: str, hearing: Hearing) -> list[list[str]]:
        """Its streams' names, grouped by the channel that they hear. Those that hear nothing go with the first."""
        groups: dict[object, list[str]] = {}
        for name in self.streams:
            groups.setdefault(hearing.of_stream(name + suffix), []).append(name)
        deaf = groups.pop(None, [])
        first, *others = groups.values() or [[]]
        return [first + deaf, *others]


class Agent:
    def __init__(
        self, run: Run | str | Path, fusion: object, seed: int | None, recall: int, device: torch.device
    ) -> None:
        self.run = run = with_code(as_run(run), fusion)
        record = record_of(run)
        if not run.deployable or not run.streams:
            raise EgocacheError(
                f"{run.path}: {run.settings.fusion} is a control or probe, and can't run on media alone"
            )
        if "models" not in record:
            raise EgocacheError(f"{run.path}: is in an old format that doesn't name its models; fit it again")
        seed, self.shapes = choose_seed(run, seed), shapes_of(run)
        self.settings = replace(run.settings, asd_weight=0)  # that loss needs labels, which new media lacks
        self.head = load_head(run, seed, self.shapes, device)
        self.controller, self.caveats = Controller(run, seed, recall), caveats([run])
        for caveat in self.caveats:
            log.warning(caveat)

    def stream_sets(self, weights: object, adapter: object, encoders: Mapping[str, Any]) -> dict[str, StreamSet]:
        """The sets by their suffix. `encoders` has the user's `audio_encoder` and `visual_encoder`, one or several."""
        record, sets = record_of(self.run), dict[str, StreamSet]()
        for key in self.run.streams:
            name, suffix = split_added(key)
            stream = stream_in(record, key)
            assert stream is not None
            sets.setdefault(suffix, StreamSet({}, {})).streams[name] = stream
        every = list(sets.values())
        local = [own for own in every if any(stream.source == LOCAL_WEIGHTS for stream in own.streams.values())]
        (local or every)[0].options["weights"] = weights
        every[0].options["adapter"] = adapter or (self.run.path if record.get("tuning") else None)
        for option, given in encoders.items():
            _share_out(option, given if isinstance(given, list | tuple) else [given] * (given is not None), every)
        return sets


def _share_out(option: str, given: Sequence[Any], sets: Sequence[StreamSet]) -> None:
    """Give each encoder to the sets whose stream it made. One that made none goes where egocache can say why."""
    names = ("audio",) if option == "audio_encoder" else ("visual", "people")
    made = [(stream_set, stream) for stream_set in sets for name, stream in stream_set.streams.items() if name in names]
    strays = []
    for encoder in (load_code(choice) if names_code(choice) else choice for choice in given):
        matching = [stream_set for stream_set, stream in made if isinstance(encoder, Code) and made_by(stream, encoder)]
        if not matching:
            strays.append(encoder)
        for stream_set in matching:
            stream_set.options[option] = encoder
    for encoder in strays:
        free = (taker for taker, stream in made if option not in taker.options and "encoder" in stream.settings)
        if not (taker := next(free, None)):
            raise EgocacheError(f"{flag(option)} {getattr(encoder, 'name', encoder)}: made none of this run's streams")
        taker.options[option] = encoder
