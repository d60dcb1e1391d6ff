"""Mimi's encoder as a stream: causal convolutions, and then a transformer that attends to a sliding window.

It works on the checkpoint's tensors, since transformers' names for its modules and its state differ between versions.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from egocache.backbones.mimi.sizes import RATE, STEP_FRAMES, Convolution, MimiSizes
from egocache.backbones.transformer.ops import Ops, Rotation
from egocache.media.resample import CausalResampler
from egocache.plan import BLOCK_STEPS, SAMPLE_RATE, STEP_SAMPLES

# The longest piece that is run at once. A CPU is fastest on what its caches hold, and a GPU on few launches.
CPU_STEPS = BLOCK_STEPS
GPU_STEPS = 10 * BLOCK_STEPS


def lay_out(weight: Tensor) -> Tensor:
    """A copy of a weight as the listener reads it: a convolution's filters become rows, in the order of time."""
    return (weight.mT.flatten(1) if weight.ndim == 3 else weight).clone(memory_format=torch.contiguous_format)


class MimiListener:
    """All that Mimi remembers of one recording. That is the same amount, however long the recording is."""

    def __init__(self, sizes: MimiSizes, weights: Mapping[str, Tensor], ops: Ops) -> None:
        self._sizes = sizes
        self._weights = weights
        self._ops = ops
        self._resample = CausalResampler(SAMPLE_RATE, RATE)
        self._frames_heard = 0
        # The last inputs of each convolution, [time, channels], which are zeros before the recording's start.
        self._inputs = {
            convolution: torch.zeros(convolution.kernel - convolution.stride, convolution.inputs, device=ops.device)
            for convolution in sizes.convolutions
        }
        # The rotated keys and the values that each layer can still attend to, [heads, frames, width].
        nothing = torch.zeros(sizes.num_attention_heads, 0, sizes.head_dim, device=ops.device)
        self._keys = dict.fromkeys(sizes.layers, nothing)
        self._values = dict.fromkeys(sizes.layers, nothing)

    @torch.no_grad()
    def __call__(self, samples: np.ndarray, /) -> Tensor:
        """The next whole steps of sound to [steps, width]. A row is its step's five frames side by side."""
        piece = STEP_SAMPLES * (CPU_STEPS if self._ops.device.type == "cpu" else GPU_STEPS)
        frames = []
        for start in range(0, len(samples), piece):
            sound = self._ops.upload(self._resample(samples[start : start + piece]))
            frames.append(self._transform(self._shorten(sound)))
        return torch.cat(frames).view(-1, STEP_FRAMES * self._sizes.hidden_size)

    def _shorten(self, sound: Tensor) -> Tensor:
        """The convolutions, from [samples] to [frames, width]."""
        states = self._convolve(self._sizes.first, sound[:, None])
        for stage in self._sizes.stages:
            inner = self._convolve(stage.narrow, functional.elu(states))
            states += self._convolve(stage.widen, functional.elu_(inner))
            states = self._convolve(stage.shorten, functional.elu_(states))
        return self._convolve(self._sizes.last, functional.elu_(states))

    def _convolve(self, convolution: Convolution, states: Tensor) -> Tensor:
        """A matrix product over the windows, which stays in float32 on a GPU where cuDNN's convolution would not."""
        joined = torch.cat([self._inputs[convolution], states])
        self._inputs[convolution] = joined[len(states) :].clone()
        channels = convolution.inputs
        windows = joined.flatten().unfold(0, convolution.kernel * channels, convolution.stride * channels)
        return self._linear(convolution.key, windows)

    def _transform(self, states: Tensor) -> Tensor:
        """The transformer, on [frames, width]."""
        rotation = self._rotation(len(states))
        visible = self._visible(len(states))
        for layer in self._sizes.layers:
            attended = self._attend(layer, self._norm(f"{layer}.input_layernorm", states), rotation, visible)
            states = states.addcmul(attended, self._weights[f"{layer}.self_attn_layer_scale.scale"])
            inner = self._linear(f"{layer}.mlp.fc1", self._norm(f"{layer}.post_attention_layernorm", states))
            update = self._linear(f"{layer}.mlp.fc2", functional.gelu(inner))
            states = states.addcmul(update, self._weights[f"{layer}.mlp_layer_scale.scale"])
        self._frames_heard += len(states)
        return states

    def _rotation(self, count: int) -> Rotation:
        """The angles are in float64, since float32 would blur the positions of a long recording."""
        width = self._sizes.head_dim
        speeds = self._sizes.rope_parameters.rope_theta ** -(np.arange(0, width, 2) / width)
        angles = np.outer(self._frames_heard + np.arange(count), speeds)
        cos, sin = self._ops.upload(np.array([np.cos(angles), np.sin(angles)], np.float32))
        return cos, sin

    def _visible(self, count: int) -> Tensor:
        """Which of the remembered and the new frames each new frame attends to, [new, remembered + new]."""
        window = self._sizes.sliding_window
        remembered = min(self._frames_heard, window - 1)
        everything = torch.ones(count, remembered + count, dtype=torch.bool, device=self._ops.device)
        return everything.tril(remembered).triu(remembered - window + 1)

    def _attend(self, layer: str, states: Tensor, rotation: Rotation, visible: Tensor) -> Tensor:
        shape = len(states), -1, self._sizes.head_dim
        query, key, value = (self._linear(f"{layer}.self_attn.{part}_proj", states).view(shape) for part in "qkv")
        queries = self._ops.rotate(query, rotation).transpose(0, 1)
        keys = torch.cat([self._keys[layer], self._ops.rotate(key, rotation).transpose(0, 1)], 1)
        values = torch.cat([self._values[layer], value.transpose(0, 1)], 1)
        forgotten = max(0, keys.shape[1] - self._sizes.sliding_window + 1)
        self._keys[layer] = keys[:, forgotten:]
        self._values[layer] = values[:, forgotten:]
        attended = functional.scaled_dot_product_attention(queries[None], keys[None], values[None], visible)
        return self._linear(f"{layer}.self_attn.o_proj", attended[0].transpose(0, 1).flatten(1))

    def _linear(self, key: str, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self._weights[f"{key}.weight"], self._weights.get(f"{key}.bias"))

    def _norm(self, key: str, states: Tensor) -> Tensor:
        weight = self._weights[f"{key}.weight"]
        return functional.layer_norm(states, weight.shape, weight, self._weights[f"{key}.bias"], self._sizes.norm_eps)
