"""MiniCPM-o against its authors' outputs on tiny random weights, and against stock parts run once a cutoff."""

import functools
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import WhisperFeatureExtractor

import egocache
import heads
from egocache import EgocacheError, Settings
from egocache.auditing.checks import worst_of_each
from egocache.auditing.model import check_model
from egocache.backbones.checkpoint import FolderCheckpoint, RandomCheckpoint
from egocache.backbones.interface import Past
from egocache.backbones.minicpm import model, stock
from egocache.backbones.minicpm.audio import StreamingMels, heard_in
from egocache.backbones.minicpm.sizes import MINICPM_O, Sizes, frame_size
from egocache.backbones.minicpm.stock import SIDES_THAT_IDEFICS_ROUNDS_OTHERWISE
from egocache.backbones.minicpm.vision import table_places
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.transformer.tree import pack
from egocache.media.audio import frame_samples
from egocache.plan import Sound
from tests.support.checkpoints import keys_read
from tests.support.commands import assert_same_arrays, extract, fit, run
from tests.support.featurizing import DEVICE, LIMIT, featurize, largest_error, random_media
from tests.support.futures import first_change, record
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text, write_wav
from tests.support.minicpm import SMALL
from tests.support.paths import RELEASED

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    RandomCheckpoint(SMALL).save(folder := tmp_path_factory.mktemp("minicpm"))
    return {"backbone": "minicpmo", "weights": folder, "frame_tokens": 144}


@pytest.fixture(scope="module")
def parts(small):
    checkpoint = FolderCheckpoint(small["weights"], Sizes)
    checkpoint.tensor = functools.cache(checkpoint.tensor)  # or each of the many passes reads all the files
    with checkpoint.reference(CPU) as reference:
        return reference


