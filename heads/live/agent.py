"""One head of a run, ready for new media: its weights, its controller, and how to make its features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from egocache import Code, EgocacheError, Stream, load_code, made_by, names_code
from egocache.constants import LOCAL_WEIGHTS, SIGNALS
from egocache.terminal.wording import flag
from heads.fusions import split_added
from heads.labels.targets import WEARER
from heads.live.controller import Controller
from heads.live.decision import BY_SIDE, Decision
from heads.live.hearing import Hearing
from heads.live.voices import BASELINE, on_voices, reads_only_voices, stream_for
from heads.notices import log
from heads.runs.caveats import about_the_data, caveats
from heads.runs.folder import short_name
from heads.runs.run import Run, as_run
from heads.runs.weights import choose_seed, load_head, with_code


class StreamSet(NamedTuple):
    """Streams that are made together: the run's main ones, or those of one `--with` cache."""

    streams: dict[str, Stream]
    options: dict[str, Any]  # the weights, adapter and encoders to give to egocache

    @property
    def has_local_weights(self) -> bool:
        return any(stream.source == LOCAL_WEIGHTS for stream in self.streams.values())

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
        run = on_voices(with_code(as_run(run), fusion))
        self.reads_only_voices = reads_only_voices(run)
        if not (self.reads_only_voices or (run.deployable and run.streams)):
            raise EgocacheError(
                f"{run.path}: {run.settings.fusion} is a control or probe, and can't run on media alone"
            )
        if run.streams and run.record.models is None:
            raise EgocacheError(f"{run.path}: is in an old format that doesn't name its models; fit it again")
        seed = choose_seed(run, seed)
        self.run = run
        self.device = device
        self.shapes = run.record.shapes
        self.settings = replace(run.settings, asd_weight=0)  # that loss needs labels, which new media lacks
        self.head = load_head(run, seed, self.shapes, device)
        self.controller = Controller(run, seed, recall)
        sentences = caveats([run])
        if self.reads_only_voices:
            about_its_scores = set(about_the_data(run))
            sentences = [sentence for sentence in sentences if sentence not in about_its_scores]
            log.info(f"{short_name(run.path)} {BASELINE}")
        for sentence in sentences:
            log.warning(sentence)
        self.caveat = " ".join(sentences)  # what its forecasts must be shown with

    def decide(self, cutoff: int, time: float, forecast: np.ndarray, one_microphone: bool) -> Decision:
        """`cutoff` counts from 1. With one microphone, the head was told that the wearer is silent."""
        if one_microphone:
            forecast = forecast.copy()
            forecast[:, BY_SIDE] = np.nan
            return Decision(time, forecast, None)
        return Decision(time, forecast, self.controller.act(cutoff, float(forecast[0, WEARER])))

    def stream_sets(
        self, weights: object, adapter: object, encoders: Mapping[str, Any], one_microphone: bool = False
    ) -> dict[str, StreamSet]:
        """The sets by their suffix. `encoders` has the user's `audio_encoder` and `visual_encoder`, one or several."""
        by_suffix: dict[str, StreamSet] = {}
        for key in self.run.streams:
            name, suffix = split_added(key)
            stream = self.run.record.stream(key)
            assert stream is not None
            by_suffix.setdefault(suffix, StreamSet({}, {})).streams[name] = stream
        if self.reads_only_voices:
            by_suffix = {"": StreamSet({"audio": stream_for(self.run, one_microphone)}, {})}
        sets = list(by_suffix.values())
        main = sets[0]

        weights_taker = next((stream_set for stream_set in sets if stream_set.has_local_weights), main)
        weights_taker.options["weights"] = weights
        if not adapter and self.run.record.tuning:
            adapter = self.run.path
        main.options["adapter"] = adapter or None
        for option, given in encoders.items():
            if given is not None:
                _share_out(option, given if isinstance(given, list | tuple) else [given], sets)
        return by_suffix


def reads_signals(run: Run) -> bool:
    return any(split_added(name)[0] == SIGNALS for name in run.streams)


def refuse_signals(run: Run) -> None:
    """For live use, which has only the media."""
    if reads_signals(run):
        raise EgocacheError(
            f"{run.path}: reads signals from a table, and live media has none. "
            "Use `heads predict --signals FILE` on a recording"
        )


def _share_out(option: str, given: Sequence[Any], sets: Sequence[StreamSet]) -> None:
    """Give each encoder to the sets whose stream it made. One that made none goes where egocache can say why."""
    names = ("audio",) if option == "audio_encoder" else ("visual", "people")
    candidates = [
        (stream_set, stream) for stream_set in sets for name, stream in stream_set.streams.items() if name in names
    ]
    strays = []
    for choice in given:
        encoder = load_code(choice) if names_code(choice) else choice
        takers = []
        if isinstance(encoder, Code):
            takers = [stream_set for stream_set, stream in candidates if made_by(stream, encoder)]
        if not takers:
            strays.append(encoder)
        for stream_set in takers:
            stream_set.options[option] = encoder
    for encoder in strays:
        free = [
            stream_set
            for stream_set, stream in candidates
            if option not in stream_set.options and "encoder" in stream.settings
        ]
        if not free:
            raise EgocacheError(f"{flag(option)} {getattr(encoder, 'name', encoder)}: made none of this run's streams")
        free[0].options[option] = encoder
