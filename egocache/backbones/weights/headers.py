"""Checks a model's folder from its config and its files' headers. No weight is read, so this needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from egocache.backbones.encoder_sizes import EncoderSizes
from egocache.backbones.weights import hub
from egocache.backbones.weights.layout import Layout
from egocache.backbones.weights.lora import Adapter
from egocache.backbones.weights.tokenizer import tokenize
from egocache.errors import EgocacheError
from egocache.files.validation import entry, read_json, refusing
from egocache.settings import Settings, release_of
from egocache.terminal.wording import explain_path

INDEX = "model.safetensors.index.json"
ENCODER_FILES = CONFIG, PROCESSOR, TENSORS = "config.json", "preprocessor_config.json", "model.safetensors"


class Headers(NamedTuple):
    sizes: Layout
    config: dict[str, Any]
    places: dict[str, tuple[Path, str]]  # each weight's file, and its key there
    stored_bytes: int  # of one weight


def width_and_depth(settings: Settings) -> tuple[int, int]:
    """Of one model, whose local weights are checked on the way. The width is 0 if it must be tried to be known."""
    sizes = release_of(settings).sizes
    if not sizes.width or settings.weights is None:
        return sizes.width, sizes.depth
    folder = Path(settings.weights)
    if isinstance(sizes, EncoderSizes):
        return read_encoder_headers(folder, sizes)[0], sizes.depth
    sizes = read_headers(folder, type(sizes)).sizes
    if settings.adapter is not None:
        Adapter(Path(settings.adapter)).require_fit(sizes.text)
    tokenize(folder, settings.query)
    return sizes.width, sizes.depth


def read_encoder_headers(folder: Path, sizes: EncoderSizes) -> tuple[int, dict[str, Any], list[str]]:
    """A local encoder's width, the settings of its model and its processor, and the keys of its weights."""
    config: dict[str, Any] = {}
    for path in (folder / PROCESSOR, folder / CONFIG):
        with refusing(f"{path}: is missing or damaged (a checkpoint has {', '.join(ENCODER_FILES)})"):
            config |= read_json(path)
    if (found := config.get("model_type")) != sizes.kind:
        raise EgocacheError(f"{folder}: holds a model of the type {found!r}, and not {sizes.kind!r}")
    with refusing(f"{folder / CONFIG}: doesn't give the model's sizes"):
        width = sizes.width_in(config) if sizes.width_in else sizes.width
    return width, config, list(hub.read_header(folder / TENSORS))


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
            if (key := sizes.hub_key(saved)).partition(".")[0] in owners and shape != expected.get(key):
                wanted = f"the shape {expected[key]}" if key in expected else "no such key"
                raise EgocacheError(f"{folder / name}: {saved} has the shape {shape}; config.json implies {wanted}")
            places[key] = folder / name, saved
    if missing := [key for key in sizes.needed_shapes() if key not in places]:
        raise EgocacheError(f"{folder}: lacks {len(missing)} of the model's weights, first {missing[0]}")
    return Headers(sizes, config, places, hub.item_bytes(*next(places[key] for key in places if "q_proj" in key)))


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
