"""Checks a model's folder from its config and its files' headers. No weight is read."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from egocache.backbones.choice import ModelSettings, release_of
from egocache.backbones.weights import hub
from egocache.backbones.weights.layout import Layout
from egocache.backbones.weights.lora import Adapter
from egocache.backbones.weights.tokenizer import tokenize
from egocache.errors import EgocacheError
from egocache.files.validation import entry, read_json, refusing
from egocache.terminal.wording import explain_path

INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
TENSORS = "model.safetensors"


class Headers(NamedTuple):
    sizes: Layout
    config: dict[str, Any]
    places: dict[str, tuple[Path, str]]  # each weight's file, and its key there
    stored_bytes: int  # of one weight


def width_and_depth(settings: ModelSettings) -> tuple[int, int]:
    """Of one model, whose local weights are checked on the way. The width is 0 if it must be tried to be known."""
    release = release_of(settings)
    if release.architecture.is_measured or settings.weights is None:
        return release.sizes.width, release.sizes.depth
    if not isinstance(release.sizes, Layout):
        encoder = resolve_name(release.architecture.opener)(settings)
        return encoder.width, encoder.depth
    folder = Path(settings.weights)
    sizes = read_headers(folder, type(release.sizes)).sizes
    if settings.adapter is not None:
        Adapter(Path(settings.adapter)).require_fit(sizes.text)
    tokenize(folder, settings.query)
    return sizes.width, sizes.depth


def read_headers(folder: Path, kind: type[Layout]) -> Headers:
    """Refuses a folder in which any key or shape is not the one that its config implies."""
    path = folder / CONFIG
    if not path.is_file():
        raise EgocacheError(f"{folder}: has no config.json, so it is not a checkpoint. {explain_path(folder)}")
    with refusing(f"{path}: is not a {kind.title} config that can be run"):
        config = kind.hub_config(read_json(path))
        for section in (config, config.get("thinker_config")):
            if isinstance(section, dict) and section.get("quantization_config"):
                method = entry(section, "quantization_config").get("quant_method", "an unnamed method")
                raise _quantised(path, str(method))
        sizes = kind.from_config(config)
    expected = sizes.shapes()
    places: dict[str, tuple[Path, str]] = {}
    owners = {key.partition(".")[0] for key in expected}
    for name in needed_shards(folder, sizes):
        shapes = hub.read_header(folder / name)
        if any(saved.endswith(".qweight") for saved in shapes):
            raise _quantised(folder / name, "GPTQ" if any(saved.endswith(".g_idx") for saved in shapes) else "AWQ")
        for saved, shape in shapes.items():
            key = sizes.hub_key(saved)
            if key.partition(".")[0] in owners and shape != expected.get(key):
                wanted = f"the shape {expected[key]}" if key in expected else "no such key"
                raise EgocacheError(f"{folder / name}: {saved} has the shape {shape}; config.json implies {wanted}")
            places[key] = folder / name, saved
    missing = [key for key in sizes.needed_shapes() if key not in places]
    if missing:
        raise EgocacheError(f"{folder}: lacks {len(missing)} of the model's weights, first {missing[0]}")
    a_projection = next(key for key in places if "q_proj" in key)
    return Headers(sizes, config, places, hub.item_bytes(*places[a_projection]))


def _quantised(path: Path, method: str) -> EgocacheError:
    return EgocacheError(
        f"{path}: these weights are quantised with {method.upper()}, and egocache runs only unquantised ones. "
        "Leave out --weights to download the original checkpoint"
    )


def needed_shards(folder: Path, sizes: Layout) -> list[str]:
    if not (folder / INDEX).is_file():
        return [TENSORS]
    with refusing(f"{folder / INDEX}: is not a safetensors index"):
        weight_map = entry(read_json(folder / INDEX), "weight_map", dict[str, str])
    needed = sizes.needed_shapes()
    return sorted({name for key, name in weight_map.items() if sizes.hub_key(key) in needed})
