"""Local encoders that need no omni model. They are stock transformers' modules, and get each window alone."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from egocache import plan
from egocache.backbones import stock_encoders
from egocache.backbones.choice import ModelSettings, release_of
from egocache.backbones.interface import Model, Reference, Weights, quiet_transformers
from egocache.backbones.last_frames import LastFrames
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights import hub
from egocache.backbones.weights.headers import CONFIG, TENSORS
from egocache.devices import without_cudnn
from egocache.errors import EgocacheError
from egocache.files.hashes import digest
from egocache.files.validation import Malformed, entry, read_json, refusing
from egocache.plan import SAMPLE_RATE, STEP_SAMPLES, FramePair, Sound
from egocache.terminal.wording import first_line

PROCESSOR = "preprocessor_config.json"
FILES = (CONFIG, PROCESSOR, TENSORS)
STEP_FRAMES = 10  # both audio encoders give a frame every 20 ms
Widths = Annotated[list[int], Meta(min_length=1)]


class Encoder(Weights):
    folder: Path
    model_type: ClassVar[str]  # as its config has it
    part: ClassVar[str]  # what the keys of the weights that are used have in them
    arithmetic: ClassVar[tuple[str, ...]]  # the settings, of model or processor, that the weights' shapes don't show
    stock_class: ClassVar[type[stock_encoders.StockEncoder]]  # what the audit holds it to

    def __init__(self, settings: ModelSettings) -> None:
        folder = settings.weights
        if folder is None:
            (folder,) = {hub.fetch(release_of(settings), name).parent for name in FILES}
        self.folder = Path(folder)
        self._window = settings.audio_window  # in seconds
        self.config = self._read_config()
        with refusing(f"{self.folder / CONFIG}: doesn't give the model's sizes"):
            self.width = self._read_width()
        self._keys = sorted(key for key in hub.read_header(self.folder / TENSORS) if self.part in key)

    def _read_config(self) -> dict[str, Any]:
        """The settings of the model and of its processor together."""
        config: dict[str, Any] = {}
        for path in (self.folder / PROCESSOR, self.folder / CONFIG):
            with refusing(f"{path}: is missing or damaged (a checkpoint has {', '.join(FILES)})"):
                config |= read_json(path)
        found = config.get("model_type")
        if found != self.model_type:
            raise EgocacheError(f"{self.folder}: holds a model of the type {found!r}, and not {self.model_type!r}")
        return config

    @abstractmethod
    def _read_width(self) -> int:
        """The width that the config implies. It may raise `Malformed`."""

    def identities(self, streams: Collection[str]) -> dict[str, dict[str, Any]]:
        return {stream: {"weights": self._digest} for stream in streams}

    @cached_property
    def _digest(self) -> str:
        hashes = hub.hash_tensors(self.folder / TENSORS, self._keys)
        arithmetic = [self.config.get(name) for name in self.arithmetic]
        return digest([arithmetic, [hashes[key] for key in self._keys]])[:32]

    def stock(self, name: str, device: torch.device, **changes: Any) -> Any:
        import transformers

        try:
            with quiet_transformers():
                model, found = getattr(transformers, name).from_pretrained(
                    self.folder, dtype=torch.float32, output_loading_info=True, **changes
                )
        except (RuntimeError, ValueError, TypeError, OSError) as error:
            raise EgocacheError(f"{self.folder}: transformers can't load it: {first_line(error)}") from None
        missing = sorted(key for key in found["missing_keys"] if self.part in key and "num_batches" not in key)
        if missing:
            raise EgocacheError(f"{self.folder / TENSORS}: lacks {len(missing)} weights, first {missing[0]}")
        return model.eval().to(device)

    def _reference(self, device: torch.device) -> Reference:
        return self.stock_class(self.folder, self.stock("AutoModel", device), self._window)


class AudioEncoder(Encoder):
    @abstractmethod
    def _build(self, device: torch.device) -> nn.Module: ...

    @abstractmethod
    def _encode(self, module: nn.Module, clips: np.ndarray, ops: Ops) -> Tensor:
        """[clips, samples] of one length to [clips, tokens, width]."""

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        module = self._build(ops.device)

        def hear(samples: np.ndarray, first_step: int, sounds: Sequence[Sound]) -> Sequence[Tensor]:
            steps = samples.reshape(-1, STEP_SAMPLES)
            tokens: dict[Sound, Tensor] = {}
            # Padding would enter the statistics, so only sounds of one length go together.
            for length in {sound.stop - sound.start for sound in sounds}:
                alike = [sound for sound in sounds if sound.stop - sound.start == length]
                clips = np.stack([steps[sound.start - first_step :][:length].ravel() for sound in alike])
                with without_cudnn():
                    tokens.update(zip(alike, self._encode(module, clips, ops), strict=True))
            return [tokens[sound] for sound in sounds]

        model = Model()
        model.ops = ops
        model.hear = hear
        return model


class Wav2vec2Mean(AudioEncoder):
    model_type = "wav2vec2"
    part = "feature_extractor."
    stock_class: ClassVar[type[stock_encoders.StockEncoder]] = stock_encoders.StockWav2vec2Mean
    arithmetic = ("do_normalize", "conv_stride", "feat_extract_norm", "feat_extract_activation")

    def _read_width(self) -> int:
        return entry(self.config, "conv_dim", Widths)[-1]

    def _build(self, device: torch.device) -> nn.Module:
        return self.stock("Wav2Vec2Model", device, num_hidden_layers=1).feature_extractor

    def _encode(self, module: nn.Module, clips: np.ndarray, ops: Ops) -> Tensor:
        return module(self._normalised(ops.upload(clips))).mT

    def _normalised(self, sound: Tensor) -> Tensor:
        wanted = self.config.get("do_normalize", True)
        return functional.layer_norm(sound, sound.shape[1:], eps=1e-7) if wanted else sound


class Wav2vec2(Wav2vec2Mean):
    """EgoSpeak's form: the last ten frames side by side.

    At t = 0.2 s only nine frames exist, so the row starts with one frame of zeros.
    """

    stock_class = stock_encoders.StockWav2vec2

    def _read_width(self) -> int:
        return STEP_FRAMES * super()._read_width()

    def _build(self, device: torch.device) -> nn.Module:
        return LastFrames(super()._build(device), STEP_FRAMES)

    def _encode(self, module: nn.Module, clips: np.ndarray, ops: Ops) -> Tensor:
        frames = module(self._normalised(torch.from_numpy(clips)), ops)
        return functional.pad(frames, (0, 0, STEP_FRAMES - frames.shape[1], 0)).flatten(1)[:, None]


class Whisper(AudioEncoder):
    """The encoder over one window and not its usual 30 s, which would be nearly all padding."""

    model_type = "whisper"
    part = "encoder."
    stock_class = stock_encoders.StockWhisper
    arithmetic = ("encoder_attention_heads", "activation_function")

    def _read_width(self) -> int:
        return entry(self.config, "d_model", int)

    def _build(self, device: torch.device) -> nn.Module:
        from transformers import WhisperFeatureExtractor

        encoder = self.stock("WhisperModel", device).encoder
        frames = STEP_FRAMES * plan.count_steps(self._window)
        encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:frames])
        encoder.config.max_source_positions = frames
        encoder.mels = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)
        return encoder

    def _encode(self, module: Any, clips: np.ndarray, ops: Ops) -> Tensor:
        length = round(self._window * SAMPLE_RATE)
        mels = module.mels(list(clips), sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="np")
        states = module(ops.upload(mels["input_features"])).last_hidden_state
        return states[:, : clips.shape[1] // STEP_SAMPLES * STEP_FRAMES]


class Resnet(Encoder):
    """The last stage's map of the whole frame."""

    model_type = "resnet"
    part = ""
    stock_class = stock_encoders.StockResnet
    arithmetic = ("image_mean", "image_std", "hidden_act", "downsample_in_first_stage", "downsample_in_bottleneck")

    def _read_width(self) -> int:
        widths = entry(self.config, "hidden_sizes", Widths)
        if len(widths) != 4 or self.config.get("downsample_in_first_stage"):
            raise Malformed("its stages don't give a token for every 32 pixels")
        for name in ("image_mean", "image_std"):
            self._colour_scale(name)
        return widths[-1]

    def _colour_scale(self, name: str) -> np.ndarray:
        """One of the processor's triples, for pixels from 0 to 255."""
        triple = entry(self.config, name, tuple[float, float, float])
        return np.float32(255) * np.array(triple, np.float32)

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        module = self.stock("ResNetModel", ops.device)
        mean = ops.upload(self._colour_scale("image_mean"))
        deviation = ops.upload(self._colour_scale("image_std"))

        def see(frames: np.ndarray, first_slot: int, pairs: Sequence[FramePair]) -> Tensor:
            pixels = (ops.upload(frames[[pair.first - first_slot for pair in pairs]]) - mean) / deviation
            with without_cudnn():
                return module(pixels.permute(0, 3, 1, 2)).last_hidden_state.permute(0, 2, 3, 1)

        model = Model()
        model.ops = ops
        model.see = see
        return model
