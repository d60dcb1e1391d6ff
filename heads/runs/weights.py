"""Loads the trained heads that a run stores, and checks that other features suit them."""

from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from egocache import EgocacheError, Stream
from heads.batches.vectors import Shapes
from heads.models.parts import Head
from heads.runs import folder
from heads.runs.folder import Run, record_of
from heads.wording import changes, log

RECORDING_SETTINGS = {"channel", "boxes"}  # these describe the recordings and not the encoder, so datasets may differ
TOKEN_SETTINGS = ("weights", "frame_tokens", "dtype")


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


def load_head(run: Run, seed: int, shapes: Shapes) -> Head:
    with torch.device("meta"):
        head = run.settings.row.model(run.settings, shapes)
    path = folder.seed_folder(run.path, seed) / folder.HEAD_FILE
    try:
        tensors = load(head_bytes(run, seed))
    except SafetensorError:
        raise EgocacheError(f"{path}: is missing or damaged") from None
    stored, needed = ({key: (x.shape, x.dtype) for key, x in each.items()} for each in (tensors, head.state_dict()))
    if stored != needed:
        raise EgocacheError(f"{path}: its weights don't fit the head that {folder.RUN_FILE} describes")
    head.load_state_dict(tensors, assign=True)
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


def count_seen(run: Run, use: str, identities: Mapping[str, Mapping[str, str]]) -> int:
    """How many of these recordings the run was "trained_on" or "calibrated_on". Format 1 knows them only by name."""
    record = record_of(run)
    if "recordings" not in record:
        return len(identities.keys() & record.get(use, ()))
    media = {record["recordings"][name]["media"] for name in record[use]}
    return sum(each["media"] in media for each in identities.values())
