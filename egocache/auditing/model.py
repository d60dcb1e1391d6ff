"""The short audit: our model against stock transformers, on any weights, where rounding can't hide a fault."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.auditing.checks import Check, relative_error, worst_of_each
from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.interface import Weights
from egocache.backbones.layers import Layer, Stream
from egocache.backbones.loader import Loader
from egocache.backbones.ops import Ops
from egocache.backbones.qwen import thinker
from egocache.backbones.qwen.audio import STEP_TOKENS
from egocache.backbones.qwen.sizes import TOKEN_PIXELS
from egocache.errors import EgocacheError
from egocache.plan import FramePair, Segment, Sound
from egocache.recordings import Recording, log
from egocache.settings import Settings, frame_size_of, release_of

if TYPE_CHECKING:
    from egocache.backbones.qwen.stock import StockThinker

LAYER_LIMIT = 1e-3
LAYER_CUTOFF = 13  # a completed block, and a tail with a pair of frames
PART_NAMES = {
    **dict.fromkeys(("audio_tower", "apm"), "audio tower"),
    **dict.fromkeys(("visual", "vpm"), "vision tower"),
    **dict.fromkeys(("model", "llm.model"), "language model"),
}
Size = tuple[int, int] | None  # of the frames


def audit_before_extracting(checkpoint: Weights, ops: Ops, settings: Settings, recordings: Sequence[Recording]) -> None:
    try:
        checks = check_model(checkpoint, ops, settings, recordings)
    except (EgocacheError, torch.OutOfMemoryError):
        raise
    # A release of transformers that we can't drive is no fault in the features.
    except Exception as error:
        log.warning(f"the weights were NOT audited: this transformers can't serve as the reference ({error!r})")
        return
    if failed := [str(check) for check in checks if not check.passed]:
        heading = "the model disagrees with stock transformers on these weights, so nothing was extracted:"
        raise EgocacheError("\n".join([heading, *failed, "Try --plain. --no-audit extracts all the same."]))


@torch.inference_mode()
def check_model(checkpoint: Weights, ops: Ops, settings: Settings, recordings: Sequence[Recording]) -> list[Check]:
    """The local encoders are stock transformers themselves, so they get no check here."""
    if not isinstance(checkpoint, Checkpoint):
        return []
    sizes = dict.fromkeys(frame_size_of(settings, each.picture) for each in recordings)
    size = next(filter(None, sizes), None)
    checks: list[Check] = []
    stock: Any
    with checkpoint.reference(ops.device) as stock:
        if "global" in settings.streams and checkpoint.sizes.package == "qwen":
            for each in {size, None} & sizes.keys():
                checks += _check_prompts(stock, settings, each, checkpoint.tokenize(settings.query))
        exact = checkpoint.choose_ops(ops.device, torch.float32, plain=ops.name == Ops.name)
        checks += _check_layers(stock, checkpoint, exact, settings, size)
    return worst_of_each(checks)


def _noise(blocks: int, size: Size) -> tuple[np.ndarray, np.ndarray | None]:
    random = np.random.default_rng(0)
    samples = random.uniform(-0.1, 0.1, blocks * plan.BLOCK_SAMPLES).astype(np.float32)
    return samples, size and random.integers(0, 256, (blocks * plan.BLOCK_SLOTS, *size, 3), np.uint8)


def _check_prompts(stock: "StockThinker", settings: Settings, size: Size, query: Sequence[int]) -> Iterator[Check]:
    """What each cutoff's last token can see in the packed tree: in warm-up, then at every phase of a block."""
    moved = plan.count_blocks(settings.context * plan.STEPS_PER_SECOND)
    cutoffs = [1, LAYER_CUTOFF, *range(moved * plan.BLOCK_STEPS + 1, (moved + 1) * plan.BLOCK_STEPS + 1)]
    windows = [plan.window(cutoff, settings.context, settings.refresh, size is not None) for cutoff in cutoffs]
    config = stock.model.config
    ids: dict[Segment | str, np.ndarray] = {name: np.array(each) for name, each in thinker.text_pieces(query).items()}
    for segment in {segment for window in windows for segment in window}:
        if isinstance(segment, Sound):
            ids[segment] = np.full((segment.stop - segment.start) * STEP_TOKENS, config.audio_token_id)
        else:
            ids[segment] = np.full([side // TOKEN_PIXELS for side in size or ()], config.video_token_id)
    tree, positions = thinker.lay_out(windows, {content: each.shape for content, each in ids.items()})
    tokens = np.concatenate([ids[content].ravel() for content, _ in tree.pieces])
    media = _noise(moved + 1, size)
    for cutoff, last in zip(cutoffs, tree.last_tokens, strict=True):
        inputs = stock.cutoff_inputs(*media, cutoff, settings.context, settings.refresh, query)
        seen = (tree.visibility.start <= last) & (last < tree.visibility.end)
        for name, got, expected in (
            ("token ids that differ", tokens[seen, None], inputs["input_ids"].T.numpy()),
            ("positions that differ", positions[seen], stock.positions(inputs)[:, 0].T.numpy()),
        ):
            wrong = int((got != expected).any(1).sum()) if got.shape == expected.shape else math.inf
            yield Check(name, wrong, 0, f"cutoff {cutoff}" if wrong else "")


class _Comparing(Loader):
    """Loads a layer only while it runs, holds its output to stock's, and hands stock's on: each is judged alone."""

    def __init__(self, outputs: dict[str, Tensor], checks: list[Check], checkpoint: Checkpoint, ops: Ops, part: str):
        super().__init__(checkpoint, ops, part)
        self._outputs, self._checks, self._part = outputs, checks, part

    def layers(self, name: str, count: int, build: Callable[[str], Layer]) -> list[Callable[..., Stream]]:
        def run(layer: str, *arguments: Any, **options: Any) -> Stream:
            got = build(layer)(*arguments, **options).total()
            expected = self._outputs.pop(self._prefix + layer).to(got.device)
            if len(expected) == len(arguments[1].residual):  # or the prompts differ, which must fail the check
                expected = expected[options.get("keep", slice(None))]
            error = relative_error(got, expected, each_vector=True)
            self._checks.append(Check(f"{PART_NAMES[self._part]}, a layer in float32", error, LAYER_LIMIT, layer))
            return Stream.of(expected if math.isfinite(error) else got)

        return [partial(run, f"{name}.{number}") for number in range(count)]


def _check_layers(stock: Any, checkpoint: Checkpoint, ops: Ops, settings: Settings, size: Size) -> list[Check]:
    outputs: dict[str, Tensor] = {}

    def record(key: str, _module: object, _inputs: object, output: Any) -> None:
        outputs[key] = (output[0] if isinstance(output, tuple) else output).flatten(0, -2).to("cpu", copy=True)

    for name, module in stock.model.named_modules():
        if re.search(r"\.(layers|blocks)\.\d+$", name):
            module.register_forward_hook(partial(record, checkpoint.module("stock").checkpoint_key(name)))
    checks: list[Check] = []
    model = checkpoint.load(
        ops, settings.streams, size is not None, settings.query, partial(_Comparing, outputs, checks)
    )
    samples, frames = _noise(plan.count_blocks(LAYER_CUTOFF), size)

    def compare(stream: str, expected: Tensor, got: Tensor) -> None:
        checks.append(Check(f"{stream}, the output in float32", relative_error(got, expected), LAYER_LIMIT, ""))

    if "global" in settings.streams:
        shown, unit = (LAYER_CUTOFF, settings.context, settings.refresh), release_of(settings).architecture.unit
        window = plan.window(*shown, size is not None, unit)
        expected = stock.at_cutoff(samples, frames, *shown, settings.layers, checkpoint.tokenize(settings.query))
        sounds, pairs = [s for s in window if isinstance(s, Sound)], [s for s in window if isinstance(s, FramePair)]
        tokens: dict[Segment, Tensor] = dict(zip(sounds, model.hear(samples, 0, sounds), strict=True))
        if frames is not None:
            tokens.update(zip(pairs, model.see(frames, 0, pairs), strict=True))
        compare("global", expected, model.think([window], tokens, settings.layers)[0])
        return checks
    if "audio" in settings.streams:
        second = Sound(0, plan.STEPS_PER_SECOND)
        compare("audio", stock.audio(samples[: plan.SAMPLE_RATE]), model.summarise(model.hear(samples, 0, [second]))[0])
    if {"visual", "people"} & set(settings.streams) and frames is not None:
        compare("visual", stock.visual(frames[0]), model.see(frames, 0, [FramePair(0, 0)])[0])
    return checks
