"""The short audit: our model against stock transformers, on any weights, where rounding can't hide a fault."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egocache import plan
from egocache.auditing.checks import (
    LAYER_CUTOFF,
    Check,
    describe_failure,
    noise,
    relative_error,
    worst_of_each,
)
from egocache.auditing.conditions import audit_conditions
from egocache.backbones.blame import raised_by_transformers
from egocache.backbones.checkpoint import Checkpoint
from egocache.backbones.choice import release_of
from egocache.backbones.fixed_inputs import with_channels
from egocache.backbones.interface import Model, Past, Reference, Weights
from egocache.backbones.rows import Picture
from egocache.backbones.transformer.layers import Layer
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.residual import Residual
from egocache.errors import EgocacheError, log
from egocache.features.hearing import as_heard
from egocache.files import remembered
from egocache.plan import FramePair, Segment, Sound
from egocache.settings import Settings, earshot_of, frame_size_of
from egocache.store.format import Audit

LAYER_LIMIT = 1e-3
LAYER_PAST_BLOCKS = 3  # of sound before the checked cutoff, which is enough for MiniCPM-o's floor to follow it
ENCODER_BATCH = 3  # windows or frames that an encoder takes together, and its reference takes alone
STATE_BLOCKS = 6  # of sound for an encoder with state, which is more than Mimi attends to
STATE_PIECES = (1, 1, 13)  # the steps that it is given at first, before it gets all the rest
Size = Picture | None  # of the frames


def audit_before_use(checkpoint: Weights, ops: Ops, settings: Settings, pictures: Collection[Size]) -> Audit:
    """Stops on any disagreement, and on any exception but one from inside transformers."""
    # A function has no stock version, and is always checked for state when it is opened.
    if not release_of(settings).architecture.has_stock:
        return "passed"
    untried = ops.device.type == "mps"
    checks: list[Check] = []
    failure = None
    conditions = None if untried else audit_conditions(checkpoint, ops, settings, pictures)
    if conditions and remembered.recall("audits", conditions):
        return "passed"
    skipping = "Try --plain. With --no-audit, the command goes on without this check."
    advice = "Give --device cpu." if untried else skipping
    try:
        for check in check_model(checkpoint, ops, settings, pictures):
            checks.append(check)
    except (EgocacheError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not raised_by_transformers(error):
            error.add_note(f"This is a bug in egocache, met while it audited the model. {advice}")
            raise
        failure = describe_failure(error)
    failed = [str(check) for check in worst_of_each(checks) if not check.passed]
    if failed:
        heading = "the model disagrees with stock transformers on these weights, so it was not used:"
        raise EgocacheError("\n".join([heading, *failed, advice]))
    if failure and untried:
        raise EgocacheError(f"mps is used only after an audit, and {failure}. {advice}")
    if failure:
        log.warning(f"the weights were NOT audited in full: {failure}")
        return "incomplete"
    # A file that was edited while the audit ran may not be the one that it read.
    if conditions and conditions == audit_conditions(checkpoint, ops, settings, pictures):
        remembered.remember("audits", conditions, "passed")
    return "passed"


def check_model(checkpoint: Weights, ops: Ops, settings: Settings, pictures: Collection[Size]) -> Iterator[Check]:
    """The arithmetic comes first, so that it is checked even where the stock processor then fails."""
    sizes = {picture: frame_size_of(settings, picture) for picture in pictures}
    size = next(filter(None, sizes.values()), None)
    stock: Any
    building = ThreadPoolExecutor(1)
    # The float32 kernels are built while transformers is imported. Each takes seconds.
    built = building.submit(checkpoint.choose_ops, ops.device, torch.float32, ops.name == Ops.name)
    with building, checkpoint.reference(ops.device) as stock:
        exact = built.result()
        checks: list[Check] = []
        if isinstance(checkpoint, Checkpoint):
            model = _load_comparing(stock, checkpoint, exact, settings, size, checks)
        else:
            model = checkpoint.load(exact, settings.streams, size is not None)
        # A backbone's layers are compared as they run, on one input. Its batches are left to the long audit.
        batch = 1 if isinstance(checkpoint, Checkpoint) else ENCODER_BATCH
        if release_of(settings).architecture.has_state:
            outputs = [_check_listener(stock, model, settings)]
        else:
            outputs = _check_outputs(stock, model, settings, size, checkpoint.tokenize(settings.query), batch)
        yield from (*checks, *outputs)
        prompt_check = release_of(settings).architecture.prompt_check
        if "global" in settings.streams and prompt_check:
            query = checkpoint.tokenize(settings.query)
            for shown in {size, None} & set(sizes.values()):
                yield from resolve_name(prompt_check)(stock, settings, shown, query)
        if set(settings.streams) != {"audio"}:
            yield from _check_frame_sizes(stock, settings, sizes)


def _check_frame_sizes(stock: Reference, settings: Settings, sizes: dict[Size, Size]) -> Iterator[Check]:
    for picture, ours in sizes.items():
        theirs = picture and stock.frame_size(picture, settings.frame_tokens)
        if theirs:
            where = f"{picture} becomes {ours}, and not {theirs}" if ours != theirs else ""
            yield Check("frame sizes that differ", int(ours != theirs), 0, where)


class _Comparing(Loader):
    """Loads a layer only while it runs, holds its output to stock's, and hands stock's on: each is judged alone."""

    def __init__(self, outputs: dict[str, Tensor], checks: list[Check], checkpoint: Checkpoint, ops: Ops, part: str):
        super().__init__(checkpoint, ops, part)
        self._outputs = outputs
        self._checks = checks
        self._title = f"{self.sizes.part_names.get(part)}, a layer in float32"

    def layers(self, name: str, count: int, build: Callable[[str], Layer]) -> list[Callable[..., Residual]]:
        def run(layer: str, *arguments: Any, **options: Any) -> Residual:
            got = build(layer)(*arguments, **options).total()
            expected = self._outputs.pop(self._prefix + layer).to(got.device)
            if len(expected) == len(arguments[1].residual):  # or the prompts differ, which must fail the check
                expected = expected[options.get("keep", slice(None))]
            error = relative_error(got, expected, each_vector=True)
            self._checks.append(Check(self._title, error, LAYER_LIMIT, layer))
            return Residual.of(expected if math.isfinite(error) else got)

        return [partial(run, f"{name}.{number}") for number in range(count)]


@torch.inference_mode()
def _load_comparing(
    stock: Any, checkpoint: Checkpoint, ops: Ops, settings: Settings, size: Size, checks: list[Check]
) -> Model:
    """A model whose layers each add to `checks`. Stock must be run on the same input just before it."""
    outputs: dict[str, Tensor] = {}

    def record(key: str, _module: object, _inputs: object, output: Any) -> None:
        outputs[key] = (output[0] if isinstance(output, tuple) else output).flatten(0, -2).to("cpu", copy=True)

    for name, module in stock.model.named_modules():
        if re.search(r"\.(layers|blocks)\.\d+$", name):
            module.register_forward_hook(partial(record, checkpoint.sizes.hub_key(name)))
    loader = partial(_Comparing, outputs, checks)
    return checkpoint.load(ops, settings.streams, size is not None, settings.query, loader)


def _test_sound(blocks: int, settings: Settings) -> np.ndarray:
    """Noise in the shape that the model takes."""
    return as_heard(with_channels(noise(blocks, None)[0], settings.channels), settings)[0]


@torch.inference_mode()
def _check_listener(stock: Reference, model: Model, settings: Settings) -> Check:
    """It hears in pieces what stock hears at once, while another listener hears other sound in between."""
    samples = _test_sound(STATE_BLOCKS, settings)
    listener = model.listen()
    other = model.listen()
    rows = []
    for piece in np.split(samples, np.cumsum(STATE_PIECES) * plan.STEP_SAMPLES):
        other(samples[-plan.STEP_SAMPLES :])
        rows.append(listener(piece))
    error = relative_error(torch.cat(rows), stock.audio_from_start(samples), each_vector=True)
    return Check("audio, the output in float32", error, LAYER_LIMIT, "")


@torch.inference_mode()
def _check_outputs(
    stock: Reference, model: Model, settings: Settings, size: Size, query: Sequence[int], batch: int
) -> list[Check]:
    window_steps = plan.count_steps(settings.audio_window)
    blocks = plan.count_blocks(max(LAYER_CUTOFF, window_steps + batch))
    samples = _test_sound(blocks, settings)
    _, frames = noise(blocks, size)
    before = min(LAYER_PAST_BLOCKS, earshot_of(settings))
    past = Past(before * plan.BLOCK_STEPS, 3 * _test_sound(before, settings))
    checks = []

    def hear(sounds: Sequence[Sound]) -> Sequence[Tensor]:
        return model.hear(np.concatenate([past.sound, samples]), 0, [sound.later(past.steps) for sound in sounds])

    def compare(stream: str, expected: Tensor, got: Tensor) -> None:
        checks.append(Check(f"{stream}, the output in float32", relative_error(got, expected), LAYER_LIMIT, ""))

    if "global" in settings.streams:
        shown = (LAYER_CUTOFF, settings.context, settings.refresh)
        unit = release_of(settings).architecture.unit
        window = plan.window(*shown, size is not None, unit)
        expected = stock.at_cutoff(samples, frames, *shown, settings.layers, query, past)
        sounds = [segment for segment in window if isinstance(segment, Sound)]
        pairs = [segment for segment in window if isinstance(segment, FramePair)]
        tokens: dict[Segment, Tensor] = dict(zip(sounds, hear(sounds), strict=True))
        if frames is not None:
            tokens.update(zip(pairs, model.see(frames, 0, pairs), strict=True))
        compare("global", expected, model.think([window], tokens, settings.layers)[0])
        return checks
    if "audio" in settings.streams:
        sounds = [Sound(step, step + window_steps) for step in range(batch)]
        windows = [plan.samples_of(sound, samples) for sound in sounds]
        alone = [stock.audio(window, past) for window in windows]
        for expected, got in zip(alone, model.summarise(hear(sounds)), strict=True):
            compare("audio", expected, got)
    if {"visual", "people"} & set(settings.streams) and frames is not None:
        alone = [stock.visual(frame) for frame in frames[:batch]]
        together = model.see(frames, 0, [FramePair(slot, slot) for slot in range(batch)])
        for expected, got in zip(alone, together, strict=True):
            compare("visual", expected, got)
    return checks
