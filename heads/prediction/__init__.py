"""`predict`: run a head on one unlabelled file, and write a table, a picture and a film of its forecasts."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import egocache
from egocache import EgocacheError
from egocache.constants import STEPS_PER_SECOND
from egocache.files.outputs import Reservation
from heads.batches.feed import Feed
from heads.batches.joining import JoinedRecording
from heads.devices import within_memory
from heads.labels.events import DEFAULT_RECALL
from heads.live.agent import Agent, reads_signals
from heads.live.controller import Controller
from heads.live.decision import Decision
from heads.live.hearing import ChannelOption, Hearing
from heads.live.seeing import Seeing, rotate_for
from heads.live.voices import ONE_MICROPHONE
from heads.notices import log
from heads.prediction import files
from heads.prediction.passes import Media, cache_of_pass, extract_passes, open_media, plan_passes
from heads.prediction.picture import write_picture
from heads.runs.folder import short_name
from heads.runs.run import Run
from heads.settings import Execution, with_device
from heads.training.inference import forecast


@egocache.each_notice_once()
def predict(
    run: Run | str | Path,
    media: str | Path,
    out: str | Path | None = None,
    *,
    audio: str | Path | None = None,
    boxes: str | Path | None = None,
    signals: str | Path | None = None,
    faces: bool | None = None,
    face_model: str | Path | None = None,
    cut_banner: bool | None = None,
    rotate: int | None = None,
    channel: ChannelOption = None,
    track: int | None = None,
    video: str | Path | None = None,
    start: float | None = None,
    stop: float | None = None,
    seed: int | None = None,
    recall: int = DEFAULT_RECALL,
    weights: str | Path | None = None,
    adapter: str | Path | None = None,
    fusion: object = None,
    audio_encoder: object = None,
    visual_encoder: object = None,
    execution: Execution | None = None,
) -> list[Decision]:
    """A decision at every cutoff. With `out`, a CSV is written there and a PNG beside it.

    With `video`, a film of the forecasts from `start` to `stop` is written there. The head hears and sees as it did in
    its run. To override that, `track` and `channel` pick the sound, counted from 1. `channel` may be "mean", or
    several in order, such as (2, 1).
    `faces` finds and tracks the people, in place of `boxes`, and `cut_banner` cuts EasyCom's banner from the picture.
    `rotate` turns the picture clockwise, in degrees. `signals` is a table with the columns that the run read.
    `fusion` and the encoders name your own code, if the run was made with any. Give several encoders as a list.
    """
    execution = with_device(execution)
    agent = Agent(run, fusion, seed, recall, egocache.choose_device(execution.device))
    given = Media(
        Path(media),
        Path(audio) if audio else None,
        Path(boxes) if boxes else None,
        signals=Path(signals) if signals else None,
    )
    _check_signals(agent.run, given)
    _check_files(given, out, video, start, stop)

    hearing = Hearing(agent.run, audio or media, channel, track)
    seen, sound = open_media(given, hearing, rotate_for(agent.run, rotate))
    given = given._replace(rotate=seen.rotate)
    hearing.examine(sound, audio or media)
    one_microphone = hearing.has_one_microphone(sound.channels)
    encoders = {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder}
    sets = agent.stream_sets(weights, adapter, encoders, one_microphone)
    caveat = agent.caveat
    if one_microphone:
        log.warning(ONE_MICROPHONE)
        caveat = f"{caveat} {ONE_MICROPHONE}".strip()
    seeing = Seeing(agent.run, seen.picture, cut_banner, boxes is not None, faces, face_model)
    passes = plan_passes(sets, given, sound, hearing, seeing)
    with (
        files.reserve(out, "--out") as table,
        files.reserve(video, "--video") as film,
        tempfile.TemporaryDirectory(prefix="heads-predict-") as scratch,
    ):
        if film:
            cache = cache_of_pass(Path(scratch), 0)
            draw_film = partial(egocache.view, cache, given.id, passes[0].inputs, film.draft, start=start, stop=stop)
            draw_film(dry_run=True)  # so that a mistake doesn't wait for the extraction
        recording = extract_passes(agent, passes, given.id, Path(scratch), execution)
        decisions = _decide(agent, recording, one_microphone, execution)
        if table:
            _write_table_and_picture(table, given, decisions, agent.controller, caveat)
        if film:
            _write_film(film, draw_film, decisions, caveat, execution.progress)
    return decisions


def _check_signals(run: Run, media: Media) -> None:
    if reads_signals(run) and not media.signals:
        raise EgocacheError(f"{run.path}: reads signals, so give this recording's table with --signals FILE")
    if media.signals and not reads_signals(run):
        raise EgocacheError(f"--signals {media.signals}: {short_name(run.path)} reads no signals, so leave it out")


def _check_files(
    media: Media, out: str | Path | None, video: str | Path | None, start: float | None, stop: float | None
) -> None:
    for path in media.files:
        if not path.is_file():
            raise EgocacheError(f"{path}: is not a file to forecast from. {egocache.explain_path(path)}")
    files.check_name(out, "--out", ".csv", media.files)
    files.check_name(video, "--video", ".mp4", media.files)
    if video is None and (start is not None or stop is not None):
        raise EgocacheError("--start and --stop choose the part that the film shows, so give --video FILE.mp4")


def _decide(agent: Agent, recording: JoinedRecording, one_microphone: bool, execution: Execution) -> list[Decision]:
    with within_memory():
        feed = Feed([recording], agent.shapes, agent.settings, agent.device, execution.memory)
        (forecasts,) = forecast([agent.head], feed).values()
    return [
        agent.decide(cutoff, cutoff / STEPS_PER_SECOND, scores, one_microphone)
        for cutoff, scores in enumerate(forecasts.probabilities[0], 1)
    ]


def _write_table_and_picture(
    table: Reservation, media: Media, decisions: Sequence[Decision], controller: Controller, caveat: str
) -> None:
    files.write_table(table.draft, decisions, caveat)
    write_picture(files.picture_beside(table.draft), media.main.name, decisions, controller, caveat)
    files.commit(table)


def _write_film(
    film: Reservation, draw: Callable[..., Any], decisions: Sequence[Decision], caveat: str, progress: bool
) -> None:
    forecasts = np.stack([decision.forecast for decision in decisions])
    actions = [decision.action for decision in decisions]
    shown = draw(forecasts=forecasts, actions=actions, note=caveat, progress=progress)
    files.commit(film)
    if shown.stop - shown.start < shown.length:
        log.info(f"the film shows {shown.start:g} to {shown.stop:g} s of {shown.length:g} s")
