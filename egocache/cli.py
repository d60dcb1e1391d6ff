"""The `egocache` command. It parses and prints; the work is elsewhere."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import egocache
from egocache import EgocacheError, Execution, Settings
from egocache.command_line import CommandLine
from egocache.recordings import SPLITS
from egocache.store.format import STREAMS
from egocache.store.info import describe, format_size

program = CommandLine(
    "egocache", "Extract strictly causal omni-model features of first-person recordings into caches that can be shared."
)
app, main = program.app, program.main
Location = Annotated[str, Argument(help="A cache's folder, or an fsspec URL such as https://... or s3://...")]
INPUT, FEATURES, RUNNING, SLURM = "Input", "Features", "Running", "SLURM"


def _option(panel: str, text: str, *flags: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = Option(*flags, help=text, rich_help_panel=panel)
    return option


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


@program.command()
def sample(
    folder: Annotated[Path, Argument(help="Where to write it.")],
    minutes: Annotated[float, Option(help="Its length in all.")] = 3,
) -> None:
    """Write a small synthetic dataset in EasyCom's real layout."""
    egocache.write_sample(folder, minutes)
    print(
        f"Wrote {minutes:g} synthetic minutes. Next: egocache extract --dataset easycom --root {folder} --backbone tiny"
    )


@program.command()
def extract(
    backbone: Annotated[str | None, _option(FEATURES, "qwen3b, qwen7b, minicpmo, or tiny (random weights).")] = None,
    audio_encoder: Annotated[
        str | None, _option(FEATURES, "wav2vec2, wav2vec2-mean or whisper, for audio. It needs no backbone.")
    ] = None,
    visual_encoder: Annotated[str | None, _option(FEATURES, "resnet50, for visual and people. Likewise.")] = None,
    dataset: Annotated[str | None, _option(INPUT, "easycom or ego4d.")] = None,
    root: Annotated[
        Path | None, _option(INPUT, "The dataset's folder. Default: $EASYCOM_ROOT or $EGO4D_ROOT, then data/<dataset>.")
    ] = None,
    manifest: Annotated[Path | None, _option(INPUT, "A CSV of your own recordings, in place of --dataset.")] = None,
    boxes: Annotated[str | None, _option(INPUT, "EasyCom's face (default) or head boxes.")] = None,
    channel: Annotated[
        int | None, _option(INPUT, "Audio channel, from 1. Default: 2 for EasyCom, else the mean.")
    ] = None,
    out: Annotated[Path | None, Option(help="The cache. Default: caches/<dataset or manifest>-<model>.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the inputs, and print their speakers and the disk needed.")
    ] = False,
    weights: Annotated[Path | None, _option(FEATURES, "A local checkpoint in the hub's layout.")] = None,
    adapter: Annotated[Path | None, _option(FEATURES, "A peft LoRA adapter, or a run of `heads tune`.")] = None,
    streams: Annotated[str | None, _option(FEATURES, f"Any of {','.join(STREAMS)}. Default: all.")] = None,
    refresh: Annotated[str, _option(FEATURES, "ptr, or commit for audio in 200-ms pieces.")] = Settings.refresh,
    context: Annotated[int, _option(FEATURES, "The longest window, 2 to 12 s.")] = Settings.context,
    layers: Annotated[int, _option(FEATURES, "How many of the last hidden states to keep.")] = Settings.layers,
    frame_tokens: Annotated[int, _option(FEATURES, "The most tokens a frame.")] = Settings.frame_tokens,
    query: Annotated[str, _option(FEATURES, "Text to follow the media.")] = Settings.query,
    dtype: Annotated[
        str | None, _option(FEATURES, "bfloat16 or float32. Default: the cache's, else bfloat16 on a GPU that has it.")
    ] = None,
    devices: Annotated[
        str,
        _option(
            RUNNING, "cpu, cuda, mps (untried), or a list such as 0,1 for a worker on each.", "--device", "--devices"
        ),
    ] = "",
    shard: Annotated[str, _option(RUNNING, "Take share i/n of the recordings, counting from 0.")] = "0/1",
    batch: Annotated[int | None, _option(RUNNING, "Blocks a pass, at most. Default: what suits the device.")] = None,
    gpu_memory: Annotated[float | None, _option(RUNNING, "A cap on each worker's GPU memory, in GB.")] = None,
    plain: Annotated[bool, _option(RUNNING, "Use no fused kernels, and decode on the CPU.", "--plain")] = False,
    audit: Annotated[bool, _option(RUNNING, "First hold the model to stock transformers on these weights.")] = True,
    slurm: Annotated[bool, _option(SLURM, "Submit a job array and return.", "--slurm")] = False,
    jobs: Annotated[int | None, _option(SLURM, "Jobs, with a GPU each. Default: 4.")] = None,
    partition: Annotated[str | None, _option(SLURM, "The partition.")] = None,
    account: Annotated[str | None, _option(SLURM, "The account.")] = None,
    time: Annotated[int | None, _option(SLURM, "Minutes a job, after which it is queued again. Default: 60.")] = None,
    cores: Annotated[int | None, _option(SLURM, "Cores a job. Default: 16.")] = None,
    memory: Annotated[int | None, _option(SLURM, "GB of host memory a job. Default: 16.")] = None,
) -> None:
    """Run the model at every 200-ms cutoff and write a cache. Run it again to resume, or to add streams."""
    if not (share := re.fullmatch(r"(\d+)/(\d{1,5})", shard)):
        raise EgocacheError(f"--shard {shard}: give i/n, such as 0/4")
    inputs = egocache.Inputs(dataset=dataset, root=root, manifest=manifest, boxes=boxes, channel=channel)
    settings = Settings(
        backbone=backbone,
        audio_encoder=audio_encoder,
        visual_encoder=visual_encoder,
        weights=weights,
        adapter=adapter,
        streams=STREAMS if streams is None else _split(streams),
        refresh=refresh,
        context=context,
        layers=layers,
        frame_tokens=frame_tokens,
        query=query,
        dtype=dtype,
    )
    execution = Execution(
        devices=_split(devices),
        shard=(int(share[1]), int(share[2])),
        batch=batch,
        gpu_memory=gpu_memory,
        plain=plain,
        audit=audit,
    )
    request = {
        "jobs": jobs,
        "partition": partition,
        "account": account,
        "minutes": time,
        "cores": cores,
        "memory": memory,
    }
    given: dict[str, Any] = {name: value for name, value in request.items() if value is not None}
    if given and not slurm:
        raise EgocacheError("--jobs, --partition, --account, --time, --cores and --memory go with --slurm")
    if not slurm:
        _print_summary(egocache.extract(inputs, settings, out, execution=execution, dry_run=dry_run), dry_run)
        return
    from egocache.extraction.slurm import Slurm, submit, survey_for_jobs

    if dry_run:
        _print_summary(survey_for_jobs(inputs, settings, out, execution)[2], dry_run)
        return
    submitted, logs = submit(inputs, settings, out, execution, Slurm(**given))
    jobs_named = ", ".join(job.job_id for job in submitted)
    print(f"Submitted {jobs_named}. Logs: {logs}. Once a job has started, `egocache info` shows the progress.")


