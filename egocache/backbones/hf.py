"""What all encoders of transformers share, and those for pictures. Each has its own preprocessing."""

import inspect
import itertools
from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from egocache.backbones import stock_encoders
from egocache.backbones.choice import ModelSettings, release_of
from egocache.backbones.custom import CustomEncoder, noise_for
from egocache.backbones.interface import Model, Reference
from egocache.backbones.names import HubName
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights.pretrained import Pretrained
from egocache.devices import without_cudnn
from egocache.errors import EgocacheError
from egocache.files.remembered import running_code

AT_ONCE = 8  # windows or frames in a pass, which bounds the memory of a model whose size we don't know
BATCH_LIMIT = 1e-3  # how far a result may lie from the one taken alone, as a share of its length
MAX_EXTRA_TOKENS = 16  # class, distillation and register tokens, which come before the patches


class HubEncoder(CustomEncoder):
    towers: ClassVar[tuple[str, ...]]  # what a model of several senses may call the part that we want

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        named = HubName.parse(str(settings.audio_encoder or settings.visual_encoder))
        folder = settings.weights or (named.place if isinstance(named.place, Path) else None)
        self._files = Pretrained(self.name, release_of(settings), Path(folder) if folder else None)
        self.folder = self._files.folder
        self._layer = named.layer

    def __getstate__(self) -> dict[str, Any]:
        """Each worker loads its own."""
        return {name: value for name, value in vars(self).items() if name not in ("_encoder", "_processor")}

    def origin(self, settings: ModelSettings) -> tuple[str | None, str | None]:
        return self._files.source, self._files.licence

    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        return {stream: {"weights": self._files.digest, "layer": self._layer} for stream in streams}

    def _conditions(self) -> object:
        # A commit stands for its weights, which must not be downloaded before the trial has judged the processor.
        model = self._files.source or self._files.digest
        code = running_code()
        return code and [code, model, self._layer, self.hears, self._window]

    def _require_independent(self, picture: Picture | None) -> None:
        """A batch holds later windows too, so a result that depended on its batch would see the future."""
        faint = noise_for(picture, 1) // 4 if picture else noise_for(None, 1) / 20
        inputs = [noise_for(picture, 0), faint]
        cpu = torch.device("cpu")
        for given, result in zip(inputs, self._encode(inputs, cpu), strict=True):
            (alone,) = self._encode([given], cpu)
            if np.linalg.norm(result - alone) > BATCH_LIMIT * np.linalg.norm(alone):
                raise EgocacheError(
                    f"{self.name}: gives another result in a batch than alone, so it is random or mixes its inputs, "
                    "and its features would not be causal"
                )

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        self._encoder.to(ops.device)
        return super().load(ops, streams, video, query)

    @cached_property
    def _processor(self) -> Any:
        import transformers

        found = []
        failures = []
        for kind in sorted(("AutoFeatureExtractor", "AutoImageProcessor"), reverse=not self.hears):
            try:
                processor = self._files.processor(kind)
            except EgocacheError as error:
                failures.append(error)
                continue
            found.append(processor)
            if isinstance(processor, transformers.SequenceFeatureExtractor) == self.hears:
                return processor
        if not found:
            raise failures[0]
        sense, flag = ("pictures", "visual") if self.hears else ("sound", "audio")
        raise EgocacheError(f"{self.name}: is a model of {sense}, so give it as --{flag}-encoder")

    @cached_property
    def _encoder(self) -> Any:
        model = self._files.model()
        tower = next((name for name in self.towers if hasattr(model, name)), None)
        if tower:
            return getattr(model, tower)
        return model.get_encoder() if model.config.is_encoder_decoder else model

    def _states(self, inputs: Any, device: torch.device, layer: int | None) -> Tensor:
        """One layer's states for a batch from the processor."""
        encoder = self._encoder.to(device)
        taken = inspect.signature(encoder.forward).parameters
        arguments = {name: value.to(device) for name, value in inputs.items() if name in taken}
        with self._files.blamed("run it as an encoder"), without_cudnn(), torch.inference_mode():
            output = encoder(**arguments, output_hidden_states=layer is not None, return_dict=True)
        states = getattr(output, "last_hidden_state", None)
        if layer is not None:
            layers = getattr(output, "hidden_states", None) or ()
            count = len(layers)
            if count and not -count <= layer < count:
                raise EgocacheError(f"{self.name}: has no layer {layer}; give one from 0 to {count - 1}")
            states = layers[layer] if count else None
        if not isinstance(states, Tensor) or states.ndim not in (3, 4):
            raise EgocacheError(f"{self.name}: this {self._files.kind} model gives no hidden states to store")
        if self._files.missing and states.isnan().any():
            missing = self._files.missing
            raise EgocacheError(f"{self.name}: its files lack {len(missing)} of the weights, first {missing[0]}")
        return states

    def _encode(self, inputs: Sequence[np.ndarray], device: torch.device) -> Sequence[np.ndarray]:
        results: list[np.ndarray] = []
        # Padding would enter the statistics, so only windows of one length go together.
        for _, alike in itertools.groupby(inputs, np.shape):
            while batch := list(itertools.islice(alike, AT_ONCE)):
                results.extend(self._encode_alike(batch, device).cpu().numpy())
        return results

    @abstractmethod
    def _encode_alike(self, batch: list[np.ndarray], device: torch.device) -> Tensor: ...


