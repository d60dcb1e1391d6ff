import functools
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from egocache import Inputs
from egocache.backbones import AUDIO_ENCODERS, VISUAL_ENCODERS
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.qwen.sizes import TINY
from egocache.sample import write_sample
from heads.models import egospeak, fused, parts, people
from heads.reporting import figures
from tests.support.commands import extract, fit
from tests.support.planted import talking, write_cache

# Triton reads this once, when it is first imported. Without a GPU its kernels then run on NumPy.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
# No folder can be made there, so nothing is remembered. A passed audit would hide a fault that a test plants after it.
os.environ["EGOCACHE_HOME"] = os.devnull


def pytest_collection_finish():
    """Spares the garbage collector from walking all that PyTorch and transformers define, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def tiny_is_made_once():
    """Its weights follow from a seed. Drawing and hashing them again would slow each of the many small extractions."""

    def once(method, copy):
        of_tiny = functools.cache(functools.partial(method, RandomCheckpoint(TINY)))

        def remembered(self, key):
            return copy(of_tiny(key)) if (type(self), self.sizes) == (RandomCheckpoint, TINY) else method(self, key)

        return mock.patch.object(RandomCheckpoint, method.__name__, remembered)

    with once(RandomCheckpoint._digest, str), once(RandomCheckpoint.tensor, torch.clone):
        yield


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("EGOCACHE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()
    if not folder.is_dir():
        pytest.skip("the real test files are absent; set EGOCACHE_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a model's files. It runs in another process, since this one is kept off the network."""

    def download(repository, revision, files):
        call = f"h.hf_hub_download({repository!r}, name, revision={revision!r})"
        code = f"import huggingface_hub as h\nfor name in {files}: print({call})"
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        fetched = subprocess.run([sys.executable, "-c", code], env=online, stdout=subprocess.PIPE, text=True)
        if fetched.returncode:
            pytest.skip(f"{repository} can't be downloaded here")
        return Path(fetched.stdout.splitlines()[-1]).parent

    return download


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("EASYCOM_ROOT", "EGO4D_ROOT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    RandomCheckpoint(TINY).save(folder)
    return folder


@pytest.fixture(scope="session")
def with_tokenizer(weights, data, tmp_path_factory):
    folder = shutil.copytree(weights, tmp_path_factory.mktemp("hub") / "checkpoint")
    for path in (data / "qwen").iterdir():
        if not path.name.startswith(("config", "model", "thinker")):
            shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="session")
def stock(weights):
    from egocache.backbones.qwen.stock import StockThinker

    stock = StockThinker.load(weights)
    stock.model.lm_head = torch.nn.Identity()  # nobody reads the logits, and they take most of a pass
    return stock


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """Five files of 6 s at 180p: session 1 (test), session 4 (dev), and minutes 1, 2 and 4 of session 5."""
    root = tmp_path_factory.mktemp("sample")
    write_sample(root, 0.5, 180)
    return root


@pytest.fixture
def sample_copy(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "easycom")


@pytest.fixture(scope="session")
def sample_cache(sample, tmp_path_factory):
    return extract(Inputs(dataset="easycom", root=sample), tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache_copy(sample_cache, tmp_path):
    return shutil.copytree(sample_cache.path, tmp_path / "cache")


@pytest.fixture(scope="session")
def talks(tmp_path_factory):
    """A planted cache of conversations, long enough to hold many events."""
    sizes = {"train": (900, 600), "dev": (900,), "test": (900, 700)}
    recordings = {
        f"{split}{number}": (split, *talking([len(split), number], cutoffs))
        for split, own in sizes.items()
        for number, cutoffs in enumerate(own)
    }
    return write_cache(tmp_path_factory.mktemp("talks") / "cache", recordings)


@pytest.fixture(scope="session")
def deaf_and_keen(talks, tmp_path_factory):
    """Two calibrated runs on it: one that reads only noise, and one that gets the hint."""
    folder = tmp_path_factory.mktemp("runs")
    return [
        fit(talks, folder / name, fusion, seeds=(0, 1), calibrate=True, epochs=2, lr=2e-3)
        for name, fusion in (("deaf", "global"), ("keen", "sva"))
    ]


@pytest.fixture(scope="session")
def small_encoders(tmp_path_factory):
    """Random checkpoints in the real layouts."""
    import transformers as t

    from tests.support.mimi import SMALL, write_mimi

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("encoders")
    wav2vec2 = t.Wav2Vec2Config(conv_dim=[8] * 7, hidden_size=48, num_hidden_layers=1, intermediate_size=8)
    whisper = t.WhisperConfig(d_model=24, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, init_std=0.2)
    resnet = t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4)
    for name, saved in {
        "wav2vec2": (t.Wav2Vec2ForCTC(wav2vec2), t.Wav2Vec2FeatureExtractor()),
        "whisper": (t.WhisperForConditionalGeneration(whisper), t.WhisperFeatureExtractor()),
        "resnet50": (t.ResNetForImageClassification(resnet), t.ConvNextImageProcessor()),
    }.items():
        for part in saved:
            part.save_pretrained(folder / name)
    write_mimi(folder / "mimi", **SMALL)
    return {name: folder / name.removesuffix("-mean") for name in AUDIO_ENCODERS | VISUAL_ENCODERS}


@pytest.fixture
def narrow(monkeypatch):
    """The same heads at a fraction of their widths, which a CPU trains in seconds."""
    for name, value in {"WIDE": 64, "NARROW": 32, "ATTENTION_HEADS": 2, "DROPOUT": 0}.items():
        monkeypatch.setattr(egospeak, name, value)
    for module in (parts, people, fused):
        monkeypatch.setattr(module, "LOCAL_WIDTH", 32)
    monkeypatch.setattr(fused, "GLOBAL_WIDTH", 32)
    monkeypatch.setattr(fused, "HIDDEN_WIDTH", 64)


@pytest.fixture
def standard_fonts(monkeypatch):
    """The same figures in a font that every PDF reader has. Embedding our own takes a third of a report's time."""
    monkeypatch.setitem(figures.STYLE, "pdf.use14corefonts", True)


@pytest.fixture
def widened_products(monkeypatch):
    """16-bit products, summed in float32 and rounded once. PyTorch's own are far slower on many CPUs."""
    linear = torch.nn.functional.linear

    def widened(inputs, weight, bias=None):
        if (inputs.itemsize, inputs.device.type) != (2, "cpu"):
            return linear(inputs, weight, bias)
        assert weight.dtype == inputs.dtype
        return linear(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)

    monkeypatch.setattr(torch.nn.functional, "linear", widened)
