"""Everything that the short audit's verdict depends on. A pass is remembered under all of it."""

from collections.abc import Collection
from typing import Any

import torch

from egocache.backbones.choice import model_of
from egocache.backbones.interface import Weights
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.ops import Ops
from egocache.devices import device_name
from egocache.files.remembered import hash_files, running_code
from egocache.settings import Settings, frame_size_of

# The audit runs in float32 whatever the dtype, and weights and adapters count by their content.
EXERCISED_SETTINGS = ("refresh", "context", "layers", "frame_tokens", "query", "audio_window", "channels")
# The reference reads configs, vocabularies and chat templates, which the hash of the weights leaves out.
REFERENCE_FILES = (".json", ".txt", ".jinja")


def audit_conditions(
    checkpoint: Weights, ops: Ops, settings: Settings, pictures: Collection[Picture | None]
) -> dict[str, Any] | None:
    """None where they can't be told, so that no pass is looked for or remembered."""
    code = running_code()
    if not code:
        return None
    try:
        folder = checkpoint.folder
        if folder:
            read = [path for path in folder.iterdir() if path.suffix in REFERENCE_FILES]
            code["reference"] = hash_files(folder, read)
    except OSError:
        return None
    return code | {
        "model": model_of(settings),
        "streams": checkpoint.identities(settings.streams),
        "settings": {name: getattr(settings, name) for name in EXERCISED_SETTINGS},
        "pictures": sorted(set(map(str, pictures))),
        "frames": next(filter(None, (frame_size_of(settings, picture) for picture in pictures)), None),  # of the noise
        "device": [device_name(ops.device), torch.backends.cpu.get_cpu_capability(), torch.version.cuda],
        "kernels": ops.name,
    }
