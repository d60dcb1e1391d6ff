"""The language model over a sliding window, running each token once.

A window grows for a while, and each cutoff's prompt then starts as the last one did. So only its new segments, its
tail and the query are run. When the window slides, every token gets a new position and has to be run again. That is
done beforehand, a little at each cutoff that has no new frame to encode.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from egocache import plan
from egocache.backbones.choice import release_of
from egocache.backbones.interface import Think
from egocache.backbones.transformer.kept import KeyStore, Resumption
from egocache.backbones.transformer.language import LanguageModel
from egocache.backbones.transformer.tree import Packer, pack
from egocache.plan import FramePair, Segment, Sound
from egocache.settings import Settings


class Resuming:
    """A model's `think` for one recording's cutoffs, given one at a time and in order. Some may be left out."""

    def __init__(self, think: Think, language: LanguageModel, settings: Settings) -> None:
        self._think = think
        self._settings = settings
        self._unit = release_of(settings).architecture.unit
        self._store = KeyStore(language)
        self.forget()

    @torch.inference_mode()
    def forget(self) -> None:
        """Empty the store, as for a new recording."""
        self._store.tensor.zero_()
        self._stored: Sequence[Segment] = []  # the segments of the present window whose keys are in the store
        self._stored_ahead: Sequence[Segment] = []  # and those of the window after the next slide

    def __call__(
        self, windows: Sequence[Sequence[Segment]], media: Mapping[Segment, Tensor], layers: int, pack: Packer = pack
    ) -> Tensor:
        (window,) = windows
        if _count_shared(window, self._stored_ahead):
            self._store.promote()
            self._stored = self._stored_ahead
            self._stored_ahead = []
        windows = [window]
        spans = [range(_count_shared(window, self._stored), len(window))]
        # The last sound is the tail, or at least has nothing after it yet, and some models' tokens depend on that.
        self._stored = window[:-1]

        ahead, due = self._due_ahead(window)
        span = range(_count_shared(ahead, self._stored_ahead), due)
        if span:
            windows.append(ahead)
            spans.append(span)
            self._stored_ahead = ahead[:due]
        states = self._think(windows, media, layers, Resumption(self._store, tuple(spans)))
        if not states.isfinite().all():  # an overflow must not outlive its cutoff
            self.forget()
        return states

    def _due_ahead(self, window: Sequence[Segment]) -> tuple[Sequence[Segment], int]:
        """This window without what the next slide drops, and how many of its segments should be stored by now."""
        tail = window[-1]
        assert isinstance(tail, Sound)
        cutoff = tail.stop
        context = self._settings.context
        boundary = plan.first_step(cutoff, context, self._unit) + context * plan.STEPS_PER_SECOND
        quiet = [step for step in range(boundary - self._unit + 1, boundary + 1) if plan.new_slot(step) is None]
        if cutoff not in quiet:
            return [], 0
        has_video = isinstance(window[0], FramePair)
        slid = plan.window(boundary + 1, context, self._settings.refresh, has_video, self._unit)
        if slid[0] not in window:
            return [], 0
        ahead = window[window.index(slid[0]) :]
        whole_units = len(slid) - 1 - has_video
        due = whole_units * (quiet.index(cutoff) + 1) // len(quiet)
        return ahead, min(due, _count_shared(ahead[:-1], slid))


def _count_shared(window: Sequence[Segment], other: Sequence[Segment]) -> int:
    """How many segments two windows have in common at their start."""
    count = 0
    while count < min(len(window), len(other)) and window[count] == other[count]:
        count += 1
    return count
