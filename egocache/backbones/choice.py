"""Finding a model's row: from the user's settings, or from a stream that the model made."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from egocache.backbones import AUDIO_ENCODERS, BACKBONES, RELEASES, VISUAL_ENCODERS
from egocache.backbones.custom_rows import CUSTOM_ROWS
from egocache.backbones.rows import Architecture, Release
from egocache.errors import EgocacheError
from egocache.store.format import Stream

# The fields of `Settings` that name a model, and the table of each.
MODEL_FIELDS = {
    "backbone": BACKBONES,
    "audio_encoder": AUDIO_ENCODERS,
    "visual_encoder": VISUAL_ENCODERS,
}
# The field that names a stream's encoder.
ENCODER_OF = {"audio": "audio_encoder", "visual": "visual_encoder", "people": "visual_encoder"}


class ModelSettings(Protocol):
    """The part of `Settings` that opening a model depends on."""

    @property
    def backbone(self) -> str | None: ...
    @property
    def audio_encoder(self) -> Any: ...
    @property
    def visual_encoder(self) -> Any: ...
    @property
    def weights(self) -> str | Path | None: ...
    @property
    def adapter(self) -> str | Path | None: ...
    @property
    def streams(self) -> Sequence[str]: ...
    @property
    def query(self) -> str: ...
    @property
    def audio_window(self) -> float: ...
    @property
    def channels(self) -> int: ...


def flag_of(field: str) -> str:
    """The command line's option for a field of `Settings`."""
    return "--" + field.replace("_", "-")


def release_named(field: str, choice: Any) -> Release:
    """The row for what one field of `Settings` names."""
    for row in CUSTOM_ROWS[field]:
        if row.is_named_by(choice):
            return row.release(choice)
    names = list(MODEL_FIELDS[field])
    if choice not in names:
        forms = [row.form for row in CUSTOM_ROWS[field]]
        raise EgocacheError(f"{flag_of(field)} {choice}: choose from {', '.join(names + forms)}")
    return RELEASES[choice]


def chosen_models(settings: ModelSettings) -> dict[str, Any]:
    """The models that the settings name, by field, with the backbone first."""
    choices = {field: getattr(settings, field) for field in MODEL_FIELDS}
    return {field: choice for field, choice in choices.items() if choice is not None}


def release_of(settings: ModelSettings) -> Release:
    """The row of the first model that the settings name."""
    field, choice = next(iter(chosen_models(settings).items()))
    return release_named(field, choice)


def model_of(settings: ModelSettings) -> str:
    """The name of the first model that the settings name."""
    return name_of(next(iter(chosen_models(settings).values())))


def name_of(choice: Any) -> str:
    """What messages and caches call a model."""
    for rows in CUSTOM_ROWS.values():
        for row in rows:
            if row.is_named_by(choice):
                return row.label(choice)
    return str(choice)


def architecture_of(stream: Stream) -> Architecture:
    """The row of the model that made a stream."""
    return stored_architecture(stream.name, stream.backbone, stream.settings)


def stored_architecture(stream: str, model: str, settings: Mapping[str, Any]) -> Architecture:
    """The same, from a stream's name, its model's name and its settings."""
    for row in CUSTOM_ROWS[ENCODER_OF.get(stream, "backbone")]:
        if row.name == settings.get("encoder"):
            return row
    if model not in RELEASES:
        raise EgocacheError(f"the {stream} stream is of {model!r}, which this egocache lacks; upgrade it")
    return RELEASES[model].architecture
