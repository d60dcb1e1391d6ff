"""The long audit: a cache's rows against stock transformers, and the fast path against a changed future."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from egocache import plan
from egocache.auditing.checks import Check, describe_failure, relative_error, worst_of_each
from egocache.auditing.contrast import RowPairs, check_contrast
from egocache.auditing.loading import load_model
from egocache.auditing.model import LAYER_LIMIT, check_model
from egocache.auditing.moments import AuditedCutoff, check_future, choose_moments
from egocache.auditing.signals import check_signals
from egocache.backbones.blame import raised_by_transformers
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Model, Past, Reference, Weights, open_weights
from egocache.datasets import Inputs
from egocache.devices import choose_devices, running_on
from egocache.errors import EgocacheError, log
from egocache.features.hearing import as_heard
from egocache.features.identity import require_same, settings_for
from egocache.features.origin import find_origin, require_same_media
from egocache.recordings import Dataset, Recording
from egocache.settings import EncoderChoice, Execution, Settings
from egocache.store.format import SIGNALS
from egocache.store.pooling import pool_people
from egocache.store.reader import Cache, open_cache
from egocache.terminal.progress import progress_bar

# float32's allows for float16 storage. The others are wide, so `contrast` judges the rows too.
ROW_LIMITS = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.15}
MAX_SAMPLES = 1000


def audit(
    cache: str | Path,
    inputs: Inputs,
    *,
    weights: str | Path | None = None,
    adapter: str | Path | None = None,
    audio_encoder: EncoderChoice = None,
    visual_encoder: EncoderChoice = None,
    samples: int = 6,
    execution: Execution | None = None,
) -> list[Check]:
    """Prove a cache on the media and weights that made it. The settings are the cache's own. Nothing is written."""
    execution = execution or Execution()
    if not 1 <= samples <= MAX_SAMPLES:
        raise EgocacheError(f"--samples {samples}: give a number from 1 to {MAX_SAMPLES}")
    device = choose_devices(execution.devices)[0]
    opened = open_cache(cache)
    if not opened.streams:
        raise EgocacheError(f"{opened.path}: holds only labels, and this needs features; `egocache verify` checks it")
    unfinished = opened.unfinished()
    if unfinished:
        raise EgocacheError(f"{opened.path}: is unfinished in {unfinished[0]}; run the same `egocache extract` again")
    of_models = {name: stream for name, stream in opened.streams.items() if name != SIGNALS}
    parts = settings_for(
        of_models, weights=weights, adapter=adapter, audio_encoder=audio_encoder, visual_encoder=visual_encoder
    )
    _, dataset = find_origin(inputs, opened)
    recordings = _choose_recordings(opened, dataset, samples)
    checks = check_signals(opened, replace(dataset, recordings=recordings)) if SIGNALS in opened.streams else []
    for settings in parts:
        checkpoint = open_weights(settings, [recording.picture for recording in recordings])
        require_same(opened.streams, settings, checkpoint, opened.path)
        moments = choose_moments(opened, recordings, settings, samples)
        try:
            with running_on(device, execution.gpu_memory):
                checks += _check_moments(moments, checkpoint, device, execution)
        except torch.OutOfMemoryError:
            raise EgocacheError(f"{device}: out of GPU memory; free the card, or give --device cpu") from None
        except Exception as error:
            if raised_by_transformers(error):
                raise EgocacheError(f"{describe_failure(error)}, so nothing is proved; try another version") from None
            raise
    return worst_of_each(checks)


def _check_moments(
    moments: list[AuditedCutoff], checkpoint: Weights, device: torch.device, execution: Execution
) -> list[Check]:
    settings = moments[0].settings
    pictures = [moment.recording.picture for moment in moments]
    with_progress = partial(progress_bar, unit="cutoffs", items=moments, shown=execution.progress)
    ops = checkpoint.choose_ops(device, getattr(torch, str(settings.dtype)), execution.plain)
    checks = list(check_model(checkpoint, ops, settings, pictures))
    with checkpoint.reference(device) as stock:
        expected = [
            _stock_rows(moment, stock, checkpoint.tokenize(settings.query)) for moment in with_progress("running stock")
        ]
    model, _ = load_model(checkpoint, settings, device, pictures, execution.plain, audit=False)
    for moment in with_progress("changing the future"):
        checks += check_future(moment, model)
    if ops.dtype != torch.float32:
        del model  # both need not fit at once
        model, _ = load_model(checkpoint, replace(settings, dtype="float32"), device, pictures, execution.plain, False)
    return [*checks, *_check_rows(with_progress("comparing rows"), expected, model, checkpoint.reference_name)]


