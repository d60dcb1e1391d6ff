"""The reference: stock parts, one pass a cutoff. It shares no code or constant with the fast path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Idefics2VisionConfig, Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM, WhisperConfig, audio_utils
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.interface import NO_PAST, Past, Reference
from egocache.backbones.rows import Picture
from egocache.backbones.weights.lazy_stock import load_lazily
from egocache.files.validation import read_json, refusing, typed

SIDES_THAT_IDEFICS_ROUNDS_OTHERWISE = {49, 58}
# Each piece of the duplex prompt, with its ids for a checkpoint that comes without its tokenizer.
PIECES = {
    "<|im_start|>system\n": [151644, 8948, 198],
    "Streaming Omni Conversation.\n": [76509, 85225, 50830, 624],
    "<|audio_start|><|audio_end|><|im_end|>": [151697, 151699, 151645],
    "<unit>": [151683],
    "<image>": [151669],
    "</image>": [151670],
    "<|listen|></unit>": [151705, 151684],
}


@dataclass(frozen=True)
class Processor:
    """The checkpoint's preprocessor_config.json. The defaults are the released one's."""

    scale_resolution: int = 448
    patch_size: int = 14
    norm_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    norm_std: tuple[float, float, float] = (0.5, 0.5, 0.5)


def stock_model(config: dict[str, Any]) -> Any:
    """Assemble the model from stock modules, under the names that the checkpoint gives them."""

    def chosen(section: dict[str, Any], names: str) -> dict[str, Any]:
        return {name: section[name] for name in names.split()} | {"attn_implementation": "sdpa"}

    model: Any = nn.Module()
    width = config["hidden_size"]
    audio = config["audio_config"]
    vision = config["vision_config"]
    stack = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    language = chosen(config, f"{stack} num_key_value_heads vocab_size rms_norm_eps rope_theta")
    model.llm = Qwen3ForCausalLM(Qwen3Config(**language, head_dim=width // config["num_attention_heads"]))
    encoder = "d_model encoder_ffn_dim encoder_layers encoder_attention_heads num_mel_bins max_source_positions"
    model.apm = WhisperEncoder(WhisperConfig(**chosen(audio, encoder)))
    model.vpm = Idefics2VisionTransformer(Idefics2VisionConfig(**chosen(vision, f"{stack} image_size patch_size")))
    model.audio_projection_layer = nn.ModuleDict(
        {"linear1": nn.Linear(audio["d_model"], width), "linear2": nn.Linear(width, width)}
    )
    model.resampler = nn.ModuleDict({f"ln_{name}": nn.LayerNorm(width, 1e-6) for name in ("q", "kv", "post")})
    model.resampler.kv_proj = nn.Linear(vision["hidden_size"], width, bias=False)
    model.resampler.attn = nn.MultiheadAttention(width, width // 128, batch_first=True)
    model.resampler.query = nn.Parameter(torch.empty(config["query_num"], width))
    model.resampler.proj = nn.Parameter(torch.empty(width, width))
    return model.eval()


class StockParts(Reference):
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        # A module that reads a child's weights without calling it can't be streamed.
        self.model = model = load_lazily(checkpoint, stock_model, device, held=("resampler",))
        self._device = device
        self._processor = Processor()
        self._ids = PIECES
        path = checkpoint.folder and checkpoint.folder / "preprocessor_config.json"
        if path and path.is_file():
            with refusing(f"{path}: is not a MiniCPM-o processor's config"):
                self._processor = typed(read_json(path), Processor)
        if checkpoint.has_files("tokenizer_config.json", "vocab.json", "merges.txt"):
            tokenizer = Qwen2Tokenizer.from_pretrained(checkpoint.folder)
            self._ids = {text: tokenizer(text, add_special_tokens=False)["input_ids"] for text in PIECES}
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
        past: Past = NO_PAST,
    ) -> Tensor:
        def text(piece: str) -> Tensor:
            return self.model.llm.model.embed_tokens(torch.tensor(self._ids[piece], device=self._device))

        end_ms = 200 * cutoff
        seen = None
        starts = [start for start in range(0, end_ms, 1000) if end_ms - start <= 1000 * context]
        units = [self.mels(samples[: 16 * min(ms + 1000, end_ms)], 16 * ms, past) for ms in starts]
        heard = self.hear(torch.cat(units, 1))
        if frames is not None:
            mean, deviation = torch.tensor([self._processor.norm_mean, self._processor.norm_std])
            seen = self.see((torch.from_numpy(frames[[ms // 500 for ms in starts]]) / 255 - mean) / deviation)
        pieces = list(map(text, list(PIECES)[:3]))
        for number, sound in enumerate(heard.split(10)):
            picture = [] if seen is None else [text("<image>"), seen[number], text("</image>")]
            pieces += [text("<unit>"), *picture, sound, text("<|listen|></unit>")]
        output = self.model.llm.model(
            inputs_embeds=torch.cat(pieces[:-1])[None], output_hidden_states=True, use_cache=False
        )
        return torch.stack([state[0, -1] for state in output.hidden_states[-layers:]]).cpu()

    @torch.inference_mode()
    def audio(self, samples: np.ndarray, past: Past = NO_PAST) -> Tensor:
        return self.hear(self.mels(samples, 0, past)).mean(0).cpu()

    def frame_size(self, picture: Picture, frame_tokens: int) -> Picture:
        side = self._processor.scale_resolution
        patch = self._processor.patch_size
        aspect = picture[1] / picture[0]
        height = int(side / aspect**0.5)
        return max(patch, patch * round(height / patch)), max(patch, patch * round(int(height * aspect) / patch))

    def mels(self, samples: np.ndarray, first: int, past: Past) -> Tensor:
        """[mels, frames] from sample `first` on. Their first frame keeps the floor that held until then."""
        heard = np.concatenate([np.zeros(200), past.sound, samples, np.zeros(200)])
        window = audio_utils.window_function(400, "hann")
        filters = self._filters
        logs = audio_utils.spectrogram(heard, window, 400, 160, power=2.0, center=False, mel_filters=filters)
        logs = np.log10(logs[:, :-1])
        start = (len(past.sound) + first) // 160

        def floor(frames: int) -> float:
            buffered = 20 * past.steps - len(past.sound) // 160 + frames
            while buffered >= 3000:
                buffered -= 1000
            return logs[:, :frames][:, -buffered:].max() - 8 if buffered >= 500 else -10

        floors = np.r_[floor(start), np.full(logs.shape[1] - start - 1, floor(logs.shape[1]))]
        return torch.from_numpy((np.maximum(logs[:, start:], floors) + 4) / 4).float()

    def hear(self, mels: Tensor) -> Tensor:
        tower = self.model.apm
        projection = self.model.audio_projection_layer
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
        tower = self.model.vpm
        resampler = self.model.resampler
        rows = pixels.shape[1] // 14
        columns = pixels.shape[2] // 14

        def correct(_module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
            if not {rows, columns} & SIDES_THAT_IDEFICS_ROUNDS_OTHERWISE:
                return arguments
            count = tower.embeddings.num_patches_per_side
            edges = torch.arange(1 / count, 1.0, 1 / count)
            shares = (torch.arange(0, 1 - 1e-6, float(1 / torch.tensor(side))) for side in (rows, columns))
            down, across = ((share[:, None] >= edges).sum(1) for share in shares)
            return ((down[:, None] * count + across).flatten().to(self._device).expand_as(arguments[0]),)

        with tower.embeddings.position_embedding.register_forward_pre_hook(correct):
            patches = tower(pixels.permute(0, 3, 1, 2).to(self._device)).last_hidden_state
        values = resampler.ln_kv(resampler.kv_proj(patches))
        rates = 10_000.0 ** -np.linspace(0, 1, values.shape[2] // 4, endpoint=False)
        row, column = (np.outer(place, rates) for place in np.divmod(np.arange(rows * columns), columns))
        code = torch.from_numpy(np.hstack([np.sin(column), np.cos(column), np.sin(row), np.cos(row)])).to(values)
        queries = resampler.ln_q(resampler.query).expand(len(values), -1, -1)
        return resampler.ln_post(resampler.attn(queries, values + code, values)[0]) @ resampler.proj
