"""A frozen linear layer, with room for a LoRA adapter beside it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from egocache.devices import is_nvidia


class _WideningProduct(torch.autograd.Function):
    """Widens the frozen weight again in the backward pass. Autograd would keep every widened copy until then."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return functional.linear(inputs, weight.to(inputs.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.saved_tensors[0].to(gradient.dtype), None, None


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # in the checkpoint's dtype where that is narrower than the arithmetic's, which halves the memory
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None = None  # down and up

    def __call__(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        if inputs.requires_grad and inputs.dtype != self.weight.dtype:
            outputs = _WideningProduct.apply(inputs, self.weight, bias)
        else:
            outputs = functional.linear(inputs, self.weight.to(inputs.dtype), bias)
        if self.low_rank is None:
            return outputs
        down, up = (half.to(inputs.dtype) for half in self.low_rank)
        return outputs.addmm_(inputs @ down.T, up.T)

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        """Add the outputs, less the bias, to a float32 `total`. They are never rounded to the inputs' dtype."""
        if not is_nvidia(inputs.device):  # others may lack a product with a wider result
            inputs = inputs.to(total.dtype)
        wider: dict[str, Any] = {} if inputs.dtype == total.dtype else {"out_dtype": total.dtype}
        torch.addmm(total, inputs, self.weight.to(inputs.dtype).T, out=total, **wider)
        if self.low_rank is not None:
            down, up = (half.to(inputs.dtype) for half in self.low_rank)
            torch.addmm(total, inputs @ down.T, up.T, out=total, **wider)
