"""Everything that the short audit's verdict depends on. A pass is remembered under all of it."""

import hashlib
from collections.abc import Collection, Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

import egocache
from egocache.backbones.interface import Picture, Weights
from egocache.backbones.transformer.ops import Ops
from egocache.devices import device_name
from egocache.settings import Settings, frame_size_of, model_of

SOURCE, IMPORTED_AT = Path(__file__).parents[1], egocache._imported_at
LIBRARIES = ("torch", "transformers", "triton", "numpy", "scipy", "tokenizers", "torchvision", "pillow")
# The audit runs in float32 whatever the dtype, and weights and adapters count by their content.
EXERCISED_SETTINGS = ("refresh", "context", "layers", "frame_tokens", "query")
# The reference reads configs, vocabularies and chat templates, which the hash of the weights leaves out.
REFERENCE_FILES = (".json", ".txt", ".jinja")


def audit_conditions(
    checkpoint: Weights, ops: Ops, settings: Settings, pictures: Collection[Picture | None]
) -> dict[str, Any] | None:
    """None where they can't be told, so that no pass is looked for or remembered."""
    try:
        sources = list(SOURCE.rglob("*.py"))
        # After an edit, the code on disk is not the code that runs.
        if not sources or any(path.stat().st_ctime_ns > IMPORTED_AT for path in sources):
            return None
        files = {"source": _hashes(SOURCE, sources)}
        if folder := checkpoint.folder:
            files["reference"] = _hashes(folder, (path for path in folder.iterdir() if path.suffix in REFERENCE_FILES))
    except OSError:
        return None
    return files | {
        "model": model_of(settings),
        "streams": checkpoint.identities(settings.streams),
        "settings": {name: getattr(settings, name) for name in EXERCISED_SETTINGS},
        "pictures": sorted(set(map(str, pictures))),
        "frames": next(filter(None, (frame_size_of(settings, each) for each in pictures)), None),  # of the noise
        "device": [device_name(ops.device), torch.backends.cpu.get_cpu_capability(), torch.version.cuda],
        "kernels": ops.name,
        "libraries": {name: _version(name) for name in LIBRARIES},
    }


def _hashes(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def _version(library: str) -> str | None:
    """Read without importing it, since importing transformers is a good part of what the audit costs."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None