def _choose_recordings(cache: Cache, dataset: Dataset, count: int) -> list[Recording]:
    known = [recording for recording in dataset.recordings if recording.id in cache.recordings]
    if not known:
        raise EgocacheError(f"{cache.path}: none of its recordings is among the given inputs")
    if len(known) < len(cache.recordings):
        log.warning(f"only {len(known)} of the cache's {len(cache.recordings)} recordings have their media here")
    known = [known[index] for index in np.random.default_rng(0).permutation(len(known))[:count]]
    for recording in known:
        require_same_media(cache, recording)
    return known


def _stock_rows(moment: AuditedCutoff, stock: Reference, query: Sequence[int]) -> dict[str, torch.Tensor]:
    """The cutoff's row of each stored array, from files that are cut off there."""
    settings = moment.settings
    recording = moment.cut_off()
    blocks = moment.decode(recording)
    skipped = blocks[0].index * plan.BLOCK_STEPS
    cutoff = moment.cutoff - skipped
    samples = np.concatenate([block.samples for block in blocks])[: cutoff * plan.STEP_SAMPLES]
    earlier = samples[:0] if blocks[0].earlier is None else blocks[0].earlier
    frames = None
    if blocks[0].frames is not None:
        frames = np.concatenate([np.asarray(block.frames) for block in blocks])
    slots = np.array(plan.recent_slots(cutoff))
    valid = np.concatenate([block.frame_valid for block in blocks])[slots] & (slots >= 0)

    rows: dict[str, Any] = {}
    if "global" in settings.streams:
        window = settings.context, settings.refresh, settings.layers
        (mixed,) = as_heard(samples, settings)
        past = Past(skipped, *as_heard(earlier, settings))
        rows["global"] = stock.at_cutoff(mixed, frames, cutoff, *window, query, past)
    if "audio" in settings.streams:
        heard = np.concatenate([block.real_audio for block in blocks])[:cutoff][-plan.STEPS_PER_SECOND :].any()
        sounds = as_heard(np.concatenate([earlier, samples]), settings)
        vectors = [_stock_audio(stock, sound, moment.cutoff, settings) for sound in sounds]
        rows["audio"] = torch.cat(vectors) * bool(heard)
    if frames is not None and {"visual", "people"} & set(settings.streams):
        tokens = np.stack([stock.visual(frames[slot]) for slot in slots])
        if "visual" in settings.streams:
            rows["visual"] = tokens[1] * valid[1]
        if "people" in settings.streams:
            pooled = pool_people(recording, range(moment.cutoff, moment.cutoff + 1), tokens, valid, tokens.shape[-1])
            rows |= {name: pooled[name][0] for name in ("pooled", "person")}
    return {array: torch.as_tensor(row) for array, row in rows.items() if array in moment.stored.arrays}


def _stock_audio(stock: Reference, sound: np.ndarray, cutoff: int, settings: Settings) -> torch.Tensor:
    """The row for a sound that ends at the cutoff, and holds all that the model hears."""
    if release_of(settings).architecture.has_state:
        return stock.audio_from_start(sound)[-1].cpu()
    length = round(settings.audio_window * plan.SAMPLE_RATE)
    window = sound[-length:]
    return stock.audio(window, Past(cutoff - len(window) // plan.STEP_SAMPLES, sound[:-length]))


def _check_rows(
    moments: Iterable[AuditedCutoff], by_stock: list[dict[str, torch.Tensor]], exact: Model, against: str
) -> Iterator[Check]:
    """Stock gives one row a pass. The float32 model, held to it there, gives the true rows of the whole block."""
    stretches: dict[tuple[str, str], list[RowPairs]] = defaultdict(list)
    for moment, expected in zip(moments, by_stock, strict=True):
        dtype = str(moment.settings.dtype)
        where = str(moment)
        computed = moment.extract(exact, moment.recording, moment.decode(moment.recording))
        for array, row in expected.items():
            first, true = computed[array]
            stored = moment.stored.read(array, first, first + len(true)).astype("f4")
            at = moment.row(array) - first
            stored_error = relative_error(torch.from_numpy(stored[at]), row)
            yield Check(f"stored {array} against {against}", stored_error, ROW_LIMITS[dtype], where)
            fresh_error = relative_error(torch.from_numpy(true[at]), row)
            title = f"rows made again in float32 against {against}"
            yield Check(title, fresh_error, LAYER_LIMIT, f"{array} in {where}")
            if stored.shape == true.shape:  # or the first of those checks has failed
                stretch = RowPairs(stored.reshape(len(true), -1), true.reshape(len(true), -1), where)
                stretches[array, dtype].append(stretch)
    for (array, dtype), of_array in stretches.items():
        yield from check_contrast(array, of_array, dtype)