def _print_summary(summary: "egocache.Summary", dry_run: bool) -> None:
    splits = ", ".join(f"{summary.cutoffs_by_split[s]:,} {s}" for s in SPLITS if s in summary.cutoffs_by_split)
    if summary.recordings:
        if dry_run:
            print(summary.overview, end="\n\n")
        print(
            f"{summary.recordings} recording(s), {summary.hours:.2f} hours, {summary.cutoffs:,} cutoffs ({splits}), "
            f"{summary.whole_blocks:,} whole blocks"
        )
        if dry_run:
            print(
                f"{summary.cache} needs {format_size(summary.size)} of disk; {format_size(summary.free_space)} is free"
            )
            print(*summary.setups, sep="\n")
        else:
            print(f"Extracted {summary.extracted:,} cutoffs to {summary.cache}")
    if summary.faults:
        listed = (f"  {name}: {cause}" for name, cause in summary.faults.items())
        raise EgocacheError("\n".join([f"{len(summary.faults)} recording(s) can't be used:", *listed]))


@program.command()
def info(cache: Location) -> None:
    """Show a cache's origin, licences, streams, splits and state."""
    print(describe(egocache.open_cache(cache)))


@program.command()
def verify(cache: Location) -> None:
    """Check every file against its hash, and name those that are missing, truncated or altered."""
    if problems := egocache.verify(cache):
        advice = "Run the same `egocache extract` or `egocache copy` again; it redoes only these."
        raise EgocacheError("\n".join([f"{cache}: {len(problems)} problem(s):", *(f"  {p}" for p in problems), advice]))
    print(f"{cache}: finished, and every file matches its hash")


