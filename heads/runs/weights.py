"""Loads the trained heads that a run stores, and checks that other features suit them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from egocache import EgocacheError, Stream, can_pool
from heads.batches.vectors import Shapes
from heads.devices import device_name
from heads.models.own_code import load_head_class, require_code
from heads.models.parts import FusionHead
from heads.models.responses import agree
from heads.models.state import rebuild
from heads.models.trial import Trial
from heads.notices import log
from heads.runs import folder
from heads.runs.folder import RunFolder
from heads.runs.record import Record
from heads.settings import Settings

# These describe the recordings and not the encoder, so datasets may differ in them.
RECORDING_SETTINGS = {"channel", "boxes", "tracker"}

AnyRun = TypeVar("AnyRun", bound=RunFolder)


def require_heads(run: RunFolder) -> None:
    if run.settings.row.outside:
        raise EgocacheError(f"{run.path}: holds another program's predictions, and has no head to run")
    if run.record.evaluation:
        raise EgocacheError(f"{run.path}: is itself an evaluation and has no heads; give the run that was fitted")
    if run.settings.folds:
        raise EgocacheError(f"{run.path}: has only a head for each fold; fit without --folds to score other data")


def with_code(run: AnyRun, fusion: object) -> AnyRun:
    """The run, ready to load its heads. For a user's head, `fusion` names its unchanged code."""
    require_heads(run)
    if fusion is None:
        require_code(run.settings, run.path)
        return run
    if not run.settings.row.source:
        raise EgocacheError(
            f"--fusion is for a run of your own head, and {run.path} has the built-in {run.settings.fusion}"
        )
    code = load_head_class(fusion)
    if not run.record.behaviour:
        log.warning(
            f"{run.path} is from an earlier release, which didn't record what its head returns, so {code.name} is "
            "taken for that head without a check. Fit again to have it checked"
        )
    elif code.sha256 != run.settings.row.source:
        raise _other_code(run, code.name, "its source differs")
    return replace(run, settings=run.settings.with_row(code=code))


def _other_code(run: RunFolder, name: str, cause: str) -> EgocacheError:
    return EgocacheError(
        f"--fusion {name}: is not the code that {run.path} was trained with, or it has changed since: {cause}. Give "
        f"{run.settings.fusion} and all that it uses as they were then, or fit again"
    )


def choose_seed(run: RunFolder, seed: int | None) -> int:
    require_heads(run)
    seeds = run.settings.seeds
    if seed is None:
        return seeds[0]
    if seed not in seeds:
        raise EgocacheError(f"--seed {seed}: {run.path} has only {', '.join(map(str, seeds))}")
    return seed


def head_bytes(run: RunFolder, seed: int) -> bytes:
    return folder.read_file(run, folder.seed_folder(run.path, seed) / folder.HEAD_FILE)


def load_head(run: RunFolder, seed: int, shapes: Shapes, device: torch.device) -> FusionHead:
    path = folder.seed_folder(run.path, seed) / folder.HEAD_FILE
    try:
        tensors = load(head_bytes(run, seed))
    except SafetensorError:
        raise EgocacheError(f"{path}: is missing or damaged") from None
    head = rebuild(run.settings, shapes, seed, tensors, device)
    code = run.settings.row.code
    if head is None and code:
        raise _other_code(run, code.name, f"the weights in {path} don't fit it")
    if head is None:
        raise EgocacheError(f"{path}: its weights don't fit the head that {folder.RUN_FILE} describes")
    if code:
        _require_same_logits(run, head, seed, code.name, device)
    return head


def trained_module(run: RunFolder, seed: int | None, fusion: object) -> torch.nn.Module:
    run = with_code(run, fusion)
    return load_head(run, choose_seed(run, seed), run.record.shapes, torch.device("cpu")).stored


def trial_for(settings: Settings, record: Record, device: torch.device) -> Trial:
    """The checks of a user's head, on made-up inputs of the run's shapes."""
    return Trial(settings, record.shapes, record.stream_settings, device)


def _require_same_logits(run: RunFolder, head: FusionHead, seed: int, name: str, device: torch.device) -> None:
    trial = trial_for(run.settings, run.record, device)
    stored = run.record.behaviour
    if stored:
        same_device = stored["device"] == device_name(device)
        if not agree(stored["trained"][str(seed)], trial.response(head), same_device):
            raise _other_code(run, name, "it gives other logits for the batch that the run stores")
    trial.require_rows_apart(head)  # live use gives one row at a time, which could show nothing


def require_same_streams(run: RunFolder, streams: Mapping[str, Stream], cache: object, quietly: bool = False) -> None:
    """Refuse features that don't mean what those of the run's training did.

    With `quietly`, the features were just made from code that the user named, and any notice has
    been given.
    """
    for name, stream in streams.items():
        if name in run.record.streams:
            _require_same_stream(run, name, stream, cache, quietly)
        elif not can_pool(streams):
            # Only jitter reads more than the run did: it pools people from the visual tokens again.
            raise EgocacheError(f"{cache}: its people stream was not made from its visual stream, as jitter needs")


def _require_same_stream(run: RunFolder, name: str, stream: Stream, cache: object, quietly: bool) -> None:
    differences = run.record.stream_differences(name, stream)
    causes = "; ".join(differences.values())
    trained_on = run.record.stream(name)
    allowed = set(RECORDING_SETTINGS)
    if quietly or (trained_on and trained_on.backbone == stream.backbone):
        allowed.add("unrecorded")
    if differences.keys() - allowed:
        raise EgocacheError(f"{cache}: its {name} stream is not the one that {run.path} was trained on: {causes}")
    if differences and not quietly:
        log.warning(f"the {name} stream has the same encoder, but {causes}")
