"""The file in which a tuning keeps its progress until its run is written."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from egocache import EgocacheError
from egocache.errors import TakenError
from egocache.files.writing import write_atomically


@dataclass(frozen=True)
class TuningCheckpoint:
    path: Path
    tuning: Mapping[str, Any]  # the tuning's settings and starting point, as run.json holds them

    @classmethod
    def beside(cls, run: Path, tuning: Mapping[str, Any]) -> "TuningCheckpoint":
        run = run.resolve()
        return cls(run.with_name(f"{run.name}.checkpoint"), tuning)

    def is_ours(self) -> bool | None:
        """Whether the file was saved by this same tuning. None if it is absent or damaged."""
        try:
            with safe_open(self.path, "np") as file:
                notes = file.metadata() or {}
                return notes.get("identity") == json.dumps(self.tuning)
        except (OSError, SafetensorError):
            return None

    def require_ours(self) -> None:
        if self.is_ours() is False:
            raise TakenError(f"{self.path}: belongs to a tuning with other settings", "delete it")

    def save(self, state: Sequence[Tensor], losses: Sequence[float]) -> None:
        tensors = {str(number): tensor.detach() for number, tensor in enumerate(state)}
        notes = {"identity": json.dumps(self.tuning), "losses": json.dumps(losses)}
        write_atomically(self.path, save(tensors, notes))

    def restore(self, state: Sequence[Tensor]) -> list[float]:
        """Fill the tensors in place and give the losses so far."""
        self.require_ours()
        try:
            with safe_open(self.path, "pt") as file:
                for number, tensor in enumerate(state):
                    tensor.detach().copy_(file.get_tensor(str(number)))
                notes = file.metadata() or {}
                return msgspec.json.decode(notes.get("losses", ""), type=list[float])
        except (SafetensorError, msgspec.DecodeError):
            raise EgocacheError(f"{self.path}: is damaged; delete it to start again") from None