@program.command()
def copy(
    source: Location,
    destination: Location,
    streams: Annotated[str | None, Option(help="Which to keep, as in global,audio,people. Default: all.")] = None,
    split: Annotated[str | None, Option(help="Which to keep, as in train,dev. Default: all.")] = None,
) -> None:
    """Copy a cache or part of it, checking every file. Run it again to resume or to mend."""
    kept, splits = (None if text is None else _split(text) for text in (streams, split))
    _print_written(egocache.copy(source, destination, streams=kept, splits=splits))


@program.command()
def merge(
    caches: Annotated[list[str], Argument(help="Two or more folders or URLs.")],
    out: Annotated[str, Option(help="The new cache.")],
) -> None:
    """Join the recordings and streams of caches whose shared streams have equal ids."""
    _print_written(egocache.merge(caches, out))


def _print_written(cache: egocache.Cache) -> None:
    size = format_size(sum(recording.size for recording in cache.recordings.values()))
    print(f"Wrote {cache.path}: {len(cache.recordings)} recording(s) of {', '.join(cache.streams)}, {size}")


@program.command()
def audit(
    cache: Location,
    dataset: Annotated[str | None, Option(help="Default: the cache's.")] = None,
    root: Annotated[Path | None, Option(help="The dataset's folder, as for extract.")] = None,
    manifest: Annotated[Path | None, Option(help="The manifest that the cache was made from.")] = None,
    weights: Annotated[Path | None, Option(help="The local checkpoint, if it was made from one.")] = None,
    adapter: Annotated[Path | None, Option(help="The adapter, if it was made with one.")] = None,
    samples: Annotated[int, Option(help="How many cutoffs to recompute.")] = 6,
    device: Annotated[str | None, Option(help="Default: the first GPU, else the CPU.")] = None,
) -> None:
    """Prove a cache on its media and weights, against stock transformers and a changed future."""
    if manifest is None and dataset is None and "manifest" in (dataset := egocache.open_cache(cache).dataset):
        raise EgocacheError(f"{cache}: was made from a manifest, so give --manifest")
    inputs = egocache.Inputs(dataset=dataset, root=root, manifest=manifest)
    execution = Execution(devices=[device] if device else [])
    checks = egocache.audit(cache, inputs, weights=weights, adapter=adapter, samples=samples, execution=execution)
    print(*checks, sep="\n")
    if failed := sum(not check.passed for check in checks):
        raise EgocacheError(f"{cache}: failed {failed} of {len(checks)} checks")
    print(f"{cache}: passed all {len(checks)} checks")


@program.command()
def bench(
    backbone: Annotated[str, Option(help="Whose sizes the random weights take.")] = "qwen3b",
    minutes: Annotated[float, Option(help="Length of the generated files in all.")] = 120,
    video: Annotated[Path | None, Option(help="Time this file in place of generated ones.")] = None,
    device: Annotated[str | None, Option(help="Default: the first GPU, else the CPU.")] = None,
    gpu_memory: Annotated[float | None, Option(help="A cap on GPU memory, in GB.")] = None,
    plain: Annotated[bool, Option("--plain", help="Use no fused kernels, and decode on the CPU.")] = False,
    stock: Annotated[bool, Option(help="Also time the stock transformers loop.")] = True,
    scratch: Annotated[Path | None, Option(help="Where the temporary files go. Default: the system's.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure speed and memory with full-size random weights and generated EasyCom-like files."""
    from egocache.bench import run_benchmark, tabulate

    execution = Execution(devices=[device] if device else [], gpu_memory=gpu_memory, plain=plain, progress=False)
    figures = run_benchmark(Settings(backbone=backbone), execution, minutes, video, stock, scratch)
    print(json.dumps(figures, indent=1) if as_json else tabulate(figures))
