"""The commands that forecast on new media, `predict` and `live`, and `bench`, which times them."""

import json
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import egocache
import heads
from egocache import EgocacheError, counted
from egocache.constants import BACKBONE_NAMES
from egocache.terminal.command_line import pass_on, show
from heads.commands import options as shared
from heads.commands.options import choice
from heads.labels.events import DEFAULT_RECALL, PROTOCOL
from heads.labels.targets import CLASSES
from heads.notices import log

MAX_SPEED = 1000
MARKS = ("random_weights", "synthetic", "machine_made_labels")  # a line of `live` has each only if it is true

Channel = Annotated[
    str | None,
    Option(
        metavar="N",
        help="The audio channel to use, from 1, or several in order, such as 1,2, or mean. The default is the run's.",
    ),
]
Track = Annotated[int | None, Option(help="The audio track to use, from 1. The default is the run's.")]
Faces = Annotated[
    bool | None,
    Option("--faces/--no-faces", help="Find and track the faces in the picture. The default is to do as the run did."),
]
FaceModel = Annotated[Path | None, Option(help="A copy of the face detector's file, in place of a download.")]
CutBanner = Annotated[
    bool | None,
    Option(
        "--cut-banner/--no-cut-banner",
        help="Cut EasyCom's banner from the left of the picture. The default is to do as the run did.",
    ),
]
Rotate = Annotated[
    int | None, Option(help="Turn the picture clockwise by 0, 90, 180 or 270 degrees. The default is the run's.")
]
Recall = Annotated[int, choice("Use the entry threshold that caught this percent of onsets on dev.", PROTOCOL.recalls)]
Adapter = Annotated[
    Path | None, Option(help="The LoRA adapter that the features were made with, if any. A tuned run has its own.")
]
ENCODER = "Your own {} function, as FILE.py:NAME, if it made the run's features. It may be repeated."
AudioEncoder = Annotated[list[str] | None, Option(help=ENCODER.format("audio"))]
VisualEncoder = Annotated[list[str] | None, Option(help=ENCODER.format("visual"))]


