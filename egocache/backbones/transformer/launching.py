"""The one place where Triton kernels are launched."""

from typing import Any

import triton


def launch(kernel: triton.KernelInterface, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """A product and the sum after it are rounded once. Triton's own default for that changes between versions."""
    kernel[grid](*arguments, **options, enable_fp_fusion=True)
