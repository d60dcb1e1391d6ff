"""Cards other than the one that egocache is measured on. Where one is simulated, only PyTorch's answers are."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import egocache
from egocache import EgocacheError, Execution, Inputs, Settings, devices
from egocache.auditing import model as short_audit
from egocache.auditing.loading import load_model
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.qwen.sizes import TINY
from egocache.backbones.transformer.kernel_choice import choose_ops
from egocache.backbones.transformer.linear import Linear
from egocache.backbones.transformer.loader import Loader
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights import hub
from egocache.extraction import slurm
from egocache.features.featurizer import Featurizer
from egocache.features.placement import place
from egocache.media.blocks import Block
from tests.support.commands import SMALL, assert_same_arrays, extract, run
from tests.support.featurizing import random_media
from tests.support.media_files import noise_wav, write_text
from tests.support.minicpm import SMALL as SMALL_MINICPM
from tests.support.paths import CHECKOUT

CPU = torch.device("cpu")
CARDS = {"Tesla V100": ((7, 0), 16.9e9), "Tesla T4": ((7, 5), 15.6e9), "NVIDIA H100": ((9, 0), 85e9)}
CARDS |= {"AMD Instinct MI210": ((9, 0), 68e9), "NVIDIA of the future": ((13, 0), 85e9)}


@pytest.fixture
def manifest():
    return write_text("m.csv", "audio", noise_wav("a.wav", 1))


@pytest.fixture
def card(monkeypatch):
    """Makes PyTorch answer as it does with that card and a build for CUDA 13. Any download fails the test."""

    def install(name):
        (capability, memory), ones = CARDS[name], torch.ones

        def on_the_card(*shape, device=None, **options):
            if device is not None and not (7, 5) <= capability < (13, 0):
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nand more")
            return ones(*shape, **options)

        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_name": name,
            "get_device_capability": capability,
            "get_device_properties": SimpleNamespace(total_memory=memory),
            "get_arch_list": ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"],
        }
        for question, answer in answers.items():
            monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "hip", "7.0" if name.startswith("AMD") else None)
        monkeypatch.setattr(torch, "ones", on_the_card)
        monkeypatch.setattr(hub, "fetch", lambda *_: pytest.fail("a download began"))

    return install


def dry_run(manifest, *flags):
    return run("egocache", "extract", "--manifest", manifest, "--backbone", "qwen3b", "--dry-run", *flags).out


def test_a_dry_run_says_how_the_model_would_run(manifest, card):
    assert "qwen3b runs on the CPU in float32, with PyTorch's own kernels. It needs about 12 GB" in dry_run(
        manifest, "--device", "cpu"
    )
    card("Tesla T4")
    assert "on cuda:0 (Tesla T4) in float16, with PyTorch's own kernels (the fused ones need an" in dry_run(manifest)
    assert "It needs about 14 GB of memory of the 15.6 GB there.\n" in dry_run(manifest)
    assert "may not fit" in dry_run(manifest, "--backbone", "qwen7b")
    assert "no bfloat16 arithmetic" in dry_run(manifest, "--dtype", "bfloat16")


def test_a_new_cache_takes_the_dtype_that_suits_all_its_cards_and_an_old_one_keeps_its_own(manifest, card, monkeypatch):
    extract(manifest, "old", {"devices": ["cpu"]})
    card("Tesla T4")
    tiny = "--backbone", "tiny", "--frame-tokens", 8
    assert "(Tesla T4) in float32" in dry_run(manifest, *tiny, "--out", "old")
    assert "(Tesla T4) in float16" in dry_run(manifest, *tiny, "--out", "new")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (9, 0)][device.index])
    chosen = [devices.default_dtype(names) for names in (["cuda:1"], ["cuda:1", "cuda:0"], ["cuda:0", "cpu"])]
    assert chosen == ["bfloat16", "float16", "float32"]


def test_an_amd_card_with_hopper_s_capability_takes_the_plain_path(manifest, card, caplog):
    card("AMD Instinct MI210")
    assert "in float32, with PyTorch's own kernels (the fused ones need an NVIDIA card" in dry_run(manifest)
    device = torch.device("cuda", 0)
    assert not devices.is_hopper(device)
    assert (choose_ops(device, torch.bfloat16, TINY).name, caplog.text) == ("plain", "")
    assert devices.decoding_gpu(device, plain=False) is None
    card("NVIDIA H100")
    assert (devices.decoding_gpu(device, plain=False), devices.decoding_gpu(device, plain=True)) == (0, None)


def test_a_study_s_plan_says_so_too(sample, card):
    pytest.importorskip("triton")
    card("NVIDIA H100")
    command = "heads", "study", "visual", "--root", sample, "--dry-run"
    assert "qwen3b runs on cuda:0 (NVIDIA H100) in bfloat16, with fused Triton kernels" in run(*command).out
    assert "with PyTorch's own kernels." in run(*command, "--plain").out


@pytest.mark.parametrize(
    ("name", "execution", "extracting", "tuning"),
    [
        ("NVIDIA H100", {}, 30, 3),
        ("NVIDIA H100", {"gpu_memory": 30}, 30, 2),
        ("NVIDIA H100", {"gpu_memory": 16}, 15, 1),
        ("NVIDIA H100", {"plain": True}, 10, 1),
        ("Tesla T4", {}, 10, 1),
    ],
)
def test_the_batch_fits_the_card_and_its_kernels(card, name, execution, extracting, tuning):
    pytest.importorskip("triton")
    card(name)
    asked = Settings(backbone="qwen3b", dtype="bfloat16"), "cuda:0", Execution(**execution)
    assert (place(*asked).batch, place(*asked, training=True).batch) == (extracting, tuning)


def test_a_real_run_says_so_before_any_download(manifest, card, caplog):
    card("Tesla T4")
    with pytest.raises(pytest.fail.Exception, match="a download began"):
        run("egocache", "extract", "--manifest", manifest, "--backbone", "qwen3b")
    assert "qwen3b runs on cuda:0 (Tesla T4) in float16" in caplog.text


@pytest.mark.parametrize("command", ["egocache extract --backbone qwen3b", "heads study main"])
def test_a_card_that_this_pytorch_has_no_code_for(manifest, card, command):
    card("Tesla V100")
    result = run(*command.split(), "--manifest", manifest)
    assert result.status == 1
    assert "cuda:0 (Tesla V100) can't be used" in result.err
    assert "compute capability 7.0" in result.err
    assert result.err.rpartition("has: ")[2] in (CHECKOUT / "docs" / "extract.md").read_text()


@pytest.mark.skipif(not (torch.version.cuda or "").startswith("13") or not shutil.which("gcc"), reason="needs CUDA 13")
@pytest.mark.slow
def test_an_old_driver_is_named(manifest):
    """The real CUDA runtime, over a stand-in for a driver of CUDA 12.2."""
    source = write_text(
        "driver.c",
        "int cuDriverGetVersion(int *version) { *version = 12020; return 0; }",
        "int cuInit(unsigned flags) { return 0; }",
    )
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libcuda.so.1", source], check=True)
    command = sys.executable, "-m", "egocache", "extract", "--manifest", manifest, "--backbone", "qwen3b", "--dry-run"
    options = {"env": os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}, "capture_output": True, "text": True}
    by_default, asked = subprocess.run(command, **options), subprocess.run([*command, "--device", "cuda"], **options)
    assert (by_default.returncode, asked.returncode) == (0, 1)
    assert by_default.stderr.startswith("note: the GPU is NOT used")
    for result in (by_default, asked):
        assert "driver is too old for this PyTorch, which needs CUDA 13" in result.stderr
        assert len(result.stderr.splitlines()) == 1


def test_a_pytorch_without_cuda_beside_a_card_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert (egocache.choose_device(), caplog.text) == (CPU, "")
    Path("nvidia-smi").touch(0o755)
    assert egocache.choose_device() == CPU
    assert "built for CPUs only" in caplog.text


@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_on_windows_no_cure_is_the_pytorch_from_pypi(monkeypatch, card, platform):
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform=platform))
    card("NVIDIA of the future")
    with pytest.raises(EgocacheError, match="no code for a card") as too_new:
        egocache.choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    Path("nvidia-smi").touch(0o755)
    with pytest.raises(EgocacheError, match="built for CPUs only") as without_cuda:
        egocache.choose_device("cuda")
    for refusal in (too_new, without_cuda):
        cure = str(refusal.value).rpartition(": ")[2]
        assert ("--index-url https://download.pytorch.org/whl/cu" in cure) == (platform == "win32")
        assert cure in (CHECKOUT / "docs" / "extract.md").read_text()


def test_float32_arithmetic_keeps_bfloat16_weights_and_gives_the_same_bits(manifest, monkeypatch):
    model = RandomCheckpoint(TINY).load(Ops(CPU, torch.float32), ["global"], video=True)
    layers = (*model.language._layers, *model.hear._layers, *model.see._layers)
    matrices = [each.weight for layer in layers for each in vars(layer).values() if isinstance(each, Linear)]
    assert [matrix.dtype for matrix in matrices] == [torch.bfloat16] * 36
    narrow, matrix = extract(manifest, "narrow"), Loader._matrix
    monkeypatch.setattr(Loader, "_matrix", lambda *arguments: matrix(*arguments).float())
    assert_same_arrays(extract(manifest, "wide"), narrow)


def test_training_keeps_no_widened_weight():
    weight, inputs, kept = torch.randn(5, 3).bfloat16(), torch.randn(2, 3, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.dtype) or x, lambda x: x):
        outputs = Linear(weight, None)(inputs)
    assert kept == [torch.bfloat16]
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), inputs)[0], weight.float().sum(0).expand(2, 3))


def test_a_job_on_a_card_without_bfloat16_is_not_given_it(manifest):
    """The local executor's jobs run on this machine, and `SlurmTask` is made to take the CPU for its GPU."""
    settings, execution = Settings(**SMALL | {"dtype": None}), Execution(audit=False, progress=False)
    inputs = Inputs(manifest=manifest)
    assert "bfloat16 from Ampere on, float16 on older NVIDIA cards, else float32" in dry_run(manifest, "--slurm")
    pytest.importorskip("submitit")
    (job,), _ = slurm.submit(inputs, [settings], Path("cache"), execution, slurm.Slurm(cores=1), "debug")
    (share := job._submission.function).execution.devices[:] = ["cpu"]
    assert share()[0].extracted == 5
    assert egocache.open_cache("cache").streams["global"].settings["dtype"] == "float32"


