"""An extraction as a SLURM job array, a share of the recordings a job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from egocache.datasets import Inputs
from egocache.errors import EgocacheError, log
from egocache.extraction.job import Summary, extract, name_caches, reading_once, survey_all, with_dtype
from egocache.features.detected import check_detector
from egocache.hardware import default_dtype, device_names
from egocache.recordings import Dataset
from egocache.settings import Execution, Settings, by_model

MAX_TIMEOUTS = 50


@dataclass(frozen=True, kw_only=True)
class Slurm:
    jobs: int = 4
    partition: str | None = None
    account: str | None = None
    minutes: int = 60  # a job that runs out of time is queued again
    cores: int = 16
    memory: int = 16  # GB


@dataclass(frozen=True)
class SlurmTask:
    inputs: Inputs
    caches: dict[Path, Settings]
    execution: Execution

    def __call__(self) -> list[Summary]:
        roots, default = list(self.caches), default_dtype(device_names(self.execution.devices))
        settings = [with_dtype(own, root, default) for root, own in self.caches.items()]
        try:
            summaries = extract(self.inputs, settings, roots, execution=self.execution)
        except EgocacheError:
            # A job on another kind of card may have begun the cache while this one was hashing the weights.
            if (begun := [with_dtype(own, root, default) for root, own in self.caches.items()]) == settings:
                raise
            summaries = extract(self.inputs, begun, roots, execution=self.execution)
        if summaries[0].faults:
            raise EgocacheError("; ".join(f"{name}: {cause}" for name, cause in summaries[0].faults.items()))
        return summaries

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or timeout. The cache is the checkpoint, so the same call resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def survey_for_jobs(
    inputs: Inputs, settings: Sequence[Settings], out: Path | None, execution: Execution
) -> tuple[dict[Path, Settings], Dataset, list[Summary]]:
    """The login node doesn't know the jobs' cards, so the dtype stays open unless something else decides it."""
    read = reading_once(inputs, settings)
    on_cpu, named = list(execution.devices) == ["cpu"], name_caches(inputs, settings, out)
    caches = {root: with_dtype(own, root, "float32" if on_cpu else None) for root, own in named.items()}
    surveyed = {root: with_dtype(own, root, "float32") for root, own in caches.items()}
    dataset, summaries = survey_all(inputs, surveyed, read)
    first = next(iter(caches.values()))
    dtype = first.dtype or ("bfloat16 from Ampere on, else float32" if first.backbone else "float32")
    setup = f"Each job runs on {'the CPU' if on_cpu else 'one GPU'} in {dtype}. Its log gives its kernels and memory."
    return caches, dataset, [replace(each, setups=[setup]) for each in summaries.values()]


def submit(
    inputs: Inputs,
    settings: Sequence[Settings],
    out: Path | None,
    execution: Execution,
    slurm: Slurm,
    cluster: str = "slurm",
) -> tuple[list[Any], Path]:
    """Check the inputs and fetch the weights here, since compute nodes may have no network. Gives jobs and logs."""
    try:
        import submitit
    except ImportError:
        raise EgocacheError("--slurm needs submitit: pip install submitit") from None
    if execution.shard != (0, 1) or len(execution.devices) > 1:
        raise EgocacheError("--slurm gives each job one share and one device, so leave out --shard and --devices")
    if min(slurm.jobs, slurm.minutes, slurm.cores, slurm.memory) < 1:
        raise EgocacheError("--jobs, --time, --cores and --memory must be at least 1")
    on_gpu = list(execution.devices) != ["cpu"]
    caches, dataset, (summary, *_) = survey_for_jobs(inputs, settings, out, execution)
    if not dataset.recordings:
        raise EgocacheError("; ".join(dataset.faults.values()))
    root, caches = summary.cache.resolve(), {path.resolve(): own for path, own in caches.items()}
    # Beside the cache, not in it: submitit's files are pickles and hold absolute paths.
    logs = root.with_name(f"{root.name}-slurm")
    try:
        executor = submitit.AutoExecutor(logs, cluster=cluster, slurm_max_num_timeout=MAX_TIMEOUTS)
    except RuntimeError:
        raise EgocacheError("--slurm: found no srun on the PATH, so this is not a SLURM login node") from None
    log.info(*summary.setups)
    check_detector(dataset, inputs, download=True)
    # These import torch, which the checks above don't need.
    from egocache.backbones.interface import open_weights
    from egocache.extraction.running import begin_caches

    if all(own.dtype or not own.backbone for own in caches.values()):
        begin_caches(dataset, caches)
    else:  # the first job begins it, in the dtype that suits its card
        for part in by_model(caches[root]):
            open_weights(part, [recording.picture for recording in dataset.recordings])
    optional = {"slurm_partition": slurm.partition, "slurm_account": slurm.account, "gpus_per_node": int(on_gpu)}
    executor.update_parameters(
        name="egocache",
        timeout_min=slurm.minutes,
        cpus_per_task=slurm.cores,
        mem_gb=slurm.memory,
        slurm_signal_delay_s=min(60, 15 * slurm.minutes),
        slurm_additional_parameters={"requeue": True},
        **{name: value for name, value in optional.items() if value},
    )
    count = min(slurm.jobs, len(dataset.recordings))
    devices = ["cuda" if on_gpu else "cpu"]
    shares = [SlurmTask(inputs, caches, replace(execution, shard=(i, count), devices=devices)) for i in range(count)]
    try:
        return executor.submit_array(shares), logs
    except submitit.core.utils.FailedJobError as error:
        raise EgocacheError(f"--slurm: the jobs were refused: {str(error).strip()}") from None
