"""The reference: stock parts, one pass a cutoff. It shares no arithmetic with the fast path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Idefics2VisionConfig, Qwen3Config, Qwen3ForCausalLM, WhisperConfig, audio_utils
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.minicpm.model import TEXT
from egocache.backbones.minicpm.sizes import AUDIO_NAMES, TEXT_NAMES, VISION_NAMES
from egocache.backbones.minicpm.vision import table_places
from egocache.backbones.streaming import load_when_called, without_weights
from egocache.devices import exact_convolutions

SIDES_THAT_IDEFICS_ROUNDS_OTHERWISE = {49, 58}


def checkpoint_key(module_name: str) -> str:
    return module_name


def stock_model(config: dict[str, Any]) -> Any:
    """Its modules have the checkpoint's names."""

    def chosen(section: dict[str, Any], *names: str) -> dict[str, Any]:
        return {name: section[name] for name in names} | {"attn_implementation": "sdpa"}

    model: Any = nn.Module()
    width, audio, vision = config["hidden_size"], config["audio_config"], config["vision_config"]
    language = chosen(config, *TEXT_NAMES, "vocab_size", "rms_norm_eps", "rope_theta")
    model.llm = Qwen3ForCausalLM(Qwen3Config(**language, head_dim=width // config["num_attention_heads"]))
    model.apm = WhisperEncoder(WhisperConfig(**chosen(audio, *AUDIO_NAMES, "num_mel_bins", "max_source_positions")))
    model.vpm = Idefics2VisionTransformer(
        Idefics2VisionConfig(**chosen(vision, *VISION_NAMES, "image_size", "patch_size"))
    )
    model.audio_projection_layer = nn.ModuleDict(
        {"linear1": nn.Linear(audio["d_model"], width), "linear2": nn.Linear(width, width)}
    )
    model.resampler = nn.ModuleDict({f"ln_{name}": nn.LayerNorm(width, 1e-6) for name in ("q", "kv", "post")})
    model.resampler.kv_proj = nn.Linear(vision["hidden_size"], width, bias=False)
    model.resampler.attn = nn.MultiheadAttention(width, width // 128, batch_first=True)
    model.resampler.query = nn.Parameter(torch.empty(config["query_num"], width))
    model.resampler.proj = nn.Parameter(torch.empty(width, width))
    return model.eval()


@contextmanager
def streamed_stock(checkpoint: Checkpoint, device: torch.device) -> Iterator["StockParts"]:
    with without_weights():
        model = stock_model(checkpoint.config)
    del model.llm.lm_head
    # A module that reads a child's weights without calling it can't be streamed.
    held = {key: checkpoint.merged(key).to(device) for key in model.state_dict() if key.startswith("resampler.")}
    model.load_state_dict(held, strict=False, assign=True)
    for name, module in model.named_modules():
        if not name.startswith("resampler"):
            load_when_called(module, name, checkpoint, device)
    with exact_convolutions():
        yield StockParts(model.to(device), device)


class StockParts:
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self._device = model, device
        self._filters = audio_utils.mel_filter_bank(
            201, model.apm.config.num_mel_bins, 0, 8000, 16_000, "slaney", "slaney"
        )

    @torch.inference_mode()
    def at_cutoff(
        self,
        samples: np.ndarray,
        frames: np.ndarray | None,
        cutoff: int,
        context: int = 8,
        refresh: str = "ptr",
        layers: int = 4,
        query: Sequence[int] = (),
    ) -> Tensor:
        def text(name: str) -> Tensor:
            return self.model.llm.model.embed_tokens(torch.tensor(TEXT[name], device=self._device))

        end_ms = 200 * cutoff
        starts = [start for start in range(0, end_ms, 1000) if end_ms - start <= 1000 * context]
        heard = self.hear(torch.cat([self.mels(samples[16 * ms : 16 * min(ms + 1000, end_ms)]) for ms in starts], 1))
        seen = None if frames is None else self.see(torch.from_numpy(frames[[ms // 500 for ms in starts]]) / 127.5 - 1)
        pieces = [text("opening")]
        for number, sound in enumerate(heard.split(10)):
            picture = [] if seen is None else [text("image"), seen[number], text("image_end")]
            pieces += [text("unit"), *picture, sound, text("listen")]
        output = self.model.llm.model(
            inputs_embeds=torch.cat(pieces[:-1])[None], output_hidden_states=True, use_cache=False
        )
        return torch.stack([state[0, -1] for state in output.hidden_states[-layers:]]).cpu()

    @torch.inference_mode()
    def audio(self, samples: np.ndarray) -> Tensor:
        return self.hear(self.mels(samples)).mean(0).cpu()

    def visual(self, frame: np.ndarray) -> Tensor:
        raise NotImplementedError("its tokens have no grid")

    def mels(self, samples: np.ndarray) -> Tensor:
        """[mels, frames], with the fixed floor that it uses on short audio."""
        padded, window = np.pad(samples, (0, 400)), audio_utils.window_function(400, "hann")
        logs = audio_utils.spectrogram(padded, window, 400, 160, power=2.0, mel_filters=self._filters, log_mel="log10")
        return torch.from_numpy((logs[:, : len(samples) // 160] + 4) / 4)

    def hear(self, mels: Tensor) -> Tensor:
        tower, projection = self.model.apm, self.model.audio_projection_layer
        states = functional.gelu(tower.conv2(functional.gelu(tower.conv1(mels[None].to(self._device))))).mT
        frames = torch.arange(states.shape[1], device=self._device)
        states = states + tower.embed_positions(frames)
        mask = torch.where(frames[None] // 50 <= frames[:, None] // 50, 0.0, -torch.inf)[None, None]
        for layer in tower.layers:
            states = layer(states, mask)
        states = projection.linear2(projection.linear1(tower.layer_norm(states)).relu())
        return functional.avg_pool1d(states.mT, 5)[0].T

    def see(self, pixels: Tensor) -> Tensor:
        """Normalised [frames, height, width, 3] to [frames, queries, width]."""
        tower, resampler = self.model.vpm, self.model.resampler
        rows, columns = pixels.shape[1] // 14, pixels.shape[2] // 14

        def correct(_module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
            places = table_places(rows, columns, tower.embeddings.num_patches_per_side).to(self._device)
            return (
                (places.expand_as(arguments[0]),)
                if {rows, columns} & SIDES_THAT_IDEFICS_ROUNDS_OTHERWISE
                else arguments
            )

        with tower.embeddings.position_embedding.register_forward_pre_hook(correct):
            patches = tower(pixels.permute(0, 3, 1, 2).to(self._device)).last_hidden_state
        values = resampler.ln_kv(resampler.kv_proj(patches))
        rates = 10_000.0 ** -np.linspace(0, 1, values.shape[2] // 4, endpoint=False)
        row, column = (np.outer(each, rates) for each in np.divmod(np.arange(rows * columns), columns))
        code = torch.from_numpy(np.hstack([np.sin(column), np.cos(column), np.sin(row), np.cos(row)])).to(values)
        queries = resampler.ln_q(resampler.query).expand(len(values), -1, -1)
        return resampler.ln_post(resampler.attn(queries, values + code, values)[0]) @ resampler.proj
