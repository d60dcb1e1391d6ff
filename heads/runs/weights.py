"""A run's stored heads."""

from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from egocache import EgocacheError
from heads.models import build_head
from heads.models.parts import Head
from heads.runs import folder
from heads.runs.folder import Run, record_of


def require_heads(run: Run) -> None:
    if record_of(run).get("evaluation"):
        raise EgocacheError(f"{run.path}: is itself an evaluation and has no heads; give the run that was fitted")
    if run.settings.folds:
        raise EgocacheError(f"{run.path}: has only a head for each fold; fit without --folds to score other data")


def choose_seed(run: Run, seed: int | None) -> int:
    require_heads(run)
    if seed not in (None, *run.settings.seeds):
        raise EgocacheError(f"--seed {seed}: {run.path} has only {', '.join(map(str, run.settings.seeds))}")
    return run.settings.seeds[0] if seed is None else seed


def head_bytes(run: Run, seed: int) -> bytes:
    return folder.read_file(run, folder.seed_folder(run.path, seed) / folder.HEAD_FILE)


def load_head(run: Run, seed: int, shapes: Mapping[str, tuple[int, ...]], data: bytes | None = None) -> Head:
    """`data` is its `head_bytes`, where the caller has them already."""
    with torch.device("meta"):
        head = build_head(run.settings, shapes)
    path = folder.seed_folder(run.path, seed) / folder.HEAD_FILE
    try:
        tensors = load(data or head_bytes(run, seed))
    except SafetensorError:
        raise EgocacheError(f"{path}: is missing or damaged") from None
    stored, needed = ({key: (x.shape, x.dtype) for key, x in each.items()} for each in (tensors, head.state_dict()))
    if stored != needed:
        raise EgocacheError(f"{path}: its weights don't fit the head that {folder.RUN_FILE} describes")
    head.load_state_dict(tensors, assign=True)
    return head.eval()