def test_a_job_follows_one_that_began_the_cache_on_another_kind_of_card(manifest, monkeypatch):
    def after_the_other(*arguments, **options):
        if not Path("cache").exists():
            extract(manifest, "cache", dtype="bfloat16", streams=["audio"])
        return egocache.extract(*arguments, **options)

    monkeypatch.setattr(slurm, "extract", after_the_other)
    execution = Execution(devices=["cpu"], audit=False, progress=False)
    slurm.SlurmTask(Inputs(manifest=manifest), {Path("cache"): Settings(**SMALL | {"dtype": None})}, execution)()
    assert [stream.settings["dtype"] for stream in egocache.open_cache("cache").streams.values()] == ["bfloat16"] * 4


def test_mps_is_marked_as_untried_or_refused_where_there_is_none(manifest, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(EgocacheError, match="no Apple GPU here"):
        egocache.choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *shape, device: torch.zeros(shape))
    assert "runs on mps (untried) in float32, with PyTorch's own kernels" in dry_run(manifest, "--device", "mps")


def test_mps_is_never_used_without_a_whole_audit(monkeypatch):
    def broken_reference(*_):
        import transformers.no_such_module  # noqa: F401

    monkeypatch.setattr(short_audit, "check_model", broken_reference)
    with pytest.raises(EgocacheError, match="mps is used only after an audit"):
        load_model(RandomCheckpoint(TINY), Settings(**SMALL), torch.device("mps"), [None], plain=False, audit=False)


