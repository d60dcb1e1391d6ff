"""Qwen's packed prompts against the ids of its stock processor and the positions of its stock model."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from egocache import plan
from egocache.auditing.checks import LAYER_CUTOFF, Check, noise
from egocache.backbones.qwen import thinker
from egocache.backbones.qwen.audio import STEP_TOKENS
from egocache.backbones.qwen.sizes import TOKEN_PIXELS
from egocache.backbones.qwen.stock import StockThinker
from egocache.backbones.rows import Picture
from egocache.plan import Segment, Sound
from egocache.settings import Settings


def check_prompts(
    stock: StockThinker, settings: Settings, size: Picture | None, query: Sequence[int]
) -> Iterator[Check]:
    """What each cutoff's last token can see in the packed tree: in warm-up, then at every phase of a block."""
    moved = plan.count_blocks(settings.context * plan.STEPS_PER_SECOND)
    cutoffs = [1, LAYER_CUTOFF, *range(moved * plan.BLOCK_STEPS + 1, (moved + 1) * plan.BLOCK_STEPS + 1)]
    windows = [plan.window(cutoff, settings.context, settings.refresh, size is not None) for cutoff in cutoffs]
    config = stock.model.config
    ids: dict[Segment | str, np.ndarray] = {name: np.array(text) for name, text in thinker.text_pieces(query).items()}
    for segment in {segment for window in windows for segment in window}:
        if isinstance(segment, Sound):
            ids[segment] = np.full((segment.stop - segment.start) * STEP_TOKENS, config.audio_token_id)
        else:
            ids[segment] = np.full([side // TOKEN_PIXELS for side in size or ()], config.video_token_id)
    shapes = {content: tokens.shape for content, tokens in ids.items()}
    tree, positions = thinker.lay_out(windows, shapes)
    tokens = np.concatenate([ids[content].ravel() for content, _ in tree.pieces])
    media = noise(moved + 1, size)
    for cutoff, last in zip(cutoffs, tree.last_tokens, strict=True):
        inputs = stock.cutoff_inputs(*media, cutoff, settings.context, settings.refresh, query)
        processed = stock.processed_ids(*media, cutoff, settings.context, settings.query)
        seen = (tree.visibility.start <= last) & (last < tree.visibility.end)
        theirs = (inputs["input_ids"] if processed is None else processed).T.numpy()
        for name, got, expected in (
            ("token ids that differ", tokens[seen, None], theirs),
            ("positions that differ", positions[seen], stock.positions(inputs)[:, 0].T.numpy()),
        ):
            wrong = int((got != expected).any(1).sum()) if got.shape == expected.shape else math.inf
            yield Check(name, wrong, 0, f"cutoff {cutoff}" if wrong else "")
