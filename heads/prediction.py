"""`predict`: run a head on one unlabelled file, and write a table, a picture and a film of its forecasts."""

import csv
import re
import tempfile
import textwrap
import unicodedata
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import egocache
from egocache import EgocacheError
from egocache.constants import STEPS_PER_SECOND
from egocache.files import outputs
from egocache.files.outputs import Reservation
from egocache.terminal.text import printable
from heads.batches.corpus import JoinedRecording
from heads.batches.feed import Feed
from heads.devices import within_memory
from heads.labels.events import DEFAULT_RECALL
from heads.labels.targets import CLASSES, HORIZONS, WEARER
from heads.live.agent import Agent
from heads.live.hearing import Hearing
from heads.live.passes import Pass, plan_passes
from heads.live.seeing import Seeing
from heads.live.session import Decision
from heads.notices import log
from heads.reporting.figures import COLOURS, WIDTH, styled
from heads.runs.run import Run
from heads.runs.weights import require_same_streams
from heads.settings import Execution, for_the_backbone, with_device
from heads.training.inference import forecast

COLUMNS = ["time", "action", *(f"{name}_{k / STEPS_PER_SECOND}" for k in range(1, HORIZONS + 1) for name in CLASSES)]


@egocache.each_notice_once()
def predict(
    run: Run | str | Path,
    media: str | Path,
    out: str | Path | None = None,
    *,
    audio: str | Path | None = None,
    boxes: str | Path | None = None,
    faces: bool | None = None,
    face_model: str | Path | None = None,
    cut_banner: bool | None = None,
    channel: int | str | None = None,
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
    its run. To override that, `track` and `channel` pick the sound, counted from 1, and `channel` may be "mean".
    `faces` finds and tracks the people, in place of `boxes`, and `cut_banner` cuts EasyCom's banner from the picture.
    `fusion` and the encoders name your own code, if the run was made with any. Give several encoders as a list.
    """
    execution = with_device(execution)
    agent = Agent(run, fusion, seed, recall, egocache.choose_device(execution.device))
    sets = agent.stream_sets(weights, adapter, {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder})
    given = [Path(path) for path in (media, audio, boxes) if path]
    for path in given:
        if not path.is_file():
            raise EgocacheError(f"{path}: is not a file to forecast from. {egocache.explain_path(path)}")
    for flag, output, suffix in (("--out", out, ".csv"), ("--video", video, ".mp4")):
        if output is not None and Path(output).suffix.lower() != suffix:
            raise EgocacheError(f"{flag} {output}: give a name that ends in {suffix}")
        if output is not None and Path(output).exists() and any(map(Path(output).samefile, given)):
            raise EgocacheError(f"{flag} {output}: is one of the inputs, so it is left alone; choose another name")
    if video is None and (start, stop) != (None, None):
        raise EgocacheError("--start and --stop choose the part that the film shows, so give --video FILE.mp4")
    hearing = Hearing(agent.run, audio or media, channel, track)
    source = egocache.LiveSource(Path(media), choose=_first_track if audio else hearing.choose)
    if source.picture is None and (audio or boxes):
        raise EgocacheError(f"{media}: has no video for --audio or --boxes to go with")
    sound = egocache.LiveSource(Path(audio), choose=hearing.choose) if audio else source
    seeing = Seeing(agent.run, source.picture, cut_banner, boxes is not None, faces, face_model)
    name = _recording_id(Path(media))
    files = {"video": media, "audio": audio, "boxes": boxes} if source.picture else {"audio": media}
    row = {"id": name, **files, "track": sound.track, "banner": "easycom" if seeing.cut_banner else None}
    passes = list(plan_passes(sets, row, hearing, sound.channels, seeing, face_model))
    with ExitStack() as stack:
        table = stack.enter_context(outputs.reserve(Path(out))) if out else None
        film = stack.enter_context(outputs.reserve(Path(video))) if video else None
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="heads-predict-")))
        for flag, each in (("--out", table), ("--video", film)):
            if each:
                outputs.require_ours(_files_of_forecast(each.output).values(), _files_as_written(each.output), flag)
        if film:
            draw = partial(egocache.view, scratch / "0", name, passes[0].inputs, film.draft, start=start, stop=stop)
            draw(dry_run=True)
        forecasts = _extract_and_forecast(agent, passes, name, scratch, execution)
        actions = [agent.controller.act(number, float(q)) for number, q in enumerate(forecasts[:, 0, WEARER], 1)]
        decisions = [Decision((row + 1) / STEPS_PER_SECOND, forecasts[row], act) for row, act in enumerate(actions)]
        if table:
            _write_table(table.draft, decisions, " ".join(agent.caveats))
            with styled():
                _timeline(agent, Path(media).name, decisions).savefig(table.draft.with_suffix(".png"), dpi=150)
            _commit(table)
        if film:
            shown = draw(
                forecasts=forecasts, actions=actions, note=" ".join(agent.caveats), progress=execution.progress
            )
            _commit(film)
            if shown.stop - shown.start < shown.length:
                log.info(f"the film shows {shown.start:g} to {shown.stop:g} s of {shown.length:g} s")
    return decisions


def _first_track(tracks: Sequence[int]) -> tuple[int | None, None]:
    """For a video whose own sound is not used, so that it draws no notice."""
    return 1 if tracks else None, None


def _recording_id(media: Path) -> str:
    """The film's heading. Not every file's name could be an id."""
    return re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFKC", media.stem))[:50]


def _extract_and_forecast(
    agent: Agent, passes: Sequence[Pass], name: str, scratch: Path, execution: Execution
) -> np.ndarray:
    """Each pass gets a cache in `scratch`, named by its number."""
    settings, device = agent.settings, egocache.choose_device(execution.device)
    # These weights were already audited when the run's features were extracted.
    extracting = for_the_backbone(replace(execution, audit=False))
    sources: dict[str, egocache.CachedRecording] = {}
    for number, (suffix, inputs, parts) in enumerate(passes):
        for part in parts:
            if faults := egocache.extract(inputs, part, scratch / str(number), execution=extracting).faults:
                raise EgocacheError(faults[name])
        cache = egocache.open_cache(scratch / str(number))
        streams = {key + suffix: stream for key, stream in cache.streams.items()}
        weights = next((part.weights for part in parts if part.weights), "the model")
        require_same_streams(agent.run, streams, weights, quietly=True)
        recording = cache.recordings[name]
        sources |= {array + suffix: recording for array in recording.arrays if array + suffix in settings.arrays}
    joined = JoinedRecording(name, recording, np.zeros((recording.cutoffs, HORIZONS, len(CLASSES)), bool), sources)
    with within_memory():
        feed = Feed([joined], agent.shapes, settings, device, execution.memory)
        return forecast([agent.head], feed)[name].probabilities[0]


def _files_of_forecast(output: Path) -> dict[str, Path]:
    """A table has a picture beside it, and a film stands alone."""
    pictures = [output.with_suffix(".png")] * (output.suffix.lower() == ".csv")
    return {path.name: path for path in (output, *pictures)}


def _listing_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.written.json")


def _files_as_written(output: Path) -> dict[Path, str | None]:
    """The files of an earlier forecast. One from before listings is recognised by having exactly our columns."""
    ours = outputs.read_listing(_listing_of(output), files := _files_of_forecast(output))
    if output not in ours and output.is_file():
        with output.open("rb") as file:
            if file.readline(1000).strip().removesuffix(b",caveat") == ",".join(COLUMNS).encode():
                ours |= dict.fromkeys(files.values())
    return ours


def _commit(reservation: Reservation) -> None:
    outputs.write_listing(_listing_of(reservation.draft), _files_of_forecast(reservation.draft))
    reservation.commit(_files_as_written(reservation.output))


def _write_table(path: Path, decisions: Sequence[Decision], caveats: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer, warning = csv.writer(file), [caveats] * bool(caveats)
        writer.writerow([*COLUMNS, *["caveat"] * len(warning)])
        writer.writerows([each.time, each.action, *each.forecast.ravel(), *warning] for each in decisions)


def _timeline(agent: Agent, name: str, decisions: Sequence[Decision]) -> Figure:
    figure = Figure((WIDTH, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    times, forecasts = np.array([each.time for each in decisions]), np.stack([each.forecast for each in decisions])
    for kind, colour in (("others", "0.6"), ("wearer", COLOURS[0])):
        above.plot(times, forecasts[:, 0, CLASSES.index(kind)], color=colour, drawstyle="steps-post", label=kind)
    if agent.controller.enter_at is not None:
        above.axhline(agent.controller.enter_at, color=COLOURS[2], linestyle="--", lw=0.8, label="entry threshold")
        above.axhline(agent.controller.yield_at, color=COLOURS[1], linestyle=":", lw=0.8, label="yield threshold")
        holding = np.array([each.action == "enter" for each in decisions])
        above.fill_between(times, holding, step="post", color=COLOURS[2], alpha=0.15, lw=0, label="has the floor")
    above.set(title=printable(name), ylabel="score for the next 0.2 s", ylim=(0, 1))
    step = 1 / STEPS_PER_SECOND
    extent = (step, times[-1] + step, 0, HORIZONS * step)
    image = below.imshow(forecasts[..., WEARER].T, aspect="auto", origin="lower", extent=extent, vmin=0, vmax=1)
    below.set(xlabel="time (s)", ylabel="horizon (s)")
    figure.colorbar(image, ax=below, label="wearer's score", pad=0.01)
    figure.legend(loc="outside lower center", ncols=5)
    figure.suptitle(textwrap.fill(" ".join(agent.caveats), 150), fontsize=8, color="#a40000")
    return figure
