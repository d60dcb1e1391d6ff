"""Loads the trained heads that a run stores, and checks that other features suit them."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch.nn.parameter import is_lazy

from egocache import EgocacheError, Stream, load_code
from heads.batches.vectors import Shapes
from heads.devices import seeded
from heads.models.own_code import require_code
from heads.models.parts import FusionHead
from heads.runs import folder
from heads.runs.folder import Run, record_of
from heads.wording import changes, log

# These describe the recordings and not the encoder, so datasets may differ in them.
RECORDING_SETTINGS = {"channel", "boxes", "tracker"}
TOKEN_SETTINGS = ("weights", "code", "layer", "frame_tokens", "dtype")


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
    code = load_code(fusion)
    if code.sha256 != run.settings.row.source:
        raise EgocacheError(
            f"--fusion {code.name}: is not the code that {run.path} was trained with, or it has changed "
            f"since. Give {run.settings.fusion} as it was then, or fit again"
        )
    return replace(run, settings=run.settings.with_row(code=code))


def choose_seed(run: Run, seed: int | None) -> int:
    require_heads(run)
    if seed not in (None, *run.settings.seeds):
        raise EgocacheError(f"--seed {seed}: {run.path} has only {', '.join(map(str, run.settings.seeds))}")
    return run.settings.seeds[0] if seed is None else seed


def head_bytes(run: Run, seed: int) -> bytes:
    return folder.read_file(run, folder.seed_folder(run.path, seed) / folder.HEAD_FILE)


def as_bytes(head: FusionHead) -> bytes:
    """Each tensor is copied, because safetensors refuses tied weights."""
    state = head.cpu().stored.state_dict()
    if odd := [key for key in state if not isinstance(state[key], torch.Tensor)]:
        raise EgocacheError(f"{head.settings.fusion}: a run stores only tensors, and {odd[0]} is not one")
    return save({key: tensor.clone().contiguous() for key, tensor in state.items()})


def shapes_of(run: Run) -> Shapes:
    return {array: tuple(shape) for array, shape in record_of(run)["shapes"].items()}


def load_head(run: Run, seed: int, shapes: Shapes) -> FusionHead:
    # A user's head may hold tensors that its state leaves out, so it is really built, and from the same seed.
    is_own = bool(run.settings.row.source)
    with seeded(torch.device("cpu"), seed), nullcontext() if is_own else torch.device("meta"):
        head = run.settings.row.model(run.settings, shapes)
    path = folder.seed_folder(run.path, seed) / folder.HEAD_FILE
    try:
        tensors = load(head_bytes(run, seed))
    except SafetensorError:
        raise EgocacheError(f"{path}: is missing or damaged") from None
    needed = head.stored.state_dict(keep_vars=True)
    if tensors.keys() != needed.keys() or any(
        not is_lazy(own) and (own.shape, own.dtype) != (tensors[key].shape, tensors[key].dtype)
        for key, own in needed.items()
    ):
        raise EgocacheError(f"{path}: its weights don't fit the head that {folder.RUN_FILE} describes")
    head.stored.load_state_dict(tensors, assign=not is_own)
    return head.eval()


def require_same_streams(run: Run, streams: Mapping[str, Stream], cache: object, quietly: bool = False) -> None:
    """Refuse features that don't mean what those of the run's training did."""
    for name, stream in streams.items():
        if name not in run.streams:
            # Only the jitter counterfactual reads more than the run did: it pools people from the visual tokens again.
            if any(streams["people"].settings.get(key) != stream.settings.get(key) for key in TOKEN_SETTINGS):
                raise EgocacheError(f"{cache}: its people stream was not made from its visual stream, as jitter needs")
        elif stream.id != run.streams[name]:
            then = record_of(run).get("stream_settings", {}).get(name)
            changed = changes(then, stream.settings) if then else {}
            cause = "; ".join(changed.values()) or "its id differs"
            if not changed or changed.keys() - RECORDING_SETTINGS:
                raise EgocacheError(
                    f"{cache}: its {name} stream is not the one that {run.path} was trained on: {cause}"
                )
            if not quietly:
                log.warning(f"the {name} stream has the same encoder, but {cause}")
