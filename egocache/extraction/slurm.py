"""An extraction as a SLURM job array, a share of the recordings a job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from egocache.datasets import Inputs, read_dataset
from egocache.errors import EgocacheError, log
from egocache.extraction.caches import (
    Caches,
    check_folders,
    check_local_weights,
    name_caches,
    with_channel_count,
    with_dtype,
)
from egocache.extraction.job import extract
from egocache.extraction.signals import add_signals
from egocache.extraction.summary import Summary, summarise
from egocache.extraction.tracks import add_known_tracks
from egocache.features.detected import check_detector
from egocache.recordings import Dataset
from egocache.settings import Execution, Settings, by_model

# What imports PyTorch is imported only after the inputs are read, so that a mistake in them is reported at once.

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
    caches: Caches
    execution: Execution

    def __call__(self) -> list[Summary]:
        from egocache.devices import default_dtype, device_names

        default = default_dtype(device_names(self.execution.devices))
        caches = with_dtype(self.caches, default)
        try:
            summaries = self._extract(caches)
        except EgocacheError:
            # A job on another kind of card may have begun the cache while this one was hashing the weights.
            begun = with_dtype(self.caches, default)
            if begun == caches:
                raise
            summaries = self._extract(begun)
        faults = summaries[0].faults
        if faults:
            raise EgocacheError("; ".join(f"{name}: {cause}" for name, cause in faults.items()))
        return summaries

    def _extract(self, caches: Caches) -> list[Summary]:
        return extract(self.inputs, list(caches.values()), list(caches), execution=self.execution)

    def checkpoint(self) -> Any:
        """submitit calls this on pre-emption or timeout. The cache is the checkpoint, so the same call resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


@dataclass(frozen=True)
class JobsSurvey:
    caches: Caches
    dataset: Dataset
    summaries: list[Summary]


def survey_for_jobs(inputs: Inputs, settings: Sequence[Settings], out: Path | None, execution: Execution) -> JobsSurvey:
    """The login node doesn't know the jobs' cards, so the dtype stays open unless something else decides it."""
    check_folders(settings, out)
    check_local_weights(settings)
    dataset = read_dataset(inputs)
    from egocache.extraction.survey import survey_caches, warn_of_a_full_disk

    on_gpu = _on_gpu(execution)
    caches = with_channel_count(name_caches(inputs, settings, out), dataset)
    caches = with_dtype(caches, None if on_gpu else "float32")
    dataset, caches = add_signals(dataset, inputs, caches, execution.progress)
    dataset = add_known_tracks(dataset, inputs, list(caches))
    surveys = survey_caches(dataset, with_dtype(caches, "float32"))
    warn_of_a_full_disk(surveys)
    setup = _describe_setup(next(iter(caches.values())), on_gpu)
    summaries = [replace(summary, setups=[setup]) for summary in summarise(dataset, surveys)]
    return JobsSurvey(caches, dataset, summaries)


def _on_gpu(execution: Execution) -> bool:
    return list(execution.devices) != ["cpu"]


def _describe_setup(settings: Settings, on_gpu: bool) -> str:
    device = "one GPU" if on_gpu else "the CPU"
    default = "bfloat16 from Ampere on, float16 on older NVIDIA cards, else float32" if settings.backbone else "float32"
    return f"Each job runs on {device} in {settings.dtype or default}. Its log gives its kernels and memory."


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
    survey = survey_for_jobs(inputs, settings, out, execution)
    dataset = survey.dataset
    if not dataset.recordings:
        raise EgocacheError("; ".join(dataset.faults.values()))
    caches = {root.resolve(): survey.caches[root] for root in survey.caches}
    first = next(iter(caches))
    # Beside the cache, not in it: submitit's files are pickles and hold absolute paths.
    logs = first.with_name(f"{first.name}-slurm")
    try:
        executor = submitit.AutoExecutor(logs, cluster=cluster, slurm_max_num_timeout=MAX_TIMEOUTS)
    except RuntimeError:
        raise EgocacheError("--slurm: found no srun on the PATH, so this is not a SLURM login node") from None
    log.info(*survey.summaries[0].setups)
    check_detector(dataset, inputs, download=True)
    _fetch_weights(dataset, caches)

    on_gpu = _on_gpu(execution)
    executor.update_parameters(**_job_parameters(slurm, on_gpu))
    count = min(slurm.jobs, len(dataset.recordings))
    devices = ["cuda" if on_gpu else "cpu"]
    tasks = [
        SlurmTask(inputs, caches, replace(execution, shard=(share, count), devices=devices)) for share in range(count)
    ]
    try:
        return executor.submit_array(tasks), logs
    except submitit.core.utils.FailedJobError as error:
        raise EgocacheError(f"--slurm: the jobs were refused: {str(error).strip()}") from None


def _fetch_weights(dataset: Dataset, caches: Caches) -> None:
    """It begins the caches too, unless the first job has to choose the dtype that suits its card."""
    from egocache.backbones.interface import open_weights
    from egocache.extraction.passes import plan_passes
    from egocache.extraction.running import begin_caches

    if all(settings.dtype or not settings.backbone for settings in caches.values()):
        begin_caches(dataset, plan_passes(caches))
        return
    pictures = [recording.picture for recording in dataset.recordings]
    for part in by_model(next(iter(caches.values()))):
        open_weights(part, pictures)


def _job_parameters(slurm: Slurm, on_gpu: bool) -> dict[str, Any]:
    optional = {"slurm_partition": slurm.partition, "slurm_account": slurm.account, "gpus_per_node": int(on_gpu)}
    return {
        "name": "egocache",
        "timeout_min": slurm.minutes,
        "cpus_per_task": slurm.cores,
        "mem_gb": slurm.memory,
        "slurm_signal_delay_s": min(60, 15 * slurm.minutes),
        "slurm_additional_parameters": {"requeue": True},
        **{name: value for name, value in optional.items() if value},
    }
