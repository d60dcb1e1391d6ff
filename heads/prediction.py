"""`predict`: run a head on one unlabelled file, and write a table and a picture of its forecasts."""

import csv
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import egocache
from egocache import EgocacheError
from egocache.constants import STEPS_PER_SECOND
from heads.batches.corpus import JoinedRecording
from heads.batches.feed import Feed
from heads.devices import within_memory
from heads.labels.events import DEFAULT_RECALL
from heads.labels.targets import CLASSES, HORIZONS, WEARER
from heads.live.agent import Agent, StreamSet, note_channel
from heads.live.session import Decision
from heads.reporting.figures import COLOURS, WIDTH, styled
from heads.reporting.table import printable
from heads.runs import outputs
from heads.runs.folder import Run
from heads.runs.outputs import Reservation
from heads.runs.weights import require_same_streams
from heads.settings import Execution, for_the_backbone, with_device
from heads.training.inference import forecast

COLUMNS = ["time", "action", *(f"{name}_{k / STEPS_PER_SECOND}" for k in range(1, HORIZONS + 1) for name in CLASSES)]


def predict(
    run: Run | str | Path,
    media: str | Path,
    out: str | Path | None = None,
    *,
    audio: str | Path | None = None,
    boxes: str | Path | None = None,
    channel: int | None = None,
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

    `fusion` and the encoders name your own code, if the run was made with any. Give several encoders as a list.
    """
    agent, execution = Agent(run, fusion, seed, recall), with_device(execution)
    sets = agent.stream_sets(weights, adapter, {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder})
    for path in filter(None, (media, audio, boxes)):
        if not Path(path).is_file():
            raise EgocacheError(f"{path}: is not a file to forecast from. {egocache.explain_path(path)}")
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise EgocacheError(f"--out {out}: give a name that ends in .csv")
    video = (source := egocache.LiveSource(Path(media))).picture is not None
    if not video and (audio or boxes):
        raise EgocacheError(f"{media}: has no video for --audio or --boxes to go with")
    note_channel(agent.run, (egocache.LiveSource(Path(audio)) if audio else source).channels, channel)
    agent.note_missing(video, boxes is not None)
    files = {"video": media, "audio": audio, "boxes": boxes} if video else {"audio": media}
    with (
        nullcontext() if out is None else outputs.reserve(Path(out)) as reservation,
        tempfile.TemporaryDirectory(prefix="heads-predict-") as scratch,
    ):
        if reservation:
            outputs.require_ours(_files_of_forecast(reservation.output).values(), _files_as_written(reservation.output))
        inputs = egocache.Inputs(recordings=[{"id": "media", **files}], channel=channel)
        forecasts = _extract_and_forecast(agent, sets, inputs, Path(scratch), execution)
        decisions = [
            Decision(number / STEPS_PER_SECOND, scores, agent.controller.act(number, float(scores[0, WEARER])))
            for number, scores in enumerate(forecasts, 1)
        ]
        if reservation:
            _write(reservation, agent, Path(media).name, decisions)
    return decisions


def _extract_and_forecast(
    agent: Agent, sets: Mapping[str, StreamSet], inputs: egocache.Inputs, scratch: Path, execution: Execution
) -> np.ndarray:
    settings, device = agent.run.settings, egocache.choose_device(execution.device)
    # These weights were already audited when the run's features were extracted.
    extracting, sources = for_the_backbone(replace(execution, audit=False)), dict[str, egocache.CachedRecording]()
    parts = {suffix: egocache.settings_for(streams, **options) for suffix, (streams, options) in sets.items()}
    for suffix in sets:
        for part in parts[suffix]:
            if faults := egocache.extract(inputs, part, scratch / f"cache{suffix}", execution=extracting).faults:
                raise EgocacheError(faults["media"])
        cache = egocache.open_cache(scratch / f"cache{suffix}")
        streams = {name + suffix: stream for name, stream in cache.streams.items()}
        require_same_streams(agent.run, streams, sets[suffix].options.get("weights") or "the model", quietly=True)
        recording = cache.recordings["media"]
        sources |= {array + suffix: recording for array in recording.arrays if array + suffix in settings.arrays}
    joined = JoinedRecording("media", recording, np.zeros((recording.cutoffs, HORIZONS, len(CLASSES)), bool), sources)
    with within_memory():
        feed = Feed([joined], agent.shapes, settings, device, execution.memory)
        return forecast([agent.head], feed)["media"].probabilities[0]


def _files_of_forecast(table: Path) -> dict[str, Path]:
    return {path.name: path for path in (table, table.with_suffix(".png"))}


def _listing_of(table: Path) -> Path:
    return table.with_name(f".{table.name}.written.json")


def _files_as_written(table: Path) -> dict[Path, str | None]:
    """The files of an earlier forecast. One from before listings is recognised by having exactly our columns."""
    ours = outputs.read_listing(_listing_of(table), files := _files_of_forecast(table))
    if table not in ours and table.is_file():
        with table.open("rb") as file:
            if file.readline(1000).strip().removesuffix(b",caveat") == ",".join(COLUMNS).encode():
                ours |= dict.fromkeys(files.values())
    return ours


def _write(reservation: Reservation, agent: Agent, name: str, decisions: Sequence[Decision]) -> None:
    _write_table(table := reservation.draft, decisions, " ".join(agent.caveats))
    with styled():
        _timeline(agent, name, decisions).savefig(table.with_suffix(".png"), dpi=150)
    outputs.write_listing(_listing_of(table), _files_of_forecast(table))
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
