"""The `egocache` command. It parses and prints; the work is elsewhere."""

import itertools
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import egocache
from egocache import CommandLine, EgocacheError, Execution, Settings
from egocache.backbones import AUDIO_ENCODERS, BACKBONES, VISUAL_ENCODERS
from egocache.commands.options import (
    DEVICE_HELP,
    FEATURES,
    INPUT,
    MADE_BY,
    OWN_ENCODER,
    RUNNING,
    SLURM,
    Adapter,
    Dataset,
    Device,
    GpuMemory,
    Json,
    Location,
    Manifest,
    Plain,
    Root,
    Weights,
    filled,
    option,
    show,
)
from egocache.commands.prepare import prepare
from egocache.commands.view import view
from egocache.recordings import SPLITS
from egocache.settings import BOX_NAMES, DTYPES, REFRESH_POLICIES
from egocache.store.format import STREAMS
from egocache.store.info import describe, facts
from egocache.terminal.wording import counted, format_size

program = CommandLine(
    "egocache", "Extract strictly causal omni-model features of first-person recordings into caches that can be shared."
)
app, main = program.app, program.main


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


@program.command()
def sample(
    folder: Annotated[Path, Argument(help="The new or empty folder to write the dataset in.")],
    minutes: Annotated[float, Option(help="The total length of the recordings, in minutes.")] = 3,
    height: Annotated[int, Option(help="The video's height in pixels. A smaller one is quicker to make.")] = 1080,
    as_json: Json = False,
) -> None:
    """Write a small synthetic dataset in EasyCom's real layout."""
    egocache.write_sample(folder, minutes, height)
    command = f"egocache extract --dataset easycom --root {folder} --backbone tiny"
    text = f"Wrote {minutes:g} synthetic minutes. Next: {command}"
    show(as_json, {"folder": folder, "minutes": minutes, "synthetic": True}, text)


program.command()(prepare)
program.command()(view)


