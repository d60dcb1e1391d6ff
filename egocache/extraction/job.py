"""An extraction from start to end: check everything, and then run it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

from egocache.datasets import Inputs, read_dataset
from egocache.extraction.caches import (
    Out,
    check_folders,
    check_local_weights,
    name_caches,
    with_channel_count,
    with_dtype,
)
from egocache.extraction.command import with_commands
from egocache.extraction.labels_only import extract_labels
from egocache.extraction.signals import add_signals
from egocache.extraction.summary import Summary, summarise
from egocache.extraction.tracks import add_known_tracks
from egocache.features.detected import detect_tracks
from egocache.settings import Execution, Settings


@overload
def extract(
    inputs: Inputs, settings: Settings, out: Out = None, *, execution: Execution | None = None, dry_run: bool = False
) -> Summary: ...


@overload
def extract(
    inputs: Inputs,
    settings: Sequence[Settings],
    out: Out | Sequence[Out] = None,
    *,
    execution: Execution | None = None,
    dry_run: bool = False,
) -> list[Summary]: ...


def extract(
    inputs: Inputs, settings: Any, out: Any = None, *, execution: Execution | None = None, dry_run: bool = False
) -> Summary | list[Summary]:
    """Write the cache, or go on with it. A dry run checks the inputs and writes nothing.

    A list of settings gives a cache and a summary for each, and shares the work between them. `out` is then a list of
    folders, or the start of their names.

    A dry run loads and downloads no model either, except a function or an `hf:` model, which it tries on noise.
    A recording whose media is bad doesn't stop the others: look at `Summary.faults`.
    """
    if isinstance(settings, Settings):
        return extract(inputs, [settings], [out], execution=execution, dry_run=dry_run)[0]
    execution = execution or Execution()
    check_folders(settings, out)
    if any(given.labels_only for given in settings):
        return [extract_labels(inputs, settings, out, execution, dry_run)]
    return _extract_features(inputs, settings, out, execution, dry_run)


def _extract_features(
    inputs: Inputs, settings: Sequence[Settings], out: Out | Sequence[Out], execution: Execution, dry_run: bool
) -> list[Summary]:
    check_local_weights(settings)
    dataset = read_dataset(inputs)

    # These import PyTorch, which neither the labels nor a mistake in the inputs should wait for.
    from egocache.devices import default_dtype
    from egocache.extraction.passes import pass_numbers, plan_passes
    from egocache.extraction.running import announce, choose_devices_for, describe_setups, fill_caches, fill_signals
    from egocache.extraction.survey import survey_caches, warn_of_a_full_disk

    caches = with_channel_count(name_caches(inputs, settings, out), dataset)
    dataset, caches = add_signals(dataset, inputs, caches, execution.progress)
    devices = choose_devices_for(caches, execution)
    caches = with_dtype(caches, default_dtype(devices))
    dataset = add_known_tracks(dataset, inputs, list(caches))
    surveys = survey_caches(dataset, caches)
    warn_of_a_full_disk(surveys)
    passes = plan_passes(caches)
    setups = describe_setups(passes, devices, execution)

    if dataset.tracker and dataset.recordings and not dry_run:
        dataset = detect_tracks(dataset, inputs, execution)
        surveys = survey_caches(dataset, caches)  # the tracks change the sizes, and which rows are outdated
    summaries = [
        replace(summary, setups=setups[summary.cache], passes=pass_numbers(passes, summary.cache))
        for summary in summarise(dataset, surveys)
    ]
    if dry_run or not dataset.recordings:
        return summaries

    announce(setups)
    dataset = with_commands(dataset, inputs, caches)
    extracted, faults = fill_caches(dataset, passes, devices, execution)
    extracted, faults = fill_signals(dataset, caches, execution, extracted, faults)
    return [replace(summary, extracted=extracted[summary.cache], faults=faults) for summary in summaries]
