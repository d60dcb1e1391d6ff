"""The text that names an encoder of the user's choice: `hf:NAME`, `hf:NAME@REVISION` or `hf:FOLDER`, and its layer."""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from egocache.errors import EgocacheError

PREFIX = "hf:"
REPOSITORY = r"(?:\w[\w.-]*/)?\w[\w.-]*"
PINNED = re.compile(f"{REPOSITORY}@[0-9a-f]{{40}}", re.ASCII)  # as a stream's `source` has it


class HubName(NamedTuple):
    place: str | Path  # a repository on huggingface.co, or a folder
    revision: str | None
    layer: int | None  # an index into `hidden_states`; None is the model's own output

    @classmethod
    def parse(cls, text: str) -> Self:
        place, marked, number = text.removeprefix(PREFIX).partition(":layer=")
        if marked and not re.fullmatch(r"-?[0-9]{1,4}", number):
            raise EgocacheError(f"{text}: the layer must be a whole number, as in {PREFIX}{place}:layer=6")
        layer = int(number) if marked else None
        folder = os.path.expanduser(place)  # noqa: PTH111
        if not PINNED.fullmatch(place) and os.path.isdir(folder):  # noqa: PTH112
            return cls(Path(folder).resolve(), None, layer)
        found = re.fullmatch(rf"({REPOSITORY})(?:@(\w[\w./-]*))?", place, re.ASCII)
        if not found:
            raise EgocacheError(
                f"{text}: is neither a folder nor the name of a model on the Hugging Face hub. "
                "Write hf:NAME, hf:NAME@REVISION or hf:FOLDER, and add :layer=N to choose a layer"
            )
        return cls(found[1], found[2], layer)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        layer = "" if self.layer is None else f":layer={self.layer}"
        return f"{PREFIX}{self.place}{revision}{layer}"

    @property
    def label(self) -> str:
        """What a cache calls the model. It holds no path, since a cache may be shared."""
        place = self.place.name if isinstance(self.place, Path) else self.place
        return str(HubName(place, None, self.layer))


def names_hub_model(value: object) -> bool:
    return isinstance(value, str) and value.startswith(PREFIX)
