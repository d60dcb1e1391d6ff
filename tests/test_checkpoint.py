import json
import math
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from commands import assert_same_arrays, extract
from media_files import noise_wav, write_text
from safetensors.torch import load_file, save_file

from egocache import EgocacheError
from egocache.backbones import BACKBONES
from egocache.backbones.checkpoint import INDEX, Checkpoint, FolderCheckpoint, needed_shards
from egocache.backbones.ops import Ops
from egocache.backbones.qwen.sizes import Sizes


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


def keys_read(sizes):
    class Shapes(Checkpoint):
        def tensor(self, key):
            read.add(key)
            return torch.empty(self.shapes[key], device="meta")

    read = set()
    Shapes(sizes, {}).load(Ops(torch.device("meta"), torch.bfloat16), sizes.stream_parts, video=True)
    return read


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


def test_an_unreachable_hub_points_to_weights(manifest, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("403 Forbidden\nand more")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(EgocacheError, match=r"config.json: 403 Forbidden\n.*--weights DIR"):
        extract(manifest, "cache", backbone="qwen7b")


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
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_cause(folder, spoil, cause):
    spoil(folder)
    with pytest.raises(EgocacheError, match=re.escape(cause)):
        FolderCheckpoint(folder, Sizes)