@pytest.mark.parametrize(("backbone", "sizes"), [("tiny", TINY), ("minicpmo", SMALL_MINICPM)])
def test_the_plain_path_suits_a_device_that_is_neither_cpu_nor_cuda(backbone, sizes):
    """The meta device stands in for mps, which has no float64 and takes no operand from the CPU."""

    class LikeMps(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            tensors = [x for x in (*arguments, result) if isinstance(x, torch.Tensor) and x.ndim]
            if any(x.is_meta for x in tensors):
                assert function is torch.Tensor.to or all(x.is_meta for x in tensors), function
                assert all(x.dtype != torch.float64 for x in tensors), function
            return result

    settings, (samples, frames) = Settings(backbone=backbone), random_media(10)
    model = RandomCheckpoint(sizes).load(Ops(torch.device("meta"), torch.float32), settings.streams, video=True)
    block = Block(0, 10, samples, samples[:10] != 9, frames, samples[:4] != 9)
    with LikeMps():
        assert Featurizer(model, settings, settings.streams)([block])["global"].is_meta


def test_no_module_imports_anything_unix_only_at_its_top():
    unix_only = {"resource", "fcntl", "pwd", "grp", "termios", "tty", "pty", "syslog", "posix", "readline", "curses"}
    for path in (*CHECKOUT.glob("egocache/**/*.py"), *CHECKOUT.glob("heads/**/*.py")):
        top = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom)]
        names = {getattr(node, "module", None) or alias.name for node in top for alias in node.names}
        assert not names & unix_only, path