@torch.inference_mode()
def test_both_paths_give_the_authors_outputs(data):
    golden = load_file(data / "minicpm/golden-tiny.safetensors")
    # Its vocabulary is too small for the unit's tokens, which these outputs don't involve.
    config = json.loads((data / "minicpm/golden-tiny-config.json").read_text()) | {"vocab_size": 151_748}
    Path("config.json").write_text(json.dumps(config))
    padded = {"llm.model.embed_tokens.weight": torch.zeros(151_748, 256, dtype=torch.bfloat16)}
    save_file(
        {key: x for key, x in golden.items() if "." in key and "lm_head" not in key} | padded, "model.safetensors"
    )
    checkpoint, pixels = FolderCheckpoint(Path(), Sizes), golden["im24"].permute(1, 2, 0)[None]
    ours = checkpoint.load(Ops(CPU, torch.float32), ["global"], video=True)
    mels = {
        Sound(n, n + len(part) // 20): part
        for n, part in zip((0, 5, 10, 15), golden["mel"][0].T.split(100), strict=True)
    }
    prefixes = pack([range(n) for n in range(1, 21)], lambda _: 1)
    with checkpoint.reference(CPU) as reference:
        outputs = [
            ("a", torch.cat(list(ours.tower([heard_in(list(mels))], mels).values()))),
            ("a", reference.hear(golden["mel"][0])),
            ("v24", ours.see.encode(pixels)[0]),
            ("v24", reference.see(pixels)[0]),
            ("h", ours.language(golden["e"][0], prefixes, torch.arange(20)[:, None], 1).transpose(0, 1)),
            ("h", reference.model.llm.model(inputs_embeds=golden["e"]).last_hidden_state),
        ]
    for name, got in outputs:
        assert (got - golden[name]).abs().max() < 1e-5 * golden[name].abs().max(), name


def test_every_real_key_is_accounted_for(data):
    real = {key: tuple(shape) for key, shape in json.loads((data / "minicpm/shapes-derived.json").read_text()).items()}
    assert Sizes.from_config(json.loads((data / "minicpm/config-assembled.json").read_text())) == MINICPM_O
    assert MINICPM_O.shapes() == real
    assert keys_read(MINICPM_O) == real.keys() - {"llm.lm_head.weight"}


def test_the_prompt_s_ids_spell_its_text(data):
    from transformers import Qwen2Tokenizer

    added = {number: text for text, number in json.loads((data / "minicpm/added_tokens.json").read_text()).items()}
    words = Qwen2Tokenizer.from_pretrained(data / "qwen")
    spelt = {name: "".join(added.get(n) or words.decode([n]) for n in ids) for name, ids in model.TEXT.items()}
    assert "".join(spelt.values()) == (
        "<|im_start|>system\nStreaming Omni Conversation.\n<|audio_start|><|audio_end|><|im_end|>"
        "<unit><image></image><|listen|></unit>"
    )


def test_frames_and_their_position_table(parts):
    assert [frame_size(picture, 0) for picture in ((1080, 1920), (90, 90), (1, 8000))] == [
        (336, 602),
        (448, 448),
        (14, 39998),
    ]
    embeddings, seen = parts.model.vpm.embeddings, {}
    for side in range(1, 71):
        with embeddings.position_embedding.register_forward_pre_hook(
            lambda _, ids, n=side: seen.update({n: ids[0][0]})
        ):
            embeddings(torch.zeros(1, 3, 14, 14 * side), torch.ones(1, 1, side, dtype=torch.bool))
    differing = {side for side, ids in seen.items() if not torch.equal(ids, table_places(1, side, 70))}
    assert differing == SIDES_THAT_IDEFICS_ROUNDS_OTHERWISE


@pytest.mark.parametrize(("grid", "context", "cutoffs"), [((1, 2), 8, 47), (None, 3, 22), ((2, 1), 2, 21)])
def test_the_tree_equals_a_plain_pass_a_cutoff(small, parts, grid, context, cutoffs):
    samples, frames = random_media(cutoffs, grid)
    got = featurize(small["weights"], samples, frames, cutoffs, batch=2, backbone="minicpmo", context=context)
    every = range(1, cutoffs + 1)
    assert largest_error(got["global"], [parts.at_cutoff(samples, frames, n, context) for n in every]) < LIMIT
    assert largest_error(got["audio"], [last_second(parts, samples, n) for n in every]) < LIMIT


def last_second(parts, samples, cutoff):
    start = max(0, cutoff - 5)
    return parts.audio(samples[start * 3200 : cutoff * 3200], Past(start, samples[: start * 3200]))


def test_a_bang_sets_the_floor_for_as_long_as_it_is_buffered(small, parts):
    samples = np.zeros(44 * 16_000, np.float32)
    samples[12 * 16_000 + 4000 :][:4000] = 0.5 * np.sin(np.arange(4000) / 4)
    mels = StreamingMels(Ops(CPU, torch.float32), 80)
    seconds = [4, 5, 12, 13, 29, 30, 39, 40]
    heard = mels(samples, 0, [Sound(5 * second - 5, 5 * second) for second in seconds])
    silence, floor = (-10 + 4) / 4, heard[3].max().item() - 8 / 4
    assert [own[1:].min().item() for own in heard] == pytest.approx([silence] * 3 + [floor] * 4 + [silence])
    assert [own[0].min().item() for own in heard] == pytest.approx([silence] * 4 + [floor] * 4)
    got = featurize(small["weights"], samples, None, 220, backbone="minicpmo", context=2)
    chosen = [24, 25, 26, 61, 62, 65, 149, 150, 199, 200, 201]
    expected = [parts.at_cutoff(samples, None, n, 2) for n in chosen]
    assert largest_error(got["global"][np.array(chosen) - 1], expected) < LIMIT


def test_the_mels_of_a_real_meeting_equal_whisper_s_own_over_the_buffer(data):
    """OpenBMB's streaming processor runs Whisper's extractor over its buffer, which drops 10 s on reaching 30."""
    clips = [data / f"ami/clips/{name}.flac" for name in ("trn00", "tst00")]
    frames = (frame for clip in clips for frame in av.open(clip).decode(audio=0))
    samples = np.concatenate([frame_samples(frame, "", 16_000, None) for frame in frames])
    samples[20 * 16_000 : 23 * 16_000] = 0
    whisper, ours = WhisperFeatureExtractor(), StreamingMels(Ops(CPU, torch.float32), 80)
    for oldest, second in ((0, 5), (0, 12), (0, 21), (0, 22), (0, 24), (0, 29), (10, 30), (10, 39), (20, 40), (30, 55)):
        buffer = samples[16_000 * oldest : 16_000 * second]
        theirs = whisper(buffer, sampling_rate=16_000, padding=False, return_tensors="pt").input_features[0].T[-100:]
        (got,) = ours(samples[: 58 * 16_000], 0, [Sound(5 * second - 5, 5 * second)])
        # Our first frame has the floor of the unit before. The last reaches past the unit, where ours sees zeros.
        torch.testing.assert_close(got[1:-1], theirs[1:-1], atol=2e-3, rtol=0)


def test_a_cache_of_the_first_recipe_opens_and_trains_and_is_never_mixed_with_the_second(small):
    old = shutil.copytree(RELEASED / "minicpm-recipe-1", Path("old"))
    assert egocache.verify(old) == []
    assert "unknown for 2 of 2 recordings" in run("egocache", "info", old).out
    fitted = fit(old, fusion="audio", epochs=1)
    with pytest.raises(EgocacheError, match="computed it differently"):
        heads.Live(fitted, weights=small["weights"])
    with pytest.raises(EgocacheError, match="It still opens and trains heads"):
        extract(write_text("m.csv", "audio", noise_wav("a.wav", 1)), old, streams=["audio"], **small)
    assert extract("m.csv", "qwen", streams=["audio"]).streams["audio"].id == "4d6961a7ca8bbe39204fc0844c266f32"


@pytest.mark.parametrize("files", [False, True], ids=["alone", "with its tokenizer and processor"])
def test_the_reference_has_constants_of_its_own(small, request, monkeypatch, files):
    folder = shutil.copytree(small["weights"], Path("weights"))
    if files:
        data = request.getfixturevalue("data")
        for name in (
            "qwen/vocab.json",
            "qwen/merges.txt",
            "minicpm/tokenizer_config.json",
            "minicpm/added_tokens.json",
        ):
            shutil.copy(data / name, folder)
        shutil.copy(data / "minicpm/preprocessor_config.json", folder)
        # Qwen2.5's files stand in for those that MiniCPM-o shares with it. The reference's own ids must go unused.
        monkeypatch.setitem(stock.PIECES, "<unit>", [0])

    def failures(picture=None):
        settings = Settings(**small | {"weights": folder}, context=2)
        checks = check_model(FolderCheckpoint(folder, Sizes), Ops(CPU, torch.float32), settings, [picture])
        return {check.name for check in checks if not check.passed}

    assert failures((9, 16)) == set()
    with monkeypatch.context() as patch:
        patch.setitem(model.TEXT, "listen", (151706, 151684))
        assert "language model, a layer in float32" in failures()
    with monkeypatch.context() as patch:
        patch.setattr("egocache.backbones.minicpm.audio.SPAN", 7)
        assert "audio tower, a layer in float32" in failures()
    monkeypatch.setattr("egocache.backbones.minicpm.sizes.FRAME_SIDE", 56)
    assert failures((9, 16)) == {"frame sizes that differ"}


def test_causality_at_the_phases_of_a_unit(small, tmp_path, monkeypatch):
    monkeypatch.setattr("egocache.backbones.minicpm.sizes.FRAME_SIDE", 56)
    small = small | {"seconds": 5, "context": 2}
    before = record(tmp_path / "before", **small)
    for cutoff in (1, 5, 13, 14, 15):
        changes = first_change(before, record(tmp_path / str(cutoff), ("sound", "picture"), 200 * cutoff, **small))
        assert (changes["global"], changes["audio"]) == (cutoff, cutoff)
    # A unit shows its first slot, so a picture that changes later waits for the next unit.
    assert first_change(before, record(tmp_path / "seen", ("picture",), 3200, **small))["global"] == 20


@pytest.mark.slow
def test_the_fused_kernels_pass_the_short_audit(small, monkeypatch):
    kernels = pytest.importorskip("egocache.backbones.transformer.kernels")
    monkeypatch.setattr("egocache.backbones.minicpm.sizes.FRAME_SIDE", 28)
    checkpoint, fused = FolderCheckpoint(small["weights"], Sizes), kernels.FusedOps(DEVICE, torch.float32)
    monkeypatch.setattr(checkpoint, "choose_ops", lambda *_, **__: fused)
    checks = worst_of_each(check_model(checkpoint, fused, Settings(**small, context=2), [(9, 9)]))
    assert [check.name for check in checks if not check.passed] == ["frame sizes that differ"]  # as they were shrunk
    assert len(checks) == 5


@pytest.mark.slow
def test_a_redone_minute_gets_its_whole_window(small):
    samples = np.random.default_rng(0).integers(-3, 4, 62 * 16_000, np.int16)
    samples[42 * 16_000 :][:800] *= 10_000  # before the window, and still in the buffer
    manifest = write_text("m.csv", "audio", write_wav("a.wav", samples, 16_000))
    whole = extract(manifest, "whole", {"batch": 1}, **small)
    (shutil.copytree("whole", Path("mended")) / "recordings/a/features.zarr/global/c/1/0/0").unlink()
    assert_same_arrays(extract(manifest, "mended", {"batch": 1}, **small), whole)
    checks = egocache.audit("whole", egocache.Inputs(manifest=manifest), weights=small["weights"], samples=2)
    assert [str(check) for check in checks if not check.passed] == []


def test_the_commands_and_both_audits(small, monkeypatch):
    write_media("v.mkv", noise_frames(2), [(0, np.random.default_rng(0).integers(-999, 999, 96_000, np.int16))])
    flags = "--manifest", write_text("m.csv", "video", "v.mkv"), "--weights", small["weights"]
    assert "NOT audited" not in (result := run("egocache", "extract", *flags, "--backbone", "minicpmo")).err
    assert result.out.endswith("caches/m-minicpmo\n")
    assert "passed all 12 checks" in run("egocache", "audit", "caches/m-minicpmo", *flags, "--samples", 2).out
    right = model.prompt
    monkeypatch.setattr(model, "prompt", lambda window: [{"listen": "opening"}.get(x, x) for x in right(window)])
    assert run("egocache", "extract", *flags, "--backbone", "minicpmo", "--out", "wrong").status == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streams": ["global", "visual"]}, "minicpmo gives no visual stream; name a --visual-encoder"),
        ({"streams": ["people"]}, "minicpmo gives no people stream"),
        ({"refresh": "commit"}, "--refresh has nothing to act on in minicpmo"),
        ({"query": "Who?"}, "--query has nothing to act on"),
        ({"frame_tokens": 40}, "--frame-tokens has nothing to act on"),
    ],
)
def test_what_it_cannot_give_is_refused_by_name(options, message):
    with pytest.raises(EgocacheError, match=message):
        Settings(backbone="minicpmo", **options)