class HubVisual(HubEncoder):
    """A layer's states as a grid over the whole frame, without any class or register tokens."""

    towers = ("vision_model", "vision_tower", "vision_encoder")

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._sizes: dict[Picture, Picture] = {}  # that the model takes, by the size of the picture

    def _try_on(self, pictures: Sequence[Picture | None]) -> None:
        super()._try_on(pictures)
        for picture in self._sizes:
            self._require_in_order(picture)
        self._require_independent(pictures[0])

    def _size(self, picture: Picture) -> Picture:
        if picture not in self._sizes:
            processor = self._processor
            with self._files.blamed("prepare a picture for it"):
                prepared = processor(noise_for(picture), input_data_format="channels_last", return_tensors="pt")
            shape = prepared["pixel_values"].shape
            if len(shape) != 4 or shape[0] != 1:
                raise EgocacheError(f"{self.name}: takes a video or pieces of a picture, and not one whole picture")
            self._sizes[picture] = shape[2], shape[3]
        return self._sizes[picture]

    def _prepare(self, frames: list[np.ndarray]) -> Any:
        """The whole frame is stretched to the model's size. A crop or padding would move the grid off the boxes."""
        from transformers import ViTImageProcessor

        height, width = self._size(frames[0].shape[:2])
        method = {"resample": self._processor.resample} if getattr(self._processor, "resample", None) else {}
        with self._files.blamed("prepare a picture for it"):
            resize = ViTImageProcessor(size={"height": height, "width": width}, do_rescale=False, do_normalize=False)
            small = resize(frames, input_data_format="channels_last", return_tensors="pt", **method)["pixel_values"]
            whole = {"do_resize": False, "do_center_crop": False, "do_pad": False}
            inputs = self._processor(list(small), input_data_format="channels_first", return_tensors="pt", **whole)
        if inputs["pixel_values"].shape[2:] != (height, width):
            raise EgocacheError(
                f"{self.name}: its processor insists on cropping or padding, so boxes would not line up"
            )
        return inputs

    def _encode_alike(self, batch: list[np.ndarray], device: torch.device) -> Tensor:
        states = self._states(self._prepare(batch), device, self._layer)
        return self._as_grid(states, self._size(batch[0].shape[:2]))

    def _as_grid(self, states: Tensor, size: Picture) -> Tensor:
        if states.ndim == 4:  # the two axes that have the picture's proportions are the grid
            if_width_first = _misfit(states.shape[2:], size)
            if_width_last = _misfit(states.shape[1:3], size)
            return states.movedim(1, -1) if if_width_first <= if_width_last else states
        patch = getattr(self._encoder.config, "patch_size", None)
        if isinstance(patch, int) or (isinstance(patch, list | tuple) and len(patch) == 2):
            rows, columns = (np.array(size) // patch).tolist()
            while rows * columns > states.shape[1]:  # Swin and its kind merge patches from stage to stage
                rows = -(-rows // 2)
                columns = -(-columns // 2)
            if rows * columns and states.shape[1] - rows * columns <= MAX_EXTRA_TOKENS:
                return states[:, -rows * columns :].unflatten(1, (rows, columns))
        raise self._no_grid()

    def _require_in_order(self, picture: Picture) -> None:
        """A change to one patch must change that patch's first token most. Some models shuffle or append tokens."""
        frames = [np.full((*picture, 3), 128, np.uint8)] * 2
        size = self._size(picture)
        inputs = self._prepare(frames)
        cpu = torch.device("cpu")
        if self._states(inputs, cpu, self._layer).ndim == 4:
            return
        rows, columns = self._as_grid(self._states(inputs, cpu, 0), size).shape[1:3]
        (height, width) = (size[0] // rows, size[1] // columns)
        row = rows // 2
        column = columns // 3
        patch = inputs["pixel_values"][1, :, row * height : (row + 1) * height, column * width : (column + 1) * width]
        patch += torch.randn(patch.shape, generator=torch.Generator().manual_seed(0))
        before, after = self._as_grid(self._states(inputs, cpu, 0), size)
        if (after - before).norm(dim=-1).argmax() != row * columns + column:
            raise self._no_grid()

    def _no_grid(self) -> EgocacheError:
        return EgocacheError(
            f"{self.name}: the tokens of this {self._files.kind} model don't form a grid over the picture, as pooling "
            "under boxes needs. You can call it from a function of your own that returns one"
        )

    def _reference(self, device: torch.device) -> Reference:
        return stock_encoders.StockHubVisual(self._processor, self._encoder.to(device), self._layer, self.grid)


def _misfit(grid: Sequence[int], size: Picture) -> float:
    """How far a grid's proportions are from a picture's."""
    rows, columns = grid
    height, width = size
    return abs(rows * width - columns * height) / (rows + columns)
