"""Loads the trained heads that a run stores, and checks that other features suit them."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from egocache import EgocacheError, Stream
from heads.batches.vectors import Shapes
from heads.devices import device_name
from heads.models.own_code import load_head_class, require_code
from heads.models.parts import FusionHead
from heads.models.responses import agree
from heads.models.state import rebuild
from heads.models.trial import Trial
from heads.notices import log
from heads.runs import folder
from heads.runs.folder import record_of
from heads.runs.run import Run
from heads.runs.streams import stream_differences, stream_in

# These describe the recordings and not the encoder, so datasets may differ in them.
RECORDING_SETTINGS = {"channel", "boxes", "tracker"}
TOKEN_SETTINGS = {"weights", "code", "layer", "frame_tokens", "dtype", "behaviour", "unrecorded"}


def require_heads(run: Run) -> None:
    if run.settings.row.outside:
        raise EgocacheError(f"{run.path}: holds another program's predictions, and has no head to run")
    if record_of(run).get("evaluation"):
        raise EgocacheError(f"{run.path}: is itself an evaluation and has no heads; give the run that was fitted")
    if run.settings.folds:
        raise EgocacheError(f"{run.path}: has only a head for each fold; fit without --folds to score other data")


def with_code(run: Run, fusion: object) -> Run:
    """The run, ready to load its heads. If they are a user's, `fusion` names their code, which must be unchanged."""
    require_heads(run)
    if fusion is None:
        require_code(run.settings, run.path)
        return run
    if not run.settings.row.source:
        raise EgocacheError(
            f"--fusion is for a run of your own head, and {run.path} has the built-in {run.settings.fusion}"
        )
    code = load_head_class(fusion)
    if not record_of(run).get("behaviour"):
        log.warning(
            f"{run.path} is from an earlier release, which didn't record what its head returns, so {code.name} is "
            "taken for that head without a check. Fit again to have it checked"
        )
    elif code.sha256 != run.settings.row.source:
        raise _other_code(run, code.name, "its source differs")
    return replace(run, settings=run.settings.with_row(code=code))


def _other_code(run: Run, name: str, cause: str) -> EgocacheError:
    return EgocacheError(
        f"--fusion {name}: is not the code that {run.path} was trained with, or it has changed since: {cause}. Give "
        f"{run.settings.fusion} and all that it uses as they were then, or fit again"
    )


def choose_seed(run: Run, seed: int | None) -> int:
    require_heads(run)
    if seed not in (None, *run.settings.seeds):
        raise EgocacheError(f"--seed {seed}: {run.path} has only {', '.join(map(str, run.settings.seeds))}")
    return run.settings.seeds[0] if seed is None else seed


def head_bytes(run: Run, seed: int) -> bytes:
    return folder.read_file(run, folder.seed_folder(run.path, seed) / folder.HEAD_FILE)


def shapes_of(run: Run) -> Shapes:
    return {array: tuple(shape) for array, shape in record_of(run)["shapes"].items()}


def load_head(run: Run, seed: int, shapes: Shapes, device: torch.device) -> FusionHead:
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
        trial = Trial(run.settings, record_of(run), device)
        if stored := record_of(run).get("behaviour"):
            same_device = stored["device"] == device_name(device)
            if not agree(stored["trained"][str(seed)], trial.response(head), same_device):
                raise _other_code(run, code.name, "it gives other logits for the batch that the run stores")
        trial.require_rows_apart(head)  # live use gives one row at a time, which could show nothing
    return head


def require_same_streams(run: Run, streams: Mapping[str, Stream], cache: object, quietly: bool = False) -> None:
    """Refuse features that don't mean what those of the run's training did.

    With `quietly`, the features were just made from code that the user named, and any notice has been given.
    """
    for name, stream in streams.items():
        if name not in run.streams:
            # Only the jitter counterfactual reads more than the run did: it pools people from the visual tokens again.
            if streams["people"].differences(stream).keys() & TOKEN_SETTINGS:
                raise EgocacheError(f"{cache}: its people stream was not made from its visual stream, as jitter needs")
            continue
        differences = stream_differences(record_of(run), name, stream)
        then = stream_in(record_of(run), name)
        is_named_alike = quietly or (then is not None and then.backbone == stream.backbone)
        if differences.keys() - RECORDING_SETTINGS - ({"unrecorded"} if is_named_alike else set()):
            cause = "; ".join(differences.values())
            raise EgocacheError(f"{cache}: its {name} stream is not the one that {run.path} was trained on: {cause}")
        if differences and not quietly:
            log.warning(f"the {name} stream has the same encoder, but {'; '.join(differences.values())}")
