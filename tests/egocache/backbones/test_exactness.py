"""Every stream against stock transformers run once a cutoff, in float32, before storage."""

import json

import pytest
import torch

from egocache.backbones.qwen import thinker
from tests.support.featurizing import LIMIT, featurize, largest_error, random_media


@pytest.mark.parametrize(
    ("grid", "refresh", "context", "cutoffs"),
    [
        ((2, 3), "ptr", 8, 53),
        ((2, 3), "commit", 5, 40),
        ((2, 3), "ptr", 2, 24),
        ((2, 3), "ptr", 3, 31),
        (None, "commit", 8, 43),
        (None, "ptr", 3, 31),
        (None, "ptr", 12, 62),
    ],
)
def test_global_equals_stock_at_every_cutoff(weights, stock, grid, refresh, context, cutoffs):
    samples, frames = random_media(cutoffs, grid)
    got = featurize(weights, samples, frames, cutoffs, refresh=refresh, context=context)["global"]
    expected = [stock.at_cutoff(samples, frames, n, context, refresh) for n in range(1, cutoffs + 1)]
    assert largest_error(got, expected) < LIMIT


@pytest.mark.parametrize("grid", [(9, 16), (16, 9), (5, 7), (1, 1)])
def test_grids_with_ragged_attention_windows_equal_stock(weights, stock, grid):
    samples, frames = random_media(13, grid)
    rows = featurize(weights, samples, frames, 13, batch=1, layers=5)
    assert largest_error(rows["visual"], [stock.visual(frame) for frame in frames[:6]]) < LIMIT
    assert largest_error(rows["global"], [stock.at_cutoff(samples, frames, n, layers=5) for n in range(1, 14)]) < LIMIT


@pytest.mark.parametrize("streams", [("audio",), ("global", "audio")])
def test_audio_is_the_last_second_encoded_alone(weights, stock, streams):
    samples, _ = random_media(27, None)
    got = featurize(weights, samples, None, 27, batch=2, streams=streams)["audio"]
    assert largest_error(got, [stock.audio(samples[max(0, n - 5) * 3200 : n * 3200]) for n in range(1, 28)]) < LIMIT


def test_one_wrong_position_is_far_over_the_limit(weights, stock, monkeypatch):
    right = thinker.prompt

    def shifted(window, lengths):
        return [(content, start + (content == "audio_end")) for content, start in right(window, lengths)]

    monkeypatch.setattr(thinker, "prompt", shifted)
    samples, frames = random_media(10)
    got = featurize(weights, samples, frames, 10)["global"]
    for n in range(1, 11):
        assert (got[n - 1] - stock.at_cutoff(samples, frames, n)).abs().max() > 10 * LIMIT


def test_bfloat16_is_much_nearer_to_float32_than_to_the_next_cutoff(weights):
    samples, frames = random_media(20)
    exact, rounded = (
        featurize(weights, samples, frames, 20, dtype=d)["global"] for d in (torch.float32, torch.bfloat16)
    )
    assert 0 < (rounded - exact).norm() < 0.2 * exact.diff(dim=0).norm()


@pytest.mark.parametrize("video", [True, False])
def test_a_query_through_the_real_processor_and_chat_template(with_tokenizer, stock, video):
    """The reference builds its own inputs for speed. Here nothing is ours but the media."""
    import transformers

    query, samples, frames = "Will the wearer speak? 说话", *random_media(14, (9, 16) if video else None)
    processor = transformers.Qwen2_5OmniProcessor.from_pretrained(with_tokenizer)
    content = [
        {"type": "video", "video": "-"} if video else {"type": "audio", "audio": "-"},
        {"type": "text", "text": query},
    ]
    template = json.loads((with_tokenizer / "chat_template.json").read_text())["chat_template"]
    turn = [{"role": "user", "content": content}]
    text = processor.tokenizer.apply_chat_template(
        turn, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    got = featurize(with_tokenizer, samples, frames, 14, query=query)["global"]

    for cutoff, slots in ((1, 1), (7, 3), (14, 6)):
        media = {"audio": [samples[: cutoff * 3200]]}
        if video:
            newer = hasattr(processor, "load_audio_from_video")
            flags = (
                {"load_audio_from_video": True, "audio_from_video_indices": [0]}
                if newer
                else {"use_audio_in_video": True}
            )
            media |= {"videos": [frames[:slots]], "fps": 2.0, "do_sample_frames": False, **flags}
        inputs = dict(processor(text=text, return_tensors="pt", **media))
        if cutoff > 10:
            # The processor's mels cross the block boundary. Ours are computed for each block alone, by definition.
            inputs |= {name: x for name, x in stock.inputs(media["audio"][0], None).items() if "feature" in name}
        expected = stock.states(inputs | ({"use_audio_in_video": True} if video else {}), 4)
        assert (got[cutoff - 1] - expected).abs().max() < LIMIT
