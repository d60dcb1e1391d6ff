"""LoRA through the packed tree, held to peft round stock transformers."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector

import egocache
import heads
from egocache import EgocacheError, Inputs, Tunable, tuning
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.qwen.sizes import frame_size
from egocache.backbones.qwen.stock import StockThinker
from egocache.backbones.weights.lora import CONFIG, HISTORY, TENSORS, Adapter
from egocache.datasets import read_dataset
from egocache.features.placement import place
from egocache.media import spool
from egocache.media.blocks import read_blocks
from egocache.media.decoders import Decoders
from egocache.sample import write_sample
from heads import Tuning
from heads.batches.paths import CachePaths
from heads.training import lora
from heads.training.checkpoint import TuningCheckpoint
from heads.tuning import PlannedTuning
from tests.support.commands import SMALL_FLAGS, arrays, assert_same_arrays, extract, fit, run
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text
from tests.support.minicpm import SMALL
from tests.support.tampering import flip

peft = pytest.importorskip("peft")

QUIET = heads.Execution(progress=False, audit=False)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """Four files of 3 s, each with an onset of the wearer, and their cache."""
    write_sample(root := tmp_path_factory.mktemp("short"), 0.25, 144)
    for path in root.glob("*/*/Session_5/02-*"):
        path.unlink()
    for number, path in enumerate(sorted(root.glob("*/Speech_Transcriptions/*/*.json"))):
        turns = [(3, 2, 12 + 2 * number), (2, 24 + 2 * number, 46), (4, 48, 58 - number)]
        speech = [{"Participant_ID": person, "Start_Frame": start, "End_Frame": end} for person, start, end in turns]
        path.write_text(json.dumps(speech))
    return root, extract(Inputs(dataset="easycom", root=root), tmp_path_factory.mktemp("cache")).path


@pytest.fixture
def root(short):
    return short[0]


@pytest.fixture
def cache_copy(short, tmp_path):
    return shutil.copytree(short[1], tmp_path / "cache")


@pytest.fixture
def clip():
    write_media("v.mkv", noise_frames(4.6))
    return Inputs(manifest=write_text("m.csv", "video,audio", f"v.mkv,{noise_wav('a.wav', 4.6)}"))


@pytest.fixture
def small_minicpm(monkeypatch):
    monkeypatch.setattr("egocache.backbones.minicpm.sizes.FRAME_SIDE", 56)
    RandomCheckpoint(SMALL).save(Path("weights"))
    Path("weights/preprocessor_config.json").write_text('{"scale_resolution": 56}')
    return {"backbone": "minicpmo", "weights": "weights", "frame_tokens": 144, "context": 2}


def tunable(clip, moved=True, settings=None, **options):
    torch.manual_seed(0)
    settings = {"context": 4} | (settings or {})
    model = Tunable(
        extract(clip, "frozen", **settings), clip, ["v"], rank=2, weights=settings.get("weights"), **options
    )
    for each in model.parameters.values() if moved else ():
        each.data.normal_(0, 0.02)
    model.save("adapter")
    return model


def states(model):
    (passes,) = model.passes([[("v", 0)]])
    assert [len(each.rows) for each in passes] == [10, 10, 3]
    return torch.cat([each.states() for each in passes]).cpu()


def test_a_fresh_adapter_changes_nothing(clip):
    model = tunable(clip, moved=False)
    frozen, adapted = egocache.open_cache("frozen"), extract(clip, "adapted", context=4, adapter="adapter")
    assert_same_arrays(adapted, frozen)
    assert [name for name, stream in adapted.streams.items() if stream.id != frozen.streams[name].id] == ["global"]
    np.testing.assert_allclose(states(model).detach(), frozen.recordings["v"].read("global"), atol=1e-4)


@pytest.mark.parametrize("backbone", ["tiny", "minicpmo"])
def test_blocks_of_two_recordings_at_the_same_times_stay_apart_in_one_call(backbone, small_minicpm):
    for seed, name in enumerate("ab"):
        write_media(f"{name}.mkv", noise_frames(2.6, seed))
        noise_wav(f"{name}.wav", 2.6, seed=seed)
    inputs = Inputs(manifest=write_text("m.csv", "video,audio", "a.mkv,a.wav", "b.mkv,b.wav"))
    settings = small_minicpm if backbone == "minicpmo" else {"context": 4}
    model = Tunable(extract(inputs, "frozen", **settings), inputs, ["a", "b"], weights=settings.get("weights"))
    ((a0, a1, b0, b1),) = model.passes([[("a", 0), ("b", 0)]])
    assert (a0.states() - b0.states()).abs().max() > 0.1
    shuffled = b1, a0, a1, b0
    torch.testing.assert_close(model.states(shuffled), [each.states() for each in shuffled], atol=1e-4, rtol=0)


def test_a_long_file_is_decoded_once_and_gives_the_same_states(clip, monkeypatch, caplog):
    model, opened = tunable(clip), []
    expected = states(model)
    monkeypatch.setattr(tuning, "read_blocks", lambda *given, **more: opened.append(1) or read_blocks(*given, **more))
    monkeypatch.setattr(spool, "LONG_SECONDS", 4)
    for passes in model.passes([[("v", 0)]] * 2):
        assert torch.equal(torch.cat([each.states() for each in passes]).cpu(), expected)
    assert len(opened) == 1
    monkeypatch.setattr(spool, "DISK_SHARE", 0)
    assert torch.equal(states(model), expected)
    assert "v will be slow to tune on" in caplog.text


@pytest.mark.parametrize(("first", "earshot"), [(0, 2), (1, 2), (2, 1), (1, 0)])
def test_spooled_blocks_equal_decoded_ones(clip, first, earshot):
    (recording,), span, stored = read_dataset(clip).recordings, range(first, 3), spool.Spool()
    stored.add("v", read_blocks(recording, range(3), (28, 56), Decoders()))
    decoded = read_blocks(recording, span, (28, 56), Decoders(), earshot=earshot)
    np.testing.assert_equal(*(list(map(vars, each)) for each in (stored.read("v", span, earshot), decoded)))
    stored.close()


@pytest.mark.slow
@pytest.mark.parametrize(("upper", "recompute"), [(None, False), (2, True)])
def test_states_and_gradients_equal_peft_s_on_a_stock_pass_a_cutoff(clip, weights, upper, recompute):
    model, stock = tunable(clip, upper=upper), StockThinker.load(weights)
    assert len(model.parameters) == 2 * 4 * (upper or 5)
    assert not recompute or model.save_memory()
    theirs = peft.PeftModel.from_pretrained(stock.model, "adapter", is_trainable=True, torch_device="cpu")
    (recording,) = read_dataset(clip).recordings
    blocks = list(read_blocks(recording, range(3), frame_size(recording.picture, 8), Decoders()))
    media = [np.concatenate([getattr(block, name) for block in blocks]) for name in ("samples", "frames")]
    outputs = (stock.model(**stock.cutoff_inputs(*media, n, 4), output_hidden_states=True) for n in range(1, 24))
    expected = torch.stack([torch.stack(output.hidden_states[-4:])[:, 0, -1] for output in outputs])
    got, direction = states(model), torch.randn(expected.shape)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    for rows in (got, expected):
        (rows * direction).sum().backward()
    trained = {name.replace(".default", ""): each for name, each in theirs.named_parameters() if each.requires_grad}
    assert trained.keys() == model.parameters.keys()
    for key, ours in model.parameters.items():
        assert (ours.grad.cpu() - trained[key].grad).norm() < 1e-3 * trained[key].grad.norm(), key
    stored = extract(clip, "adapted", context=4, adapter="adapter").recordings["v"].read("global")
    np.testing.assert_allclose(stored, expected.detach(), atol=1e-4)
    assert np.abs(stored - arrays(egocache.open_cache("frozen"))["v", "global"]).max() > 0.05


def test_minicpm_tunes_too_and_its_adapted_cache_passes_the_audit(clip, small_minicpm):
    got = states(model := tunable(clip, settings=small_minicpm))
    got.square().sum().backward()
    assert all(each.grad.norm() > 0 and ".llm.model.layers." in key for key, each in model.parameters.items())
    adapted = extract(clip, "adapted", adapter="adapter", **small_minicpm)
    np.testing.assert_allclose(adapted.recordings["v"].read("global"), got.detach(), atol=1e-4)
    checks = egocache.audit("adapted", clip, weights="weights", adapter="adapter", samples=1)
    assert [check for check in checks if not check.passed] == []


def test_an_adapter_that_peft_wrote_on_some_projections(clip, weights):
    config = peft.LoraConfig(
        r=4, use_rslora=True, init_lora_weights=False, target_modules=r".*model\.layers\.[13]\..*[qv]_proj"
    )
    peft.get_peft_model(StockThinker.load(weights).model, config).save_pretrained("theirs", save_embedding_layers=False)
    result = run("egocache", "extract", "--manifest", clip.manifest, *SMALL_FLAGS, "--adapter", "theirs")
    (cache,) = Path("caches").glob("m-tiny-lora-????????")
    assert (result.status, egocache.open_cache(cache).streams["global"].adapter_saw("any")) == (0, None)
    flags = cache, "--manifest", clip.manifest, "--samples", 1
    assert "give --adapter" in run("egocache", "audit", *flags).err
    assert run("egocache", "audit", *flags, "--adapter", "theirs").status == 0
    with pytest.raises(EgocacheError, match=r"global.adapter: '\w+' in the cache, None now"):
        extract(clip, cache)


def test_an_adapter_of_several_pairs_has_the_digest_of_the_first_release():
    names = [f"model.layers.{n}.self_attn.{x}_proj.lora_{half}.weight" for n in (10, 2) for x in "vq" for half in "AB"]
    save_file({name: torch.full((2, 2), float(number)) for number, name in enumerate(names)}, TENSORS)
    Path(CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 3}))
    assert Adapter(Path()).digest == "18ad022666d16ddd4af4b32136e6da07"


def edit(name, change):
    def spoil(folder):
        if name == TENSORS:
            save_file(change({key: x.clone() for key, x in load_file(folder / name).items()}), folder / name)
        else:
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))

    return spoil


def test_bad_adapters_are_named(clip):
    tunable(clip)
    history = json.loads(Path("adapter", HISTORY).read_text())
    Path("adapter", HISTORY).write_text(json.dumps({key: history[key] for key in ("weights", "saw")}))  # no hashes
    for number, (spoil, message) in enumerate(
        [
            (lambda folder: (folder / CONFIG).unlink(), "is not a peft adapter's config"),
            (lambda folder: (folder / TENSORS).write_bytes(b"\0" * 9), "is truncated or not safetensors"),
            (edit(CONFIG, {"use_dora": True}), "use_dora is True"),
            (edit(CONFIG, {"init_lora_weights": "pissa"}), "only plain LoRA"),
            (edit(HISTORY, {"weights": "0"}), "on top of other weights"),
            (edit(TENSORS, lambda x: dict(list(x.items())[1:])), "lora_A.weight is missing"),
            (edit(TENSORS, lambda x: {k.replace("self_attn.o", "mlp.up"): v for k, v in x.items()}), "only LoRA on"),
            (edit(TENSORS, lambda x: {k: v * torch.inf for k, v in x.items()}), "NaN or infinite"),
            (edit(TENSORS, lambda x: {k: v.repeat(1, 2) for k, v in x.items()}), "is for another model"),
        ]
    ):
        spoil(folder := shutil.copytree("adapter", Path(f"bad{number}")))
        result = run("egocache", "extract", "--manifest", clip.manifest, *SMALL_FLAGS, "--adapter", folder)
        assert (result.status, message in result.err, folder.name in result.err) == (1, True, True), result.err


@pytest.fixture
def frozen(cache_copy, narrow):
    return fit(cache_copy, "frozen", "pooled", batch_size=20, calibrate=True, layers=2)


def tune(frozen, root, out="tuned", **options):
    return heads.tune(frozen, "cache", Inputs(dataset="easycom", root=root), Tuning(**options), out, execution=QUIET)


def test_a_flipped_bit_in_a_run_s_adapter_stops_the_extraction(frozen, root):
    def refusal(adapter):
        flags = "--dataset", "easycom", "--root", root, *SMALL_FLAGS, "--dry-run"
        return run("egocache", "extract", *flags, "--adapter", adapter).err

    tune(frozen, root, upper=1)
    assert "error" not in refusal("tuned")
    for name, offset in ((TENSORS, -4), (CONFIG, 20), (HISTORY, 20)):
        flip(Path("tuned/adapter", name), offset)
        shutil.copytree("tuned/adapter", "copy", dirs_exist_ok=True)
        for given in ("tuned", "tuned/adapter", "copy"):
            assert re.search(f"{given}.*{name}: .*doesn't match", refusal(given))
        flip(Path("tuned/adapter", name), offset)
    Path("tuned/adapter", HISTORY).unlink()
    flip(Path("tuned/adapter", TENSORS), -4)
    assert "is not the adapter that its run was tuned to" in refusal("tuned")


@pytest.mark.slow
def test_the_adapter_alone_learns_and_its_run_is_valid_for_the_adapted_cache(cache_copy, root):
    frozen = fit(cache_copy, "frozen", "global", batch_size=20, epochs=1, lr=3e-5)
    tuned = tune(frozen, root, fixed_head=True, epochs=6, lr=5e-3)
    (adapted,) = Path().glob("cache-lora-*")
    assert len({(each.path / "seed-0/head.safetensors").read_bytes() for each in (frozen, tuned)}) == 1
    assert tuned.parameters == 5 * 16 * (4 * 64 + 64 + 32 + 32 + 64)
    before, after = (heads.evaluate(*pair, split="train") for pair in ((frozen, cache_copy), (tuned, adapted)))
    assert after.metrics["mean_map"] > before.metrics["mean_map"] + 5
    assert tuned.record.tuning_losses[-1] < 0.98 * tuned.record.tuning_losses[0]
    assert heads.evaluate(tuned, adapted).predictions(0).equals(tuned.predictions(0))
    assert heads.compare(frozen, tuned, resamples=100).measures["mean_map"].b == pytest.approx(
        tuned.metrics["mean_map"]
    )
    with pytest.raises(EgocacheError, match="adapter is None, and was"):
        heads.evaluate(tuned, cache_copy)
    for options in ({"calibrate": True}, {"eval": "dev"}, {"folds": 2}):
        with pytest.raises(EgocacheError, match="its adapter was trained on session-04"):
            fit(adapted, fusion="global", **options)
    with pytest.raises(EgocacheError, match="fit it with --calibrate too"):
        tune(frozen, root, "other", calibrate=True)


@pytest.mark.slow
def test_the_command_calibrates_on_a_dev_that_the_adapter_never_saw(frozen, root):
    flags = "frozen", "--features", "cache", "--root", root, "--upper", 2, "--calibrate"
    result = run("heads", "tune", *flags)
    assert result.status == 0, result.err
    adapted, tuned = egocache.open_cache(result.out.split()[-1]), heads.open_run("runs/frozen-lora")
    assert {each.audits for each in adapted.recordings.values()} == {frozenset(["passed"])}
    assert tuned.thresholds and tuned.thresholds != frozen.thresholds
    assert {r.split for r in adapted.recordings.values() if adapted.streams["global"].adapter_saw(r.media_id)} == {
        "train"
    }
    assert fit(adapted, calibrate=True).thresholds
    assert heads.evaluate(tuned, adapted.path, counterfactual="jitter").thresholds == tuned.thresholds
    again = "--dataset", "easycom", "--root", root, *SMALL_FLAGS, "--streams", "global,audio", "--out", adapted.path
    assert "Extracted 0 cutoffs" in run("egocache", "extract", *again, "--adapter", tuned.path).out
    assert "tuning:" not in run("heads", "tune", *flags).err
    video, sound = (next(root.glob(f"Main/{kind}*/Session_1/*")) for kind in ("Video", "Glasses"))
    media = video, "--audio", sound, "--no-faces", "--out", "f.csv"
    assert run("heads", "predict", tuned.path, *media).status == 0


@pytest.mark.slow
def test_a_cache_with_head_boxes_and_no_people_is_audited_and_tuned_by_the_audit_s_advice(root, monkeypatch):
    cache = extract(Inputs(dataset="easycom", root=root, boxes="head"), "cache", streams=["global", "audio"])
    assert run("egocache", "audit", "cache", "--root", root, "--samples", 1).status == 0
    fit(cache, "frozen", epochs=1)
    monkeypatch.setattr("egocache.backbones.qwen.vision.ROPE_THETA", 9000.0)
    command = "heads", "tune", "frozen", "--features", "cache", "--root", root, "--upper", 1
    assert "With --no-audit" in run(*command).err
    adapted = egocache.open_cache(run(*command, "--no-audit", "--plain").out.split()[-1])
    assert [each.boxes_id for each in adapted.recordings.values()] == [e.boxes_id for e in cache.recordings.values()]


@pytest.mark.slow
def test_a_stopped_tuning_resumes_to_the_same_bits(frozen, root, monkeypatch):
    monkeypatch.setattr(lora, "GROUP_MINUTES", 1)
    whole, learn, calls = tune(frozen, root, "whole", epochs=2), lora.LoraTrainer._learn, []

    def stopping(self, *arguments):
        calls.append(len(self.losses))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return learn(self, *arguments)

    monkeypatch.setattr(lora.LoraTrainer, "_learn", stopping)
    with pytest.raises(KeyboardInterrupt):
        tune(frozen, root, epochs=2)
    with pytest.raises(EgocacheError, match="belongs to a tuning with other settings"):
        tune(frozen, root, epochs=3)
    shutil.copy("tuned.checkpoint", "whole.checkpoint")  # as a kill just after the commit leaves it
    assert (tune(frozen, root, "whole", epochs=2), Path("whole.checkpoint").exists()) == (whole, False)
    Path("runs").mkdir()
    shutil.copy("tuned.checkpoint", "runs/frozen-lora.checkpoint")
    with monkeypatch.context() as patch:
        patch.setattr(lora.LoraTrainer, "_learn", learn)
        assert tune(frozen, root, None, upper=1).path.name == "frozen-lora-2"
    resumed = tune(frozen, root, epochs=2)
    assert (calls, Path("tuned.checkpoint").exists()) == ([0, 1, 2, 3, 3], False)
    assert resumed.streams == whole.streams
    assert resumed.predictions(0).equals(whole.predictions(0))


def test_several_blocks_at_a_time_give_the_same_steps_and_fewer_go_on_when_memory_runs_out(
    cache_copy, root, monkeypatch, caplog
):
    fitted, states = fit(cache_copy, "frozen", "global", batch_size=40, epochs=1), Tunable._states

    def gradients_of_each_step(at_once, room):
        def crowded(self, blocks):
            sizes.append(len(blocks))
            if len(blocks) > room:
                raise torch.OutOfMemoryError
            return states(self, blocks)

        sizes, steps, inputs = [], [], Inputs(dataset="easycom", root=root)
        monkeypatch.setattr(tuning, "place", lambda *given, **more: replace(place(*given, **more), batch=at_once))
        trainer = PlannedTuning(fitted, CachePaths("cache"), inputs, Tuning(epochs=2), None).prepare(QUIET)
        apply = trainer._optimizer.apply
        monkeypatch.setattr(Tunable, "_states", crowded)
        monkeypatch.setattr(trainer._optimizer, "apply", lambda x: (steps.append(parameters_to_vector(x)), apply(x)))
        trainer.run(TuningCheckpoint(Path(f"checkpoint-{at_once}"), {}), progress=False)
        return sizes, torch.stack(steps), trainer.losses

    _, expected, expected_losses = gradients_of_each_step(1, room=1)
    sizes, got, losses = gradients_of_each_step(4, room=3)
    assert sizes[:3] == [4, 3, 1]
    assert "going on with 3 blocks at a time" in caplog.text
    assert ((got - expected).norm(dim=1) < 1e-2 * expected.norm(dim=1)).all()  # a GPU trains in TF32
    assert losses == pytest.approx(expected_losses, rel=1e-3)


def test_out_of_memory_means_recomputing_and_then_a_clear_error(frozen, root, monkeypatch, caplog):
    states = Tunable._states

    def crowded(self, *arguments):
        if not (room and self._model.language.recompute):
            raise torch.OutOfMemoryError
        return states(self, *arguments)

    monkeypatch.setattr(Tunable, "_states", crowded)
    room = False
    with pytest.raises(EgocacheError, match="fewer layers with --upper"):
        tune(frozen, root)
    room = True
    assert tune(frozen, root).record.tuning_losses[0] > 0
    assert "computed twice" in caplog.text


def test_what_cannot_be_tuned_is_refused(frozen, root):
    copy = shutil.copytree(root, Path("easycom"))

    def refusal(name, *flags):
        result = run("heads", "tune", name, "--features", "cache", "--root", copy, *flags)
        assert (result.status, Path(f"runs/{name}-lora").exists()) == (1, False)
        return result.err

    assert "from 1 to the model's 5" in refusal("frozen", "--upper", 6)
    assert "rank from 1 to 512" in refusal("frozen", "--rank", 0)
    assert "need a new folder" in refusal("frozen", "--cache", "cache")
    assert "has only 0" in refusal("frozen", "--seed", 3)
    assert "diverged" in refusal("frozen", "--lr", 1000, "--alpha", 1e38)
    assert "no --hold" in refusal(fit("cache", "held", hold=True).path)
    first, second = sorted(copy.glob("Main/Video*/Session_5/*"))[:2]
    first.write_bytes(second.read_bytes())
    assert "was made from other media" in refusal("frozen")


def test_a_tuning_keeps_to_the_hours_of_its_run(short):
    root, cache = short
    fitted = fit(cache, fusion="global", hours=20 / 18_000, epochs=1)  # 20 cutoffs end inside a recording
    inputs = Inputs(dataset="easycom", root=root)
    trainer = PlannedTuning(fitted, CachePaths(cache), inputs, Tuning(), None).prepare(QUIET)
    trainer.run(TuningCheckpoint(Path("checkpoint"), {}), progress=False)
    assert 10 < trainer.seen <= 20
