"""A language model that resumes its prompts, against one that runs each whole."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from egocache import Settings, plan
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.minicpm.sizes import MINICPM_O
from egocache.backbones.qwen.sizes import TINY
from egocache.backbones.transformer.language import LanguageModel
from egocache.backbones.transformer.ops import Ops
from egocache.live.resuming import Resuming
from egocache.plan import FramePair
from tests.support.featurizing import DEVICE
from tests.support.minicpm import SMALL

UNITS = {"tiny": 10, "minicpmo": 5}


def load(backbone):
    checkpoint = RandomCheckpoint(TINY if backbone == "tiny" else SMALL)
    return checkpoint.load(Ops(DEVICE, torch.float32), ["global"], True)


class Media(dict):
    """Random stand-ins for what the towers give. MiniCPM-o's sounds are mels, which don't change as a tail grows."""

    def __init__(self, backbone, grid=(2, 3)):
        self.generator = torch.Generator().manual_seed(0)
        self.frame = (*grid, TINY.text.width) if backbone == "tiny" else (SMALL.queries, SMALL.text.width)
        self.step = (5, TINY.text.width) if backbone == "tiny" else (20, MINICPM_O.mels)
        self.sound = torch.randn(200, *self.step, generator=self.generator)

    def __missing__(self, segment):
        if isinstance(segment, FramePair):
            self[segment] = torch.randn(self.frame, generator=self.generator).to(DEVICE)
        else:
            self[segment] = self.sound[segment.start : segment.stop].flatten(0, 1).to(DEVICE)
        return self[segment]

    def of(self, window):
        return {segment: self[segment] for segment in window}


def window_at(cutoff, settings, video=True):
    return plan.window(cutoff, settings.context, settings.refresh, video, UNITS[settings.backbone])


@torch.inference_mode()
def assert_resumes(model, settings, cutoffs, video=True):
    resuming = Resuming(model.think, model.language, settings)
    media = Media(settings.backbone)
    for cutoff in cutoffs:
        window = window_at(cutoff, settings, video)
        expected = model.think([window], media.of(window), 2)
        torch.testing.assert_close(resuming([window], media.of(window), 2), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("video", [True, False], ids=["video", "sound"])
@pytest.mark.parametrize(
    ("backbone", "refresh", "context"),
    [("tiny", "ptr", 2), ("tiny", "ptr", 6), ("tiny", "commit", 4), ("minicpmo", "ptr", 3)],
)
def test_each_state_is_that_of_the_whole_prompt_whichever_cutoffs_are_left_out(backbone, refresh, context, video):
    steady = range(1, 5 * context + 14)
    patchy = steady.stop + np.flatnonzero(np.random.default_rng(context).random(45) < 0.3)
    settings = Settings(backbone=backbone, refresh=refresh, context=context)
    assert_resumes(load(backbone), settings, [*steady, *patchy.tolist()], video)


def test_the_fused_kernels_resume_too():
    kernels = pytest.importorskip("egocache.backbones.transformer.kernels", reason="Triton is not installed")
    shallow = RandomCheckpoint(replace(TINY, text=replace(TINY.text, layers=2)))  # the interpreter is slow
    model = shallow.load(kernels.FusedOps(DEVICE, torch.float32), ["global"], True)
    assert_resumes(model, Settings(backbone="tiny", context=4), [18, 19, 21])


@torch.inference_mode()
def test_a_block_takes_no_more_tokens_than_in_an_extraction_and_no_cutoff_takes_a_window(monkeypatch):
    counts = []
    run = LanguageModel.__call__

    def counted(self, embeddings, *rest):
        counts.append(len(embeddings))
        return run(self, embeddings, *rest)

    monkeypatch.setattr(LanguageModel, "__call__", counted)
    model = load("tiny")
    settings = Settings(backbone="tiny")
    media = Media("tiny", grid=(9, 16))
    resuming = Resuming(model.think, model.language, settings)
    windows = [window_at(cutoff, settings) for cutoff in range(1, 61)]
    for window in windows:
        resuming([window], media.of(window), 1)
    model.think(windows[50:], media, 1)
    *live, extracted = counts[50:]
    assert sum(live) == extracted
    assert max(live) < extracted / 7


@torch.inference_mode()
def test_an_overflow_spoils_no_later_cutoff():
    model = load("tiny")
    settings = Settings(backbone="tiny", context=4)
    media = Media("tiny")
    resuming = Resuming(model.think, model.language, settings)
    spoilt = window_at(6, settings)
    infinite = {segment: tokens * torch.inf for segment, tokens in media.of(spoilt).items()}
    assert resuming([spoilt], infinite, 1).isnan().all()
    window = window_at(7, settings)
    torch.testing.assert_close(resuming([window], media.of(window), 1), model.think([window], media.of(window), 1))
