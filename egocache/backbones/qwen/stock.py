"""The reference: stock transformers, one forward pass a cutoff. It shares no code or constant with the fast path."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import Qwen2_5OmniThinkerConfig, WhisperFeatureExtractor
from transformers import Qwen2_5OmniThinkerForConditionalGeneration as StockModel
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.interface import NO_PAST, Past, Reference
from egocache.backbones.rows import Picture
from egocache.backbones.weights.lazy_stock import load_lazily

# The default chat template, for a checkpoint that comes without its processor.
IM_START = 151644
IM_END = 151645
NEWLINE = 198
SYSTEM = 8948
USER = 872
ASSISTANT = 77091
HELPFUL_ASSISTANT = (2610, 525, 264, 10950, 17847, 13)
OPENING = (IM_START, SYSTEM, NEWLINE, *HELPFUL_ASSISTANT, IM_END, NEWLINE, IM_START, USER, NEWLINE)
CLOSING = (IM_END, NEWLINE, IM_START, ASSISTANT, NEWLINE)


def stock_model(config: dict[str, Any]) -> Any:
    thinker = Qwen2_5OmniThinkerConfig(**copy.deepcopy(config["thinker_config"]))
    thinker._attn_implementation = "sdpa"
    return StockModel(thinker)


def streamed_stock(checkpoint: Checkpoint, device: torch.device) -> "StockThinker":
    model = load_lazily(checkpoint, stock_model, device)
    model.lm_head = nn.Identity()
    whole = checkpoint.has_files("tokenizer_config.json", "chat_template.*", "*processor_config.json")
    return StockThinker(model, checkpoint.folder if whole else None)


def _window(
    samples: np.ndarray, frames: np.ndarray | None, cutoff: int, context: int
) -> tuple[np.ndarray, np.ndarray | None]:
    end_ms = 200 * cutoff
    start_ms = next(start for start in range(0, end_ms, 2000) if end_ms - start <= 1000 * context)
    seen = None if frames is None else frames[[ms // 500 for ms in range(start_ms, end_ms, 500)]]
    return samples[16 * start_ms : 16 * end_ms], seen


class StockThinker(Reference):
    """Media are 16-kHz samples and resized frames [slots, height, width, 3], both from the start of a block."""

    def __init__(self, model: Any, processor_folder: Path | None = None) -> None:
        self.model = model.eval()
        self._processor_folder = processor_folder
        self._mels = WhisperFeatureExtractor(feature_size=self.model.config.audio_config.num_mel_bins)

    @classmethod
    def load(cls, folder: Path, device: str = "cpu", dtype: torch.dtype = torch.float32) -> "StockThinker":
        return cls(StockModel.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").to(device))

    def inputs(
        self, samples: np.ndarray, frames: np.ndarray | None, query: Sequence[int] = (), piece: int = 32_000
    ) -> dict[str, Any]:
        """The arguments of one pass over all the given media, with mels computed `piece` samples at a time."""
        config = self.model.config
        inputs = self._audio_inputs([samples[at : at + piece] for at in range(0, len(samples), piece)])
        if piece == 32_000:
            # The tower itself encodes each 2 s of one clip alone.
            joined = inputs["input_features"].transpose(0, 1)[:, inputs["feature_attention_mask"].bool()][None]
            inputs = {"input_features": joined, "feature_attention_mask": torch.ones_like(joined[:, 0]).long()}
        sound = [config.audio_token_id] * (len(samples) // 640)
        if frames is None:
            media = [config.audio_start_token_id, *sound, config.audio_end_token_id]
        else:
            inputs |= self._video_inputs(frames) | {"use_audio_in_video": True, "video_second_per_grid": torch.ones(1)}
            sight = [config.video_token_id] * (len(inputs["pixel_values_videos"]) // 4)
            a_block = 2 * frames.shape[1] * frames.shape[2] // 28**2
            media = [config.vision_start_token_id, config.audio_start_token_id]
            for block in range(-(-len(sound) // 50)):
                media += sight[block * a_block : (block + 1) * a_block] + sound[block * 50 : (block + 1) * 50]
            media += [config.audio_end_token_id, config.vision_end_token_id]
        ids = torch.tensor([[*OPENING, *media, *query, *CLOSING]])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if frames is not None and piece != 32_000:
            # The model would take the first piece for the whole of the video's sound, so ask it for the whole's.
            inputs["position_ids"] = self.positions(inputs)
        return inputs

    @cached_property
    def _processor(self) -> Any:
        return transformers.Qwen2_5OmniProcessor.from_pretrained(self._processor_folder)

    def processed_ids(
        self, samples: np.ndarray, frames: np.ndarray | None, cutoff: int, context: int, query: str
    ) -> Tensor | None:
        """A cutoff's prompt by the checkpoint's own processor and chat template. None if it comes without them."""
        if self._processor_folder is None:
            return None
        processor = self._processor
        samples, frames = _window(samples, frames, cutoff, context)
        kind = "audio" if frames is None else "video"
        turn = {"role": "user", "content": [{"type": kind, kind: "-"}, {"type": "text", "text": query}]}
        text = processor.tokenizer.apply_chat_template(
            [turn], chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        media: dict[str, Any] = {"audio": [samples], "audio_kwargs": {"max_length": len(samples) + 480}}
        if frames is not None:
            media |= {"videos": [frames], "fps": 2.0, "do_sample_frames": False, "do_resize": False}
            if hasattr(processor, "load_audio_from_video"):
                media |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
            else:
                media["use_audio_in_video"] = True
        return processor(text=text, return_tensors="pt", **media)["input_ids"]

    def frame_size(self, picture: Picture, frame_tokens: int) -> Picture | None:
        from transformers.models.qwen2_vl.video_processing_qwen2_vl import smart_resize

        if max(picture) > min(frame_tokens, 200) * min(picture):  # it refuses such a strip, or exceeds the cap
            return None
        # The margins keep a size that lies exactly on a limit from being rounded across it.
        least = 128 * 28**2 * (1 - 1e-9)
        most = frame_tokens * 28**2 * (1 + 1e-9)
        height, width = smart_resize(*picture, 28, least, most)
        if height * width > most:  # it enlarges a small picture without regard to the cap
            height, width = smart_resize(10_000 * picture[0], 10_000 * picture[1], 28, least, most)
        return height, width

    def positions(self, inputs: dict[str, Any]) -> Tensor:
        """[3, 1, tokens]. For sound alone, the model counts straight through."""
        ids = inputs["input_ids"]
        if "video_grid_thw" not in inputs:
            return torch.arange(ids.shape[1]).expand(3, 1, -1)
        rope_index = getattr(self.model.model, "get_rope_index", None) or self.model.get_rope_index
        whole = inputs["feature_attention_mask"].sum()[None]
        grid = inputs["video_grid_thw"]
        return rope_index(ids, None, grid, inputs["attention_mask"], True, whole, torch.ones(1))[0]

    @torch.inference_mode()
    def states(self, inputs: dict[str, Any], layers: int) -> Tensor:
        """[layers, width]"""
        output = self.model(**self._on_device(inputs), output_hidden_states=True, use_cache=False)
        return torch.stack([state[0, -1] for state in output.hidden_states[-layers:]]).float().cpu()

    def cutoff_inputs(
        self,
        samples: np.ndarray,
        frames: np.ndarray | None,
        cutoff: int,
        context: int = 8,
        refresh: str = "ptr",
        query: Sequence[int] = (),
    ) -> dict[str, Any]:
        piece = 3200 if refresh == "commit" else 32_000
        return self.inputs(*_window(samples, frames, cutoff, context), query, piece)

    def at_cutoff(
        self,
        samples: np.ndarray,
        frames: np.ndarray | None,
        cutoff: int,
        context: int = 8,
        refresh: str = "ptr",
        layers: int = 4,
        query: Sequence[int] = (),
        past: Past = NO_PAST,
    ) -> Tensor:
        return self.states(self.cutoff_inputs(samples, frames, cutoff, context, refresh, query), layers)

    @torch.inference_mode()
    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        """The mean of a clip's audio tokens."""
        inputs = self._on_device(self._audio_inputs([samples]))
        return self.model.get_audio_features(**inputs, return_dict=True).last_hidden_state.float().mean(0).cpu()

    @torch.inference_mode()
    def visual(self, frame: np.ndarray) -> Tensor:
        """[rows, columns, width]"""
        output = self.model.get_video_features(**self._on_device(self._video_inputs(frame[None])), return_dict=True)
        return output.pooler_output[0].float().cpu().unflatten(0, (frame.shape[0] // 28, -1))

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: x.to(self.model.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}

    def _audio_inputs(self, clips: list[np.ndarray]) -> dict[str, Any]:
        # Three frames of zeros give the same valid mels as the processor's 300 s, far sooner.
        length = max(map(len, clips)) + 480
        mels = self._mels(
            clips, sampling_rate=16_000, max_length=length, return_attention_mask=True, return_tensors="pt"
        )
        return {"input_features": mels["input_features"], "feature_attention_mask": mels["attention_mask"]}

    def _video_inputs(self, frames: np.ndarray) -> dict[str, Any]:
        if len(frames) % 2:
            frames = np.concatenate([frames, frames[-1:]])
        pairs = len(frames) // 2
        height = frames.shape[1] // 14
        width = frames.shape[2] // 14
        pixels = (torch.from_numpy(frames) / 255 - torch.tensor(OPENAI_CLIP_MEAN)) / torch.tensor(OPENAI_CLIP_STD)
        patches = pixels.view(pairs, 2, height // 2, 2, 14, width // 2, 2, 14, 3).permute(0, 2, 5, 3, 6, 8, 1, 4, 7)
        grid = torch.tensor([[pairs, height, width]])
        return {"pixel_values_videos": patches.reshape(pairs * height * width, -1), "video_grid_thw": grid}
