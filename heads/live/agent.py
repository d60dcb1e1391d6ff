"""One head of a run, ready for new media: its weights, its controller, and how to make its features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from egocache import EgocacheError, LiveFeatures, Stream, load_code, names_code
from egocache.constants import LOCAL_WEIGHTS
from heads.fusions import split_added
from heads.live.controller import Controller
from heads.runs.caveats import caveats
from heads.runs.folder import Run, as_run, record_of
from heads.runs.weights import choose_seed, load_head, shapes_of, with_code
from heads.runs.writer import MODEL_KEYS
from heads.wording import flag, log

EASYCOM_SHAPES = (1.85, 2.1)  # width over height of a 16:9 picture with a banner


class StreamSet(NamedTuple):
    """Streams that are made together: the run's main ones, or those of one `--with` cache."""

    streams: dict[str, Stream]
    options: dict[str, Any]  # the weights, adapter and encoders to give to egocache


class Agent:
    def __init__(self, run: Run | str | Path, fusion: object, seed: int | None, recall: int) -> None:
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
        self.head = load_head(run, seed, self.shapes)
        self.controller, self.caveats = Controller(run, seed, recall), caveats([run])
        self._reads = {split_added(name)[0] for name in run.streams}
        for caveat in self.caveats:
            log.warning(caveat)

    def stream_sets(self, weights: object, adapter: object, encoders: Mapping[str, Any]) -> dict[str, StreamSet]:
        """The sets by their suffix. `encoders` has the user's `audio_encoder` and `visual_encoder`, one or several."""
        record, sets = record_of(self.run), dict[str, StreamSet]()
        for key, identity in self.run.streams.items():
            name, suffix = split_added(key)
            stream = Stream(name, identity, record["stream_settings"][key], *map(record["models"][key].get, MODEL_KEYS))
            sets.setdefault(suffix, StreamSet({}, {})).streams[name] = stream
        every = list(sets.values())
        local = [own for own in every if any(stream.source == LOCAL_WEIGHTS for stream in own.streams.values())]
        (local or every)[0].options["weights"] = weights
        every[0].options["adapter"] = adapter or (self.run.path if record.get("tuning") else None)
        for option, given in encoders.items():
            _share_out(option, given if isinstance(given, list | tuple) else [given] * (given is not None), every)
        return sets

    def check_vision(
        self, picture: tuple[int, int] | None, cut_banner: bool, boxes: bool, faces: bool, face_model: object
    ) -> None:
        """Refuse options that don't go together, and note where the head will see otherwise than in its training."""
        if face_model is not None and not faces:
            raise EgocacheError("--face-model goes with --faces")
        if faces and boxes:
            raise EgocacheError("--faces finds the boxes itself, so give either it or boxes of your own")
        if picture is not None:
            self._note_banner(picture, cut_banner)
            self._note_boxes(boxes, faces)
        elif faces or cut_banner:
            raise EgocacheError(f"{'--faces' if faces else '--cut-banner'} needs a picture, and there is no video")
        elif self._reads & {"visual", "people"}:
            log.warning("there is no video, so the head's vision is masked")

    def _note_banner(self, picture: tuple[int, int], cut: bool) -> None:
        if len(picture) != 2:
            raise EgocacheError(f"a picture of {picture}: give a height and a width")
        (height, width), (narrowest, widest) = picture, EASYCOM_SHAPES
        alike, this = narrowest * height < width < widest * height, f"this picture of {width} x {height}"
        if cut and not alike:
            log.warning(f"{this} doesn't look like EasyCom's. --cut-banner cuts whatever is left of a 16:9 picture")
        elif alike and not cut and record_of(self.run)["dataset"] == "easycom" and self._reads != {"audio"}:
            log.warning(
                f"{self.run.path} was trained with EasyCom's banner cut off, and {this} looks as if it has one. "
                "If it does, give --cut-banner"
            )

    def _note_boxes(self, boxes: bool, faces: bool) -> None:
        makers, ours = record_of(self.run).get("boxes_by"), LiveFeatures.faces_by
        if "people" not in self._reads:
            if faces:
                log.warning(f"{self.run.path} reads no boxes, so --faces changes no score")
        elif not (boxes or faces):
            effect = "nobody is in view" if "person" in self.shapes else "whole frames are pooled"
            log.warning(f"no boxes are given, so {effect}. --faces would find the people")
        elif faces and not (makers and all(f"{maker} ".startswith(f"{ours} ") for maker in makers)):
            log.warning(
                f"{self.run.path} was not trained on the tracks that --faces finds ({ours}), so its scores and "
                "thresholds may not carry over. To train on them, extract with --boxes detect"
            )
        elif boxes and makers:
            log.warning(f"{self.run.path} was trained on detected tracks, and now gets your boxes; see --faces")


def _share_out(option: str, given: Sequence[Any], sets: Sequence[StreamSet]) -> None:
    """Give each encoder to the sets whose stream it made. One that made none goes where egocache can say why."""
    names = ("audio",) if option == "audio_encoder" else ("visual", "people")
    made = [(own, stream.settings) for own in sets for name, stream in own.streams.items() if name in names]
    strays = []
    for encoder in (load_code(each) if names_code(each) else each for each in given):
        matching = [own for own, settings in made if settings.get("code", "") == getattr(encoder, "sha256", None)]
        strays += [encoder] * (not matching)
        for own in matching:
            own.options[option] = encoder
    for encoder in strays:
        free = (own for own, settings in made if option not in own.options and "encoder" in settings)
        if not (taker := next(free, None)):
            raise EgocacheError(f"{flag(option)} {getattr(encoder, 'name', encoder)}: made none of this run's streams")
        taker.options[option] = encoder


def note_sound(run: Run, channels: int, channel: int | None) -> None:
    """Warn if the run gets no sound, or not its training's channel, which is no default as devices number freely."""
    if not channels and {split_added(name)[0] for name in run.streams} & {"global", "audio"}:
        log.warning(
            f"the media has no sound, so {run.path} forecasts without it. If the sound is in a file of its own, give "
            "that to `heads predict` as --audio, or join the two files for `heads live`"
        )
    trained = {own.get("channel") for own in record_of(run).get("stream_settings", {}).values()} - {None}
    if trained and channel is None and channels > 1:
        mean = f"the mean of {channels} channels"
        log.warning(f"{run.path} was trained on channel {trained.pop()}, and now gets {mean}; see --channel")
