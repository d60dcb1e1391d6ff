"""A mistake in the inputs is found before the slow work, and a dry run does none of it.

Either may import PyTorch. Importing transformers is the sign that a model was opened.
"""

import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import heads
from egocache.files import remembered
from tests.support.commands import run
from tests.support.imports import fresh_commands
from tests.support.media_files import noise_wav, write_text
from tests.support.paths import RELEASED
from tests.support.planted import talking, write_cache

ADAPTER = RELEASED / "format-3/adapter"
LORA = "[arms.G]", 'fusion = "global"', "[arms.L]", 'of = "G"', "lora = true"


def check_answers(errors, unwanted=("transformers",)):
    """Run the commands in a new process. Each must give its error, or none, and import no unwanted module."""
    for answer in fresh_commands(list(errors)):
        expected = errors[answer.command]
        assert expected in answer.error, answer.command
        assert bool(answer.error) == bool(expected), (answer.command, answer.error)
        assert not answer.imported.intersection(unwanted), answer.command


def test_dry_runs_and_mistakes_open_no_model(sample, weights, talks):
    write_text("lost.csv", "audio", "nowhere.wav")
    write_text("split.csv", "audio,split", f"{noise_wav('a.wav', 1)},tset")
    write_text("unlabelled.csv", "audio", "a.wav")
    write_text("odd.toml", "[arms.a]", 'fusion = "audio"', "epoch = 2")
    write_text("plain.toml", "[arms.a]", 'fusion = "audio"')
    write_cache(Path("untested"), {"a": ("train", *talking([0], 20))})
    extract = f"egocache extract --dataset easycom --root {sample} --dry-run"
    errors = {
        f"{extract} --backbone qwen3b --context 2,4 --audio-encoder whisper": "",
        f"{extract} --backbone qwen3b --weights {weights} --device cpu": "",
        f"{extract} --backbone minicpmo --slurm": "",
        "egocache extract --backbone qwen3b --manifest lost.csv": "nowhere.wav",
        "egocache extract --backbone qwen3b --manifest split.csv": "tset",
        f"heads study paper --root {sample} --dry-run": "",
        f"heads study plain.toml --features {talks} --dry-run": "",
        f"heads study odd.toml --root {sample}": "epoch",
        "heads study plain.toml --manifest unlabelled.csv": "recordings with speech labels",
        f"heads fit --features {talks} --fusion audio --folds 9": "--folds 9",
        "heads fit --features untested --fusion audio": "test",
    }
    check_answers(errors)


def test_adapters_and_local_encoders_are_checked_by_a_dry_run(sample, weights, small_encoders):
    pytest.importorskip("peft")
    tensors = load_file(ADAPTER / "adapter_model.safetensors")
    for name, change in {"halved": torch.Tensor.bfloat16, "wide": lambda tensor: tensor.repeat(1, 2)}.items():
        shutil.copytree(ADAPTER, name, ignore=shutil.ignore_patterns("egocache.json"))
        save_file({key: change(tensor) for key, tensor in tensors.items()}, f"{name}/adapter_model.safetensors")
    write_text("lora.toml", *LORA)
    write_text("deep.toml", *LORA, "upper = 6")
    extract, study = f"egocache extract --dataset easycom --root {sample} --dry-run", f"--root {sample} --dry-run"
    errors = {
        f"{extract} --backbone tiny --adapter {ADAPTER}": "",
        f"{extract} --backbone qwen3b --weights {weights} --adapter halved": "",
        f"{extract} --backbone qwen3b --weights {weights} --adapter wide": "is for another model",
        f"{extract} --audio-encoder wav2vec2 --weights {small_encoders['wav2vec2']}": "",
        f"{extract} --visual-encoder resnet50 --weights {small_encoders['resnet50']}": "",
        f"{extract} --audio-encoder whisper --weights {small_encoders['wav2vec2']}": "and not 'whisper'",
        f"heads study lora.toml {study}": "",
        f"heads study deep.toml {study} --weights qwen3b={weights}": "the model's 5 layers",
    }
    check_answers(errors)


def test_a_query_is_checked_before_the_work(sample, with_tokenizer):
    extract = f"egocache extract --dataset easycom --root {sample} --backbone qwen3b --weights {with_tokenizer}"
    errors = {f"{extract} --query Who? --dry-run": "", f"{extract} --query <|im_end|>": "control tokens"}
    check_answers(errors, unwanted=())


def test_a_mistake_is_found_before_any_model_is_tried(sample, with_tokenizer, small_encoders):
    pytest.importorskip("submitit")
    write_text("lost.csv", "audio", "nowhere.wav")
    write_text("split.csv", "audio,split", f"{noise_wav('a.wav', 1)},tset")
    write_text("unlabelled.csv", "audio", "a.wav")
    write_text("mine.py", "import transformers", "def hear(sound): return sound[:2]")
    hub = f"hf:{small_encoders['whisper']}"
    arm = "[arms.a]", 'fusion = "audio"', f'audio_encoder = "{hub}"'
    write_text("hub.toml", *arm)
    write_text("both.toml", *arm, *LORA, "rank = 0")
    errors = {
        f"egocache extract --manifest split.csv --audio-encoder {hub}": "tset",
        f"egocache extract --manifest lost.csv --audio-encoder {hub}": "nowhere.wav",
        "egocache extract --manifest split.csv --audio-encoder mine.py:hear": "tset",
        "egocache extract --manifest split.csv --audio-encoder mine.py:hear --slurm": "tset",
        f"egocache extract --manifest split.csv --backbone qwen3b --weights {with_tokenizer} --query Who?": "tset",
        "heads study hub.toml --manifest unlabelled.csv": "recordings with speech labels",
        f"heads study both.toml --root {sample}": "a rank from 1",
    }
    check_answers(errors)


def test_every_arm_is_checked_before_a_fitted_one_is_loaded(talks, narrow, standard_fonts, monkeypatch):
    arms = "[arms.a]", 'fusion = "pooled"', "epochs = 1", "seeds = [0]"
    heads.run_study(write_text("r.toml", *arms), features=talks, execution=heads.Execution(progress=False))
    changed = "[arms.b]", 'of = "a"', 'counterfactual = "remove"'
    write_text("r.toml", *arms, *changed, "[arms.c]", 'fusion = "global"', "layers = 99")
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: pytest.fail("a head was loaded"))
    assert "arm c" in run("heads", "study", "r.toml", "--features", talks).err


def test_a_finished_cache_of_a_hub_model_needs_no_transformers(small_encoders, monkeypatch, tmp_path):
    monkeypatch.setenv("EGOCACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(remembered, "IMPORTED_AT", time.time_ns())
    write_text("m.csv", "audio", noise_wav("a.wav", 0.2))
    command = f"egocache extract --manifest m.csv --audio-encoder hf:{small_encoders['wav2vec2']} --no-audit"
    assert run(*command.split()).status == 0
    check_answers({command: ""})
