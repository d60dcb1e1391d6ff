"""The files of a model that the user names with `hf:`. They are only data: nothing in them is imported or unpickled."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from egocache.backbones.blame import raised_by_transformers
from egocache.backbones.interface import quiet_transformers
from egocache.backbones.rows import Release
from egocache.backbones.weights import hub
from egocache.errors import EgocacheError
from egocache.files import remembered
from egocache.files.hashes import digest
from egocache.files.validation import Malformed, entry, read_json, refusing
from egocache.terminal.wording import explain_path, first_line

CONFIG = "config.json"
TENSORS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CARD = "README.md"
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
# These say how a model is run or was saved, and some can name kernels for transformers to download and run.
IGNORED_KEYS = re.compile(r"\w+_implementation|quantization_config|auto_map|transformers_\w+|(torch_)?dtype|_.*")


class Pretrained:
    """A folder or a repository. Its config is judged before any weight is downloaded."""

    def __init__(self, name: str, release: Release, folder: Path | None) -> None:
        self._name = name
        self.on_the_hub = folder is None
        self.missing: list[str] = []
        self.release = release if folder else replace(release, revision=hub.resolve_revision(release))
        self.folder = folder or hub.fetch(self.release, CONFIG).parent
        path = self.folder / CONFIG
        if not path.is_file():
            raise EgocacheError(f"{folder}: has no {CONFIG}, so it is not a checkpoint. {explain_path(self.folder)}")
        with refusing(f"{path}: is not the config of a model for transformers"):
            written = read_json(path)
            if "pretrained_cfg" in written:
                raise EgocacheError(
                    f"{name}: is a timm model, whose preprocessing always crops the picture, so boxes would not line "
                    "up. You can call it from a function of your own"
                )
            self.kind = entry(written, "model_type", str)
        self._check_config(written)
        self._config = _plain(written)
        self._preprocessing = {}
        for file in filter(None, map(self._optional, PROCESSORS)):
            with refusing(f"{file}: is damaged"):
                self._preprocessing[file.name] = _plain(read_json(file))
        if not self._preprocessing:
            raise EgocacheError(
                f"{name}: is a {self.kind} model with no {PROCESSORS[0]}, so it takes neither sound nor pictures. "
                "A model of text can't be an encoder here"
            )

    def _check_config(self, config: dict[str, Any]) -> None:
        # Importing transformers only to look up the type would be the slowest step on a finished cache.
        code = remembered.running_code()
        key = code and [code, self.kind]
        if not (key and remembered.recall("types", key)):
            self._require_known_type(config)
            if key:
                remembered.remember("types", key, True)
        if config.get("quantization_config"):
            raise EgocacheError(f"{self._name}: its weights are quantised, and egocache runs only unquantised ones")

    def _require_known_type(self, config: dict[str, Any]) -> None:
        import transformers

        if self.kind not in transformers.CONFIG_MAPPING:
            cure = "It needs remote code, which egocache never runs" if "auto_map" in config else "Try a later version"
            raise EgocacheError(
                f"{self._name}: transformers {transformers.__version__} has no model of the type {self.kind!r}. "
                f"{cure}. If you trust the model, you can also call it from a function of your own"
            )

    def _file(self, name: str, optional: bool = False) -> Path:
        return hub.fetch(self.release, name, optional) if self.on_the_hub else self.folder / name

    def _optional(self, name: str) -> Path | None:
        """None only if the file is known not to exist. If the hub won't say, the features could be wrong."""
        with suppress(hub.AbsentError):
            path = self._file(name, optional=True)
            return path if path.is_file() else None
        return None

    @property
    def source(self) -> str | None:
        return f"{self.release.repository}@{self.release.revision}" if self.on_the_hub else None

    @property
    def licence(self) -> str | None:
        """As the head of its model card states it."""
        text = ""
        with suppress(EgocacheError):  # the card decides no feature, so the licence may stay unknown
            card = self._optional(CARD)
            if card:
                text = card.read_text("utf-8", "replace")
        found = re.search(r"^license: *['\"]?([\w.+-]{1,100})", text.partition("\n---")[0], re.MULTILINE | re.ASCII)
        return found[1] if found else None

    def _shards(self) -> list[Path]:
        advice = "egocache reads only safetensors, because loading a pickle such as pytorch_model.bin can run code"
        try:
            whole = self._file(TENSORS, optional=True)
            cause = f"{self.folder}: has no {TENSORS}"
            if whole.is_file():
                return [whole]
        except hub.AbsentError as error:
            cause = first_line(error)
        index = self._optional(INDEX)
        if not index:
            raise EgocacheError(f"{cause}\n{advice}. If you trust one, load it and call `save_pretrained`")
        with refusing(f"{index}: is not a safetensors index"):
            names = sorted(set(entry(read_json(index), "weight_map", dict[str, str]).values()))
            odd = [name for name in names if not re.fullmatch(r"[\w.-]+\.safetensors", name)]
            if odd:
                raise Malformed(f"it lists {odd[0]!r}, and {advice}")
        return [self._file(name) for name in names]

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path in self._shards():
            yield from ((key, hub.read_tensor(path, key)) for key in hub.read_header(path))

    @cached_property
    def digest(self) -> str:
        """A hash of the weights, the config and the preprocessing, however the files are sharded."""
        hashes: dict[str, str] = {}
        for path in self._shards():
            hashes |= hub.hash_tensors(path, list(hub.read_header(path)))
        return digest([self._config, self._preprocessing, hashes])[:32]

    def processor(self, kind: str) -> Any:
        import transformers

        with self.blamed("load its preprocessing"):
            return getattr(transformers, kind).from_pretrained(self.folder, trust_remote_code=False)

    def model(self) -> Any:
        """The whole model in float32. A weight that the files lack is NaN, so that using it can't go unnoticed."""
        import transformers

        with self.blamed("load it"):
            config = transformers.CONFIG_MAPPING[self.kind].from_dict(_plain(self._config))
            builder = _builder(config)
            if builder is None:
                raise EgocacheError(f"{self._name}: transformers has no base model for the type {self.kind!r}")
            # Given a folder, transformers would also act on the other files in it.
            model, found = builder.from_pretrained(
                None, config=config, state_dict=dict(self._tensors()), dtype=torch.float32, output_loading_info=True
            )
        self.missing = sorted(found["missing_keys"])
        for key, weight in model.requires_grad_(False).named_parameters():
            if key in self.missing:
                weight.fill_(torch.nan)
        return model.eval()

    @contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        """An exception from inside transformers says that the model is unsuitable. Any other is a bug of ours."""
        try:
            with quiet_transformers():
                yield
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or not raised_by_transformers(error):
                raise
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise EgocacheError(f"{self._name}: transformers can't {action} ({cause})") from None


def _builder(config: Any) -> Any:
    """The class of the model without a head or, where transformers has none, the class that it was saved from."""
    import transformers

    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    saved = (getattr(transformers, str(name), None) for name in config.architectures or ())
    return next((kind for kind in saved if getattr(kind, "config_class", None) is type(config)), None)


def _plain(value: Any) -> Any:
    """A copy of a config without `IGNORED_KEYS`, at any depth."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if not IGNORED_KEYS.fullmatch(key)}
    return list(map(_plain, value)) if isinstance(value, list) else value