@program.command()
def extract(
    dataset: Dataset = None,
    root: Root = None,
    manifest: Manifest = None,
    boxes: Annotated[
        str | None,
        option(
            INPUT,
            "Which of EasyCom's boxes to use; the default is face. With detect, faces are found and tracked in the "
            "video of any dataset or manifest, in place of its own boxes.",
            choices=BOX_NAMES,
        ),
    ] = None,
    face_model: Annotated[
        Path | None, option(INPUT, "A copy of the face detector's file for --boxes detect, in place of a download.")
    ] = None,
    channel: Annotated[
        int | None, option(INPUT, "The audio channel, from 1. The default is 2 for EasyCom, and otherwise their mean.")
    ] = None,
    out: Annotated[Path | None, Option(help="The cache's folder. The default is caches/DATASET-MODEL.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check the inputs, and print their speakers and the disk space needed.")
    ] = False,
    labels_only: Annotated[
        bool, option(FEATURES, "Store who spoke when, and no features. It needs no model.", "--labels-only")
    ] = False,
    backbone: Annotated[
        str | None, option(FEATURES, "The omni model to run; tiny has random weights.", choices=BACKBONES)
    ] = None,
    audio_encoder: Annotated[
        str | None, option(FEATURES, f"An encoder that makes the audio stream. {OWN_ENCODER}", choices=AUDIO_ENCODERS)
    ] = None,
    visual_encoder: Annotated[
        str | None,
        option(FEATURES, f"An encoder that makes visual and people. {OWN_ENCODER}", choices=VISUAL_ENCODERS),
    ] = None,
    weights: Weights = None,
    adapter: Adapter = None,
    streams: Annotated[
        str | None, option(FEATURES, "The streams to store, joined by commas. The default is all.", choices=STREAMS)
    ] = None,
    refresh: Annotated[
        str,
        option(
            FEATURES,
            "How new sound is encoded. Partial-tail refresh (ptr) encodes the unfinished 2-s block again at every "
            "cutoff, and commit encodes each 200 ms once. Give both, joined by a comma, for a cache of each.",
            choices=REFRESH_POLICIES,
        ),
    ] = Settings.refresh,
    context: Annotated[
        str,
        option(FEATURES, "How far back the model sees, from 2 to 12 s. A list such as 2,4,8 gives a cache for each."),
    ] = str(Settings.context),
    layers: Annotated[int, option(FEATURES, "How many of the model's last hidden states to keep.")] = Settings.layers,
    frame_tokens: Annotated[int, option(FEATURES, "The most visual tokens in one frame.")] = Settings.frame_tokens,
    query: Annotated[str, option(FEATURES, "Text that the model reads after the media.")] = Settings.query,
    dtype: Annotated[
        str | None,
        option(FEATURES, "The arithmetic. The default is the cache's, or bfloat16 if the GPU has it.", choices=DTYPES),
    ] = None,
    devices: Annotated[
        str, option(RUNNING, f"{DEVICE_HELP} A list such as 0,1 starts a worker on each GPU.", "--device", "--devices")
    ] = "",
    shard: Annotated[str, option(RUNNING, "Extract only share i/n of the recordings, counting from 0.")] = "0/1",
    batch: Annotated[
        int | None, option(RUNNING, "The most 2-s blocks in one pass. The default suits the device.")
    ] = None,
    gpu_memory: GpuMemory = None,
    plain: Plain = False,
    audit: Annotated[bool, option(RUNNING, "Check our model against stock transformers before extracting.")] = True,
    slurm: Annotated[bool, option(SLURM, "Submit the work as a SLURM job array, and return.", "--slurm")] = False,
    jobs: Annotated[int | None, option(SLURM, "The number of jobs, each with one GPU. The default is 4.")] = None,
    partition: Annotated[str | None, option(SLURM, "The SLURM partition to submit the jobs to.")] = None,
    account: Annotated[str | None, option(SLURM, "The SLURM account to charge the jobs to.")] = None,
    minutes: Annotated[
        int | None, option(SLURM, "Minutes before a job is queued again. The default is 60.", "--time")
    ] = None,
    cores: Annotated[int | None, option(SLURM, "The number of cores for each job. The default is 16.")] = None,
    memory: Annotated[int | None, option(SLURM, "Host memory for each job, in GB. The default is 16.")] = None,
    as_json: Json = False,
) -> None:
    """Run the model at every 200-ms cutoff and write a cache. Run it again to resume, or to add streams."""
    options = {name: value for name, value in locals().items() if value is not None}
    if not (share := re.fullmatch(r"(\d+)/(\d{1,5})", shard)):
        raise EgocacheError(f"--shard {shard}: give i/n, such as 0/4")
    inputs = filled(egocache.Inputs, options)
    if not re.fullmatch(r"\s*[+-]?\d{1,9}(\s*,\s*\d{1,9})*[\s,]*", context):
        raise EgocacheError(f"--context {context}: give a whole number of seconds, or several such as 2,4,8")
    options["streams"] = STREAMS if streams is None else _split(streams)
    grid = itertools.product(dict.fromkeys(_split(refresh) or [""]), dict.fromkeys(map(int, _split(context))))
    settings = [filled(Settings, options, refresh=policy, context=seconds) for policy, seconds in grid]
    execution = filled(Execution, options, devices=_split(devices), shard=(int(share[1]), int(share[2])))
    if not slurm:
        if {jobs, partition, account, minutes, cores, memory} != {None}:
            raise EgocacheError("--jobs, --partition, --account, --time, --cores and --memory go with --slurm")
        _show_summary(egocache.extract(inputs, settings, out, execution=execution, dry_run=dry_run), dry_run, as_json)
        return
    if labels_only:
        raise EgocacheError("--labels-only runs no model and needs no GPU, so leave out --slurm")
    from egocache.extraction.slurm import Slurm, submit, survey_for_jobs

    if dry_run:
        _show_summary(survey_for_jobs(inputs, settings, out, execution).summaries, dry_run, as_json)
        return
    submitted, logs = submit(inputs, settings, out, execution, filled(Slurm, options))
    ids = [job.job_id for job in submitted]
    text = f"Submitted {', '.join(ids)}. Logs: {logs}. Once a job has started, `egocache info` shows the progress."
    show(as_json, {"jobs": ids, "logs": logs}, text)


def _show_summary(summaries: list["egocache.Summary"], dry_run: bool, as_json: bool) -> None:
    summary = summaries[0]
    splits = ", ".join(f"{summary.cutoffs_by_split[s]:,} {s}" for s in SPLITS if s in summary.cutoffs_by_split)
    amounts = (
        f"{counted(summary.recordings, 'recording')}, {summary.hours:.2f} hours, {summary.cutoffs:,} cutoffs "
        f"({splits}), {summary.whole_blocks:,} whole blocks"
    )
    disk = (f"{s.cache} needs {format_size(s.size)} of disk; {format_size(s.free_space)} is free" for s in summaries)
    done = (f"Extracted {each.extracted:,} cutoffs to {each.cache}" for each in summaries)
    outdated = (
        f"{planned.cache}: {name} would be extracted again, because {cause}"
        for planned in summaries
        for name, cause in planned.outdated.items()
    )
    lines = [summary.overview, "", amounts, *outdated, *disk, *summary.setups] if dry_run else [amounts, *done]
    if not summary.widths:
        lines[-1] = f"{'Without --dry-run, it writes' if dry_run else 'Wrote'} the labels to {summary.cache}"
    data = [{name: own for name, own in vars(s).items() if name != "labels"} | {"hours": s.hours} for s in summaries]
    show(as_json, data if data[1:] else data[0], *(lines if summary.recordings else ()))
    if summary.faults:
        listed = (f"  {name}: {cause}" for name, cause in summary.faults.items())
        raise EgocacheError("\n".join([f"{counted(len(summary.faults), 'recording')} can't be used:", *listed]))


