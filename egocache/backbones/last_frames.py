"""The last frames of wav2vec2's convolutional encoder, without computing the earlier ones."""

from typing import Any

import torch
from torch import Tensor, nn

from egocache.backbones.transformer.ops import Ops


class LastFrames(nn.Module):
    """The convolutions have no padding, so a frame reads only the 25 ms under it.

    The exception is the first layer's group norm, where there is one. It needs each channel's mean and variance over
    the whole window, and those follow from the sound and the filters without running the convolution.
    """

    def __init__(self, stock: Any, count: int) -> None:
        super().__init__()
        self._layers = stock.conv_layers
        self._count = count
        self._hop = self._span = 1  # the samples from one frame to the next, and under one frame
        for layer in self._layers:
            self._span += (layer.conv.kernel_size[0] - 1) * self._hop
            self._hop *= layer.conv.stride[0]
        self._filters = self._layers[0].conv.weight.detach()[:, 0].cpu().double()

    def forward(self, sound: Tensor, ops: Ops) -> Tensor:
        """[clips, samples] on the CPU, to [clips, frames, width] on the device. A short clip gives fewer frames."""
        frames = (sound.shape[1] - self._span) // self._hop + 1
        start = max(0, frames - self._count) * self._hop
        stop = (frames - 1) * self._hop + self._span
        states = ops.upload(sound[:, None, start:stop].numpy())
        (first, *later) = self._layers
        norm = first.layer_norm
        if isinstance(norm, nn.GroupNorm):
            mean, variance = (ops.upload(moment.float().numpy())[..., None] for moment in self._moments(sound))
            # A bias would only shift the mean, so it is left out of both.
            filtered = nn.functional.conv1d(states, first.conv.weight, None, first.conv.stride)
            scale = norm.weight[:, None] * (variance + norm.eps).rsqrt()
            states = first.activation(torch.addcmul(norm.bias[:, None] - mean * scale, filtered, scale))
        else:
            states = first(states)
        for layer in later:
            states = layer(states)
        return states.mT

    def _moments(self, sound: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of each filter's output, [clips, channels].

        They are taken in float64, since the terms nearly cancel for a filter that passes little of the sound.
        """
        patches = sound.double().unfold(1, self._filters.shape[1], self._layers[0].conv.stride[0])
        centre = patches.mean(1, keepdim=True)
        centred = patches - centre
        covariance = centred.mT @ centred / patches.shape[1]
        return centre[:, 0] @ self._filters.T, (self._filters @ covariance * self._filters).sum(-1)
