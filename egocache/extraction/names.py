"""What a cache's folder is called, both by `extract` and in a study."""

import re
from collections.abc import Collection
from pathlib import Path

from egocache.backbones.choice import model_of
from egocache.channels import Channel, as_typed
from egocache.files.hashes import hash_bytes
from egocache.own_code.loading import load_code, names_code
from egocache.settings import NAMED, Settings, by_model, cache_suffix


def cache_name(
    dataset: str,
    settings: Settings,
    fields: Collection[str] = tuple(NAMED),
    *,
    boxes: str | None = None,
    channel: Channel = None,
    hashed: bool = False,
) -> str:
    """A name such as "easycom-qwen3b-context-4". `fields` are the settings that it may mention.

    With `hashed`, a function or an `hf:` model is followed by a short hash, so that no two of them share a folder.
    """
    label = _hashed_label if hashed else _short_label
    words = [dataset, *map(label, by_model(settings))]
    if settings.labels_only:
        words.append("labels")
    elif len(words) == 1:  # there is no model
        words += settings.streams
    if settings.adapter is not None:
        from egocache.backbones.weights.lora import Adapter  # it imports PyTorch, which the labels must not need

        words.append(Adapter(Path(settings.adapter)).name)
    name = "-".join(words) + cache_suffix(settings, fields)
    if channel:
        name += f"-channel-{as_typed(channel).replace(',', '-')}"
    return f"{name}-boxes-{boxes}" if boxes else name


def _short_label(settings: Settings) -> str:
    """Of "mine.py:loudness" or "hf:facebook/dinov2-small", the last part is enough."""
    model = model_of(settings).replace(":layer=", "-layer")
    return re.split("[:/]", model)[-1]


def _hashed_label(settings: Settings) -> str:
    """Edited source gets another folder, so its old features are never read."""
    model = settings.backbone or settings.audio_encoder or settings.visual_encoder
    if names_code(model):
        code = load_code(model)
        return f"{code.name.rpartition(':')[2]}-{code.sha256[:8]}"
    text = str(model)
    if ":" not in text:
        return text
    short_hash = hash_bytes(text.encode(errors="replace"))[:8]
    return "-".join([*re.findall(r"\w+", text)[-4:], short_hash])
