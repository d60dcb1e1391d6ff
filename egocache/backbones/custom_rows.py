"""The rows for encoders that the user brings: a function, a class, or a model on the Hugging Face hub."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egocache.backbones.names import PINNED, HubName, names_hub_model
from egocache.backbones.rows import Architecture, EncoderSizes, Picture, Release
from egocache.errors import EgocacheError
from egocache.own_code.loading import Code, load_code, names_code
from egocache.store.format import Stream


class CustomRow(Architecture, ABC):
    """One row serves every encoder that is named in a certain way."""

    is_measured = True
    form: str  # how such an encoder is named, for messages

    @abstractmethod
    def is_named_by(self, choice: Any) -> bool: ...

    @abstractmethod
    def label(self, choice: Any) -> str:
        """What messages and caches call the encoder."""

    def release(self, choice: Any) -> Release:
        return Release(self, EncoderSizes())


class FunctionRow(CustomRow):
    has_weights = False
    has_stock = False
    form = "FILE.py:FUNCTION"

    def is_named_by(self, choice: Any) -> bool:
        return names_code(choice)

    def label(self, choice: Any) -> str:
        if isinstance(choice, Code):
            return choice.name
        return getattr(choice, "__name__", str(choice))

    def load(self, choice: Any) -> Code:
        return load_code(choice)

    def choice_for(self, stream: Stream, flag: str, given: Any, weights: str | Path | None) -> Code:
        """The stream's own text is never imported."""
        if not names_code(given):
            raise EgocacheError(
                f"the {stream.name} stream was made by the {self.name} {stream.backbone}. A cache or run never runs "
                f"code by itself, so give {flag} FILE:NAME for your copy of that {self.name}"
            )
        return self.load(given)


class ClassRow(FunctionRow):
    """Its name looks like a function's, so this row takes over only once the code has been loaded."""

    form = "FILE.py:CLASS"

    def is_named_by(self, choice: Any) -> bool:
        return isinstance(choice.value if isinstance(choice, Code) else choice, type)


class HubRow(CustomRow):
    form = "hf:NAME"

    def is_named_by(self, choice: Any) -> bool:
        return names_hub_model(choice)

    def label(self, choice: Any) -> str:
        return HubName.parse(choice).label

    def release(self, choice: Any) -> Release:
        named = HubName.parse(choice)
        return Release(self, EncoderSizes(), str(named.place), named.revision)

    def pin(self, choice: Any, weights: str | Path | None, begun: Iterable[Stream]) -> str:
        """A cache goes on at the commit that it was begun at, even if the model's branch has moved since."""
        from egocache.backbones.weights.hub import resolve_revision  # `--help` must not import FFmpeg

        named = HubName.parse(choice)
        if isinstance(named.place, Path) or weights is not None:
            return str(named)
        if not named.revision:
            for stream in begun:
                if stream.backbone == named.label and PINNED.fullmatch(stream.source):
                    return str(named._replace(revision=stream.source.partition("@")[2]))
        return str(named._replace(revision=resolve_revision(self.release(choice))))

    def choice_for(self, stream: Stream, flag: str, given: Any, weights: str | Path | None) -> str:
        """The stream's own text is never taken for a path."""
        layer = stream.settings.get("layer")
        is_pinned = PINNED.fullmatch(stream.source)
        if self.is_named_by(given):
            named = HubName.parse(given)
            repository, _, commit = stream.source.partition("@")
            if named.revision is None and named.place == repository and is_pinned:
                named = named._replace(revision=commit)
            if named.layer is None:
                named = named._replace(layer=layer)
            return str(named)
        if given is None and is_pinned:
            return str(HubName(stream.source, None, layer))
        if given is None and weights is not None and Path(weights).is_dir():
            return str(HubName(Path(weights).resolve(), None, layer))
        raise EgocacheError(
            f"the {stream.name} stream was made by {stream.backbone}, from {stream.source}, "
            f"so give {flag} hf:FOLDER or hf:NAME for it"
        )


def _full_size(picture: Picture, _frame_tokens: int) -> Picture:
    return picture


_FUNCTION = "egocache.backbones.function:Function"
# With an earshot, even the windows before the point of resuming hold their true sound.
_HEARING: dict[str, Any] = {"streams": ("audio",), "earshot": 1, "takes_window": True}
_SEEING: dict[str, Any] = {
    "streams": ("visual", "people"),
    "frame_size": _full_size,
    "fixed": ("frame_tokens",),
}
# By the field of `Settings` that names such an encoder.
CUSTOM_ROWS: dict[str, tuple[CustomRow, ...]] = {
    "backbone": (),
    "audio_encoder": (
        HubRow("hf", "egocache.backbones.hf_audio:HubAudio", **_HEARING),
        ClassRow("class", "egocache.backbones.own_class:OwnClass", ("audio",), has_state=True, takes_channels=True),
        FunctionRow("function", _FUNCTION, takes_channels=True, **_HEARING),
    ),
    "visual_encoder": (
        HubRow("hf", "egocache.backbones.hf:HubVisual", **_SEEING),
        FunctionRow("function", _FUNCTION, **_SEEING),
    ),
}
