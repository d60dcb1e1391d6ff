"""The `extract` command."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import egocache
from egocache.backbones import AUDIO_ENCODERS, BACKBONES, VISUAL_ENCODERS
from egocache.commands.options import (
    DEVICE_HELP,
    FEATURES,
    INPUT,
    OWN_ENCODER,
    RUNNING,
    SLURM,
    Adapter,
    Dataset,
    GpuMemory,
    Json,
    Manifest,
    Plain,
    Root,
    Weights,
    option,
    split_at_commas,
)
from egocache.errors import EgocacheError
from egocache.recordings import SPLITS
from egocache.settings import BOX_NAMES, DTYPES, REFRESH_POLICIES, Execution, Settings
from egocache.store.format import KNOWN_STREAMS, STREAMS
from egocache.terminal.command_line import pass_on, show
from egocache.terminal.wording import counted, format_size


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
        str | None,
        option(
            INPUT,
            "The audio channel, from 1, or several in order, such as 1,2. The default is 2 for EasyCom, and otherwise "
            "their mean. A manifest's channel column wins over this.",
        ),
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
    audio_window: Annotated[
        float,
        option(FEATURES, "The seconds before each cutoff that a function, an hf: model or whisper hears, up to 30."),
    ] = Settings.audio_window,
    visual_encoder: Annotated[
        str | None,
        option(FEATURES, f"An encoder that makes visual and people. {OWN_ENCODER}", choices=VISUAL_ENCODERS),
    ] = None,
    weights: Weights = None,
    adapter: Adapter = None,
    streams: Annotated[
        str | None,
        option(
            FEATURES,
            "The streams to store, joined by commas. The default is all that the models give. The signals come from "
            "a manifest's tables, and need no model.",
            choices=KNOWN_STREAMS,
        ),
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
        option(FEATURES, "The arithmetic. The default is the cache's, or what suits the device.", choices=DTYPES),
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
    share = _parse_shard(shard)
    inputs = pass_on(options, egocache.Inputs)
    settings = _settings_for_each_cache(options)
    execution = pass_on(options, Execution, devices=split_at_commas(devices), shard=share)
    if not slurm:
        if {jobs, partition, account, minutes, cores, memory} != {None}:
            raise EgocacheError("--jobs, --partition, --account, --time, --cores and --memory go with --slurm")
        summaries = egocache.extract(inputs, settings, out, execution=execution, dry_run=dry_run)
        _show_summaries(summaries, dry_run, as_json)
        return
    if labels_only:
        raise EgocacheError("--labels-only runs no model and needs no GPU, so leave out --slurm")
    from egocache.extraction.slurm import Slurm, submit, survey_for_jobs  # too slow an import for --help

    if dry_run:
        _show_summaries(survey_for_jobs(inputs, settings, out, execution).summaries, dry_run, as_json)
        return
    submitted, logs = submit(inputs, settings, out, execution, pass_on(options, Slurm))
    ids = [job.job_id for job in submitted]
    text = f"Submitted {', '.join(ids)}. Logs: {logs}. Once a job has started, `egocache info` shows the progress."
    show(as_json, {"jobs": ids, "logs": logs}, text)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d{1,5})", text)
    if not match:
        raise EgocacheError(f"--shard {text}: give i/n, such as 0/4")
    return int(match[1]), int(match[2])


def _parse_contexts(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[+-]?\d{1,9}(\s*,\s*\d{1,9})*[\s,]*", text):
        raise EgocacheError(f"--context {text}: give a whole number of seconds, or several such as 2,4,8")
    return [int(part) for part in split_at_commas(text)]


def _settings_for_each_cache(options: Mapping[str, Any]) -> list[Settings]:
    """There is a cache for each pair of a refresh policy and a context."""
    contexts = dict.fromkeys(_parse_contexts(options["context"]))
    policies = dict.fromkeys(split_at_commas(options["refresh"]) or [""])
    streams = split_at_commas(options["streams"]) if "streams" in options else STREAMS
    return [
        pass_on(options, Settings, streams=streams, refresh=policy, context=seconds)
        for policy in policies
        for seconds in contexts
    ]


def _show_summaries(summaries: Sequence["egocache.Summary"], dry_run: bool, as_json: bool) -> None:
    first = summaries[0]  # the recordings and their faults are the same for every cache
    lines: list[str] = []
    if first.recordings:
        lines += _describe_plan(summaries) if dry_run else _describe_result(summaries)
    data = [_as_data(summary) for summary in summaries]
    show(as_json, data if len(data) > 1 else data[0], *lines)
    if first.faults:
        heading = f"{counted(len(first.faults), 'recording')} can't be used:"
        causes = [f"  {name}: {cause}" for name, cause in first.faults.items()]
        raise EgocacheError("\n".join([heading, *causes]))


def _describe_plan(summaries: Sequence["egocache.Summary"]) -> Iterator[str]:
    first = summaries[0]
    yield first.overview
    yield ""
    yield _describe_amounts(first)
    for summary in summaries:
        for name, cause in summary.outdated.items():
            yield f"{summary.cache}: {name} would be extracted again, because {cause}"
    if not first.widths:
        yield f"Without --dry-run, it writes the labels to {first.cache}"
        return
    for summary in summaries:
        yield f"{summary.cache} needs {format_size(summary.size)} of disk; {format_size(summary.free_space)} is free"
    yield from first.setups


def _describe_result(summaries: Sequence["egocache.Summary"]) -> Iterator[str]:
    yield _describe_amounts(summaries[0])
    for summary in summaries:
        if summary.widths:
            yield f"Extracted {summary.extracted:,} cutoffs to {summary.cache}"
        else:
            yield f"Wrote the labels to {summary.cache}"


def _describe_amounts(summary: "egocache.Summary") -> str:
    by_split = summary.cutoffs_by_split
    splits = ", ".join(f"{by_split[split]:,} {split}" for split in SPLITS if split in by_split)
    return (
        f"{counted(summary.recordings, 'recording')}, {summary.hours:.2f} hours, "
        f"{summary.cutoffs:,} cutoffs ({splits}), {summary.whole_blocks:,} whole blocks"
    )


def _as_data(summary: "egocache.Summary") -> dict[str, Any]:
    data = {name: value for name, value in vars(summary).items() if name != "labels"}
    return data | {"hours": summary.hours}
