"""predict, live and their benchmark."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import egocache
import heads
from egocache import EgocacheError
from heads.commands.options import Device, Seed, Weights
from heads.labels.events import HEADLINE

MAX_SPEED = 1000

RunFolder = Annotated[Path, Argument(help="A run's folder.")]
Channel = Annotated[int | None, Option(help="Audio channel, from 1. Default: the mean.")]
Recall = Annotated[int, Option(help="Whose entry threshold to act by: 70, 80 or 90.")]
Adapter = Annotated[Path | None, Option(help="The adapter, if the features had one. A tuned run has its own.")]


def predict(
    run: RunFolder,
    media: Annotated[Path, Argument(help="A video or audio file.")],
    out: Annotated[Path | None, Option(help="The table; a .png goes beside it. Default: <media>-forecast.csv.")] = None,
    audio: Annotated[Path | None, Option(help="Sound for the video, in place of its own.")] = None,
    boxes: Annotated[Path | None, Option(help="A CSV of time,person,x1,y1,x2,y2.")] = None,
    channel: Channel = None,
    seed: Seed = None,
    recall: Recall = HEADLINE,
    weights: Weights = None,
    adapter: Adapter = None,
    device: Device = None,
) -> None:
    """Write the forecast and action at every cutoff of an unlabelled file, and a picture of them."""
    out = out or Path(f"{media.stem}-forecast.csv")
    decisions = heads.predict(
        run,
        media,
        out,
        audio=audio,
        boxes=boxes,
        channel=channel,
        seed=seed,
        recall=recall,
        weights=weights,
        adapter=adapter,
        execution=heads.Execution(device=device),
    )
    print(f"Wrote {len(decisions):,} cutoffs to {out}, and {out.with_suffix('.png')}")


def live(
    run: RunFolder,
    source: Annotated[str, Argument(help="A file, a stream's URL, a device, or - for standard input.")],
    format: Annotated[str | None, Option(help="FFmpeg's name for a device or raw format, such as v4l2.")] = None,
    option: Annotated[list[str] | None, Option(help="KEY=VALUE, for FFmpeg. May be repeated.")] = None,
    speed: Annotated[float, Option(help="Of a file. At 0 nothing is paced or skipped, of a stream either.")] = 1,
    channel: Channel = None,
    seed: Seed = None,
    recall: Recall = HEADLINE,
    weights: Weights = None,
    adapter: Adapter = None,
    device: Device = None,
) -> None:
    """Print a JSON line every 200 ms, with the forecast and listen, enter or yield."""
    from heads.live.agent import note_channel
    from heads.live.pacing import Arrivals, follow

    if bad := [each for each in option or () if "=" not in each]:
        raise EgocacheError(f"--option {bad[0]}: give KEY=VALUE")
    if speed and not 1 / MAX_SPEED <= speed <= MAX_SPEED:
        raise EgocacheError(f"--speed {speed:g}: give 0, or a number from {1 / MAX_SPEED} to {MAX_SPEED}")
    fitted, options = heads.open_run(run), dict(each.split("=", 1) for each in option or ())
    if source == "-" and sys.stdin.isatty():
        raise EgocacheError("- reads standard input, and nothing is piped into it")
    # FFmpeg waits for the first bytes where Python's own handler of Ctrl-C can't run.
    before = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        opened = egocache.LiveSource(source, format=format, options=options, channel=channel)
    finally:
        signal.signal(signal.SIGINT, before)
    note_channel(fitted, opened, channel)
    arrivals, decided = Arrivals(opened, speed), False
    controller = heads.Live(
        fitted,
        rate=opened.rate,
        picture=opened.picture,
        seed=seed,
        recall=recall,
        weights=weights,
        adapter=adapter,
        device=device,
    )
    marks = {name: True for name in ("random_weights", "synthetic") if getattr(fitted, name)}
    for decision, lag in follow(controller, arrivals):
        decided = True
        line = {"time": decision.time, "action": decision.action, "lag": round(lag, 3), **marks}
        print(json.dumps(line | {"forecast": decision.forecast.astype(float).round(6).tolist()}), flush=True)
    if not decided:
        raise EgocacheError(f"{source}: ended before any cutoff was decided")


def bench(
    backbone: Annotated[str, Option(help="Whose sizes the random weights take.")] = "qwen3b",
    minutes: Annotated[float, Option(help="Of sample data to tune on. The controller gets a third of that.")] = 10,
    device: Device = None,
    scratch: Annotated[Path | None, Option(help="Where the temporary files go. Default: the system's.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure the live controller's latency and the speed of tuning, with full-size random weights."""
    from heads.benchmark import run_benchmark, tabulate

    figures = run_benchmark(backbone, minutes, device, scratch)
    print(json.dumps(figures, indent=1) if as_json else tabulate(figures))