def predict(
    run: shared.RunFolder,
    media: Annotated[Path, Argument(help="The video or audio file to forecast on.")],
    out: Annotated[
        Path | None, Option(help="The CSV file to write, with a PNG beside it. The default is MEDIA-forecast.csv.")
    ] = None,
    audio: Annotated[Path | None, Option(help="An audio file to use in place of the video's own sound.")] = None,
    boxes: Annotated[Path | None, Option(help="A CSV file of people's boxes, as time,person,x1,y1,x2,y2.")] = None,
    signals: Annotated[
        Path | None, Option(help="A CSV or Parquet table of signals, with a time and the columns that the run read.")
    ] = None,
    faces: Faces = None,
    face_model: FaceModel = None,
    cut_banner: CutBanner = None,
    rotate: Rotate = None,
    channel: Channel = None,
    track: Track = None,
    video: Annotated[Path | None, Option(help="Also write a film of the media and the forecasts, as FILE.mp4.")] = None,
    start: Annotated[float | None, Option(help="Where the film starts, in seconds of the media.")] = None,
    stop: Annotated[float | None, Option(help="Where the film stops. The default is that of `egocache view`.")] = None,
    seed: shared.Seed = None,
    recall: Recall = DEFAULT_RECALL,
    weights: shared.Weights = None,
    adapter: Adapter = None,
    fusion: shared.OwnHead = None,
    audio_encoder: AudioEncoder = None,
    visual_encoder: VisualEncoder = None,
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Write the forecast and the action for every 0.2 s of an unlabelled file, and a picture of them."""
    from heads.reporting.overview import marks

    fitted = heads.open_run(run)
    out = out or Path(f"{media.stem}-forecast.csv")
    execution = heads.Execution(device=device)
    decisions = pass_on(locals(), heads.predict, run=fitted, execution=execution)

    picture = out.with_suffix(".png")
    actions = Counter(decision.action for decision in decisions if decision.action)
    data = {"table": out, "picture": picture, "cutoffs": len(decisions), "actions": dict(actions), **marks([fitted])}
    lines = [f"Wrote {counted(len(decisions), 'cutoff')} to {out}, and a picture of them to {picture}"]
    if decisions[0].one_microphone:
        data["one_microphone"] = True
    if video:
        data["video"] = video
        lines.append(f"Wrote the film to {video}")
    show(as_json, data, *lines)


def live(
    run: shared.RunFolder,
    source: Annotated[str, Argument(help="The media: a file, a stream's URL, a device, or - for standard input.")],
    format: Annotated[str | None, Option(help="FFmpeg's name for the device or raw format, such as v4l2.")] = None,
    option: Annotated[
        list[str] | None, Option(help="Pass an input option to FFmpeg, as in framerate=30. It may be repeated.")
    ] = None,
    speed: Annotated[
        float,
        Option(help="Play a file at this multiple of real time. At 0, no source is paced and nothing is skipped."),
    ] = 1,
    faces: Faces = None,
    face_model: FaceModel = None,
    cut_banner: CutBanner = None,
    rotate: Rotate = None,
    channel: Channel = None,
    track: Track = None,
    seed: shared.Seed = None,
    recall: Recall = DEFAULT_RECALL,
    weights: shared.Weights = None,
    adapter: Adapter = None,
    fusion: shared.OwnHead = None,
    audio_encoder: AudioEncoder = None,
    visual_encoder: VisualEncoder = None,
    device: shared.Device = None,
    as_json: Annotated[
        bool, Option("--json", help="Print one JSON object a line, as is always done into a pipe or a file.")
    ] = False,
) -> None:
    """Print a forecast and an action (listen, enter or yield) every 0.2 s, as the media arrives."""
    ffmpeg_options = _parse_ffmpeg_options(option or [])
    if speed and not 1 / MAX_SPEED <= speed <= MAX_SPEED:
        raise EgocacheError(f"--speed {speed:g}: give 0, or a number from {1 / MAX_SPEED} to {MAX_SPEED}")
    fitted = heads.open_run(run)
    if source == "-" and sys.stdin.isatty():
        raise EgocacheError("- reads standard input, and nothing is piped into it")
    log.info(f"opening the source and loading the models of {run}")
    from heads.live.agent import refuse_signals
    from heads.live.hearing import MEAN, Hearing
    from heads.live.pacing import Arrivals, follow
    from heads.live.seeing import rotate_for
    from heads.runs.weights import require_heads

    require_heads(fitted)
    refuse_signals(fitted)
    hearing = Hearing(fitted, source, channel, track)
    with _ending_on_ctrl_c():
        opened = egocache.LiveSource(
            source, format=format, options=ffmpeg_options, choose=hearing.choose, rotate=rotate_for(fitted, rotate)
        )
    chosen = hearing.examine(opened, source)
    arrivals = Arrivals(opened, speed)
    # The source has already chosen the channel, unless the run hears several.
    sound = {"channel": MEAN} if opened.mixed else {"channel": chosen, "channels": opened.channels}
    session = pass_on(locals(), heads.Live, run=fitted, rate=opened.rate, picture=opened.picture, **sound)
    log.info("ready. Each class has a score from 0 to 1 for the next 0.2 s, and lag is the delay behind the source")

    as_text = json.dumps if as_json or not sys.stdout.isatty() else _labelled
    has_decided = False
    for decision, lag in follow(session, arrivals):
        print(as_text(_line_of(decision, lag, fitted)), flush=True)
        has_decided = True
    if not has_decided:
        raise EgocacheError(f"{source}: ended before any cutoff was decided")


@contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """FFmpeg waits for the first bytes where Python's own handler of Ctrl-C can't run."""
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _line_of(decision: "heads.Decision", lag: float, run: "heads.Run") -> dict[str, Any]:
    line: dict[str, Any] = {"time": decision.time, "action": decision.action, "lag": round(lag, 3)}
    for mark, holds in zip(MARKS, (run.random_weights, run.synthetic, run.labels_by), strict=True):
        if holds:
            line[mark] = True
    if decision.one_microphone:
        speech = decision.speech.astype(float).round(6).tolist()
        return line | {"one_microphone": True, "next": {"speech": speech[0]}, "speech": speech}
    forecast = decision.forecast.astype(float).round(6).tolist()
    line["next"] = dict(zip(CLASSES, forecast[0], strict=True))
    line["forecast"] = forecast
    return line


def _parse_ffmpeg_options(entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise EgocacheError(f"--option {entry}: give KEY=VALUE")
    return dict(entry.split("=", 1) for entry in entries)


def _labelled(line: dict[str, Any]) -> str:
    scores = "  ".join(f"{name} {score:.2f}" for name, score in line["next"].items())
    marks = "".join(f"  ({mark.replace('_', ' ')})" for mark in MARKS if mark in line)
    return f"{line['time']:7.1f} s  {line['action'] or '-':6}  {scores}  lag {line['lag']:.2f} s{marks}"


def bench(
    backbone: Annotated[str, choice("The backbone whose sizes the random weights take.", BACKBONE_NAMES)] = "qwen3b",
    minutes: Annotated[
        float, Option(help="The minutes of synthetic data to tune on. Live forecasting is timed on a third as many.")
    ] = 10,
    device: shared.Device = None,
    scratch: Annotated[Path | None, Option(help="The folder for temporary files. The default is the system's.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Measure the latency of live forecasts and the speed of tuning, with full-size random weights."""
    from heads.benchmark import run_benchmark, tabulate

    figures = run_benchmark(backbone, minutes, device, scratch)
    show(as_json, figures | {"synthetic": True}, tabulate(figures))