@program.command()
def info(
    cache: Location,
    recordings: Annotated[bool, Option("--recordings", help="Also list every recording.")] = False,
    as_json: Json = False,
) -> None:
    """Show a cache's origin, licences, streams, splits and state."""
    opened = egocache.open_cache(cache)
    if as_json:
        program.print_json(facts(opened))
    else:
        print(describe(opened, recordings))


@program.command()
def verify(cache: Location, as_json: Json = False) -> None:
    """Check every file against its hash, and name those that are missing, truncated or altered."""
    problems = egocache.verify(cache)
    lines = [] if problems else [f"{cache}: finished, and every file matches its hash"]
    show(as_json, {"cache": cache, "passed": not problems, "problems": problems}, *lines)
    if problems:
        heading = f"{cache}: {counted(len(problems), 'problem')}:"
        advice = "Run the same `egocache extract` or `egocache copy` again; it redoes only these."
        raise EgocacheError("\n".join([heading, *(f"  {problem}" for problem in problems), advice]))


@program.command()
def copy(
    source: Location,
    destination: Annotated[str, Argument(help="The folder or URL to write the copy to.")],
    streams: Annotated[
        str | None, option(None, "The streams to keep, joined by commas. The default is all.", choices=STREAMS)
    ] = None,
    split: Annotated[
        str | None, option(None, "The splits to keep, joined by commas. The default is all.", choices=SPLITS)
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy a cache or part of it, checking every file. Run it again to resume, or to repair the copy."""
    kept, splits = (None if text is None else _split(text) for text in (streams, split))
    _show_written(egocache.copy(source, destination, streams=kept, splits=splits), as_json)


@program.command()
def merge(
    caches: Annotated[list[str], Argument(help="The two or more caches to join, as folders or URLs.")],
    out: Annotated[str, Option(help="The folder or URL to write the new cache to.")],
    as_json: Json = False,
) -> None:
    """Join the recordings and streams of caches whose shared streams are the same."""
    _show_written(egocache.merge(caches, out), as_json)


def _show_written(cache: egocache.Cache, as_json: bool) -> None:
    size, count = sum(recording.size for recording in cache.recordings.values()), len(cache.recordings)
    held = ", ".join(cache.streams) or "labels"
    text = f"Wrote {cache.path}: {counted(count, 'recording')} of {held}, {format_size(size)}"
    show(as_json, {"cache": cache.path, "recordings": count, "streams": list(cache.streams), "bytes": size}, text)


@program.command()
def audit(
    cache: Location,
    dataset: Dataset = None,
    root: Root = None,
    manifest: Manifest = None,
    weights: Weights = None,
    adapter: Adapter = None,
    audio_encoder: Annotated[str | None, option(FEATURES, MADE_BY.format("audio"))] = None,
    visual_encoder: Annotated[str | None, option(FEATURES, MADE_BY.format("visual or people"))] = None,
    samples: Annotated[int, Option(help="The number of cutoffs to compute again.")] = 6,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Check a cache against stock transformers and against a changed future. Give what it was made from."""
    if manifest is None and dataset is None and "manifest" in (dataset := egocache.open_cache(cache).dataset):
        raise EgocacheError(f"{cache}: was made from a manifest, so give --manifest")
    inputs = egocache.Inputs(dataset=dataset, root=root, manifest=manifest)
    execution = Execution(devices=[device] if device else [])
    encoders = {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder}
    checks = egocache.audit(
        cache, inputs, weights=weights, adapter=adapter, **encoders, samples=samples, execution=execution
    )
    failed = sum(not each.passed for each in checks)
    listed = [asdict(each) | {"passed": each.passed} for each in checks]
    verdict = [] if failed else [f"{cache}: passed all {len(checks)} checks"]
    show(as_json, {"cache": cache, "passed": not failed, "checks": listed}, *checks, *verdict)
    if failed:
        raise EgocacheError(f"{cache}: failed {failed} of {len(checks)} checks")


@program.command()
def bench(
    backbone: Annotated[str, option(None, "The model to time, with random weights.", choices=BACKBONES)] = "qwen3b",
    minutes: Annotated[float, Option(help="The total length of the generated files, in minutes.")] = 120,
    video: Annotated[Path | None, Option(help="A video to time, in place of generated files.")] = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    plain: Plain = False,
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
    figures = run_benchmark(Settings(backbone=backbone), execution, minutes, video, stock, scratch, cpu_video)
    show(as_json, figures, tabulate(figures))
