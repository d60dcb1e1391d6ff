"""The Triton kernels, compiled for cards that need not be here."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.paths import CHECKOUT

pytest.importorskip("triton")
CONSUMER_SHARED_BYTES = 101_376  # of a block on sm_86, sm_89 and sm_120
SOURCE = "\n".join(path.read_text() for path in CHECKOUT.glob("egocache/**/*.py"))


def test_every_kernel_is_launched_from_one_place():
    kernels = re.findall(r"@triton\.jit.*\ndef (\w+)", SOURCE)
    assert "_attend" in kernels
    assert not [name for name in kernels if re.search(rf"\b{name}(\[|\.run\b)", SOURCE)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_kernel_fits_a_consumer_card_and_rounds_as_it_asks(dtype):
    """All backbones have heads as wide as the 3B's in the language model, and none has wider ones."""
    command = sys.executable, "-m", "tests.support.kernel_builds", "86", dtype, "qwen3b"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    printed = subprocess.check_output(command, cwd=CHECKOUT, env=environment, text=True)
    built = list(map(json.loads, printed.splitlines()))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+)", SOURCE))
    assert {kernel["kernel"] for kernel in built} == launched - {"_gated_product"}  # which only Hopper runs
    assert [kernel for kernel in built if kernel["shared"] > CONSUMER_SHARED_BYTES or not kernel["fuses"]] == []
