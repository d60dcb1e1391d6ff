import hashlib
import json
import math
import re
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from egocache import EgocacheError
from egocache.backbones import BACKBONES
from egocache.backbones.checkpoint import FolderCheckpoint
from egocache.backbones.qwen.sizes import Sizes
from egocache.backbones.weights import hub
from egocache.backbones.weights.headers import INDEX, needed_shards
from tests.support.checkpoints import keys_read
from tests.support.commands import assert_same_arrays, extract
from tests.support.media_files import noise_wav, write_text


@pytest.fixture(autouse=True)
def nothing_was_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def folder(weights):
    return Path(shutil.copytree(weights, "weights"))


@pytest.fixture
def manifest():
    return write_text("m.csv", "audio", noise_wav("a.wav", 1))


@pytest.mark.parametrize(("size", "parameters"), [("3b", 4_703_464_448), ("7b", 8_931_813_888)])
def test_the_loader_accounts_for_every_real_key_and_shape(data, size, parameters):
    real = {
        key: tuple(shape) for key, shape in json.loads((data / f"qwen/thinker-shapes-{size}.json").read_text()).items()
    }
    sizes = Sizes.from_config(json.loads((data / f"qwen/config-{size}.json").read_text()))
    assert sizes == BACKBONES[f"qwen{size}"].sizes
    assert sizes.shapes() == real
    assert sum(map(math.prod, real.values())) == parameters
    assert keys_read(sizes) == real.keys() - set(sizes.unused_keys)


def test_the_3b_needs_two_of_its_three_shards(data, tmp_path):
    shutil.copy(data / "qwen/model.safetensors.index-3b.json", tmp_path / INDEX)
    assert needed_shards(tmp_path, BACKBONES["qwen3b"].sizes) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2)]


def test_the_hub_is_asked_for_the_pinned_revision_and_the_needed_shards(folder, manifest, monkeypatch):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["talker.model.norm.weight"] = "talker.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    asked = []

    def download(repository, name, revision):
        asked.append(name)
        assert (repository, revision) == ("Qwen/Qwen2.5-Omni-3B", "f75b40e3da2003cdd6e1829b1f420ca70797c34e")
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    cache = extract(manifest, "cache", backbone="qwen3b")
    # Shard 2 holds only lm_head.
    assert [name for name in asked if name.endswith("safetensors")] == [
        f"model-0000{n}-of-00004.safetensors" for n in (1, 3, 4)
    ]
    assert_same_arrays(cache, extract(manifest, "seeded"))


def test_the_hub_is_not_asked_what_its_client_knows_about_a_commit(monkeypatch):
    release, repository = BACKBONES["qwen3b"], Path("hub/models--Qwen--Qwen2.5-Omni-3B").absolute()
    present = repository / "snapshots" / release.revision / "present"
    for path in (present, repository / ".no_exist" / release.revision / "absent", repository / "refs/main"):
        path.parent.mkdir(parents=True)
        path.write_text(release.revision)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, revision: "asked")
    assert hub.fetch(release, "present") == present
    with pytest.raises(EgocacheError, match=f"3B@{release.revision}: has no absent"):
        hub.fetch(release, "absent", optional=True)
    assert hub.fetch(release, "absent") == Path("asked")  # a mirror's wrong answer must not hide the weights for good
    assert hub.fetch(release, "unknown") == hub.fetch(replace(release, revision="main"), "present") == Path("asked")


@pytest.mark.parametrize(("status", "words"), [(403, "403 Forbidden. Log in"), (404, "404 Not Found.")])
def test_a_refusal_by_the_hub_keeps_its_status(manifest, monkeypatch, status, words):
    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": "hub"}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **here))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(EgocacheError, match=rf"config.json: the server answered {words}.*\n.*--weights DIR"):
            extract(manifest, "cache", backbone="qwen7b")
        server.shutdown()


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "1MB", "save_original_format": False}])
def test_a_checkpoint_saved_from_the_thinker_class_gives_the_same_streams(weights, manifest, options):
    transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(weights, dtype="bfloat16").save_pretrained(
        "thinker", **options
    )
    saved, whole = extract(manifest, "saved", {"audit": True}, weights="thinker"), extract(manifest, "whole")
    assert [stream.id for stream in saved.streams.values()] == [stream.id for stream in whole.streams.values()]
    assert_same_arrays(saved, whole)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn"])
def test_an_adapter_s_weights_are_hashed_as_float32_whatever_their_dtype(dtype):
    stored = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    save_file({"down": stored}, "adapter.safetensors")
    read = hub.read_as_float32(Path("adapter.safetensors"))["down"]
    assert read.shape == (3, 5)
    assert hub.hash_tensor(read) == hashlib.sha256(stored.float().numpy().tobytes()).hexdigest()


def test_ids_follow_the_weights_and_not_their_files(folder, manifest):
    def ids(out, **options):
        return {name: stream.id for name, stream in extract(manifest, out, **options).streams.items()}

    tensors = {key: tensor.clone() for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}
    (folder / INDEX).unlink()
    save_file(tensors, folder / "model.safetensors")
    seeded = ids("seeded")
    assert ids("one-file", weights=folder) == seeded
    tensors["thinker.audio_tower.proj.bias"][0] += 1
    save_file(tensors, folder / "model.safetensors")
    assert {name for name, id in ids("other", weights=folder).items() if id != seeded[name]} == {"global", "audio"}
    with pytest.raises(EgocacheError, match=r"global\.weights: '\w+' in the cache, '\w+' now"):
        ids("seeded", weights=folder)


def edit_config(section, **changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config["thinker_config"][section] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return edit


SHARD = "model-00001-of-00004.safetensors"


def quantise(method):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
        (folder / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{}"), "it has no 'thinker_config'"),
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD}: is missing"),
        (lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-9]), f"{SHARD}: is truncated"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (edit_config("text_config", intermediate_size=96), "config.json implies the shape"),
        (edit_config("text_config", num_hidden_layers=6), "lacks 12 of the model's weights"),
        (edit_config("vision_config", patch_size=16), "patch_size is 16"),
        (edit_config("text_config", hidden_size="64"), "hidden_size: Expected `int`, got `str`"),
        (quantise("awq"), "quantised with AWQ"),
        (quantise("gptq"), "quantised with GPTQ"),
        (lambda folder: save_file({"thinker.model.x.qweight": torch.ones(1)}, folder / SHARD), "quantised with AWQ"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_cause(folder, spoil, cause):
    spoil(folder)
    with pytest.raises(EgocacheError, match=re.escape(cause)):
        FolderCheckpoint(folder, Sizes)
