"""The `bench` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from egocache.backbones import BACKBONES
from egocache.commands.options import (
    Device,
    GpuMemory,
    Json,
    Plain,
    option,
)
from egocache.settings import DTYPES, Execution, Settings
from egocache.terminal.command_line import show


def bench(
    backbone: Annotated[str, option(None, "The model to time, with random weights.", choices=BACKBONES)] = "qwen3b",
    minutes: Annotated[float, Option(help="The total length of the generated files, in minutes.")] = 120,
    video: Annotated[Path | None, Option(help="A video to time, in place of generated files.")] = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    plain: Plain = False,
    dtype: Annotated[
        str | None, option(None, "The arithmetic. The default is that of a new cache on the device.", choices=DTYPES)
    ] = None,
    stock: Annotated[bool, Option(help="Also time a plain loop over stock transformers.")] = True,
    scratch: Annotated[Path | None, Option(help="The folder for temporary files. The default is the system's.")] = None,
    as_json: Json = False,
    cpu_video: Annotated[
        bool, Option(help="Also time generated video that the CPU must decode. This is left out with --video.")
    ] = True,
) -> None:
    """Measure speed and memory with full-size random weights and generated EasyCom-like files."""
    from egocache.bench import run_benchmark, tabulate

    execution = Execution(devices=[device] if device else [], gpu_memory=gpu_memory, plain=plain, progress=False)
    figures = run_benchmark(
        Settings(backbone=backbone, dtype=dtype), execution, minutes, video, stock, scratch, cpu_video
    )
    show(as_json, figures, tabulate(figures))
