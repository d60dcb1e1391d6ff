"""An `hf:` encoder's row depends on its window alone, holds no padding, and never on what the hub refused to send."""

import http.server
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers as t
from scipy.signal import resample_poly

import egocache
from egocache import EgocacheError, Inputs, LiveFeatures
from egocache.backbones.hf_audio import HubAudio
from tests.support.commands import run
from tests.support.hub_models import HUBERT, SOUND, STACK, WHISPER, save_models
from tests.support.media_files import write_text, write_wav
from tests.support.own_functions import own

CLAP = {"depths": [1, 1], "num_attention_heads": [1, 1], "patch_embeds_hidden_size": 4, "hidden_size": 8}
CLAP |= {"spec_size": 64, "num_mel_bins": 16, "window_size": 4, "enable_fusion": True}
MODELS = {
    "clap": lambda: (
        t.ClapModel(t.ClapConfig(text_config=STACK | {"vocab_size": 8}, audio_config=CLAP)),
        t.ClapFeatureExtractor(feature_size=16, max_length_s=2),
    ),
    "ast": lambda: (t.ASTModel(t.ASTConfig(**STACK, max_length=200)), t.ASTFeatureExtractor(max_length=200)),
    "dithered": lambda: (
        t.WhisperModel(t.WhisperConfig(**WHISPER, max_source_positions=100)),
        t.WhisperFeatureExtractor(chunk_length=2, dither=0.1),
    ),
    "hubert": lambda: (t.HubertModel(t.HubertConfig(**HUBERT)), t.Wav2Vec2FeatureExtractor()),
}
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter has all zero values")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(MODELS, tmp_path_factory.mktemp("hf"))


@pytest.fixture
def manifest():
    return write_text("m.csv", "audio", write_wav("v.wav", SOUND, 16_000))


def window_of(cutoff):
    return SOUND[max(0, cutoff - 5) * 3200 : cutoff * 3200] / np.float32(32768)


@pytest.mark.parametrize("name", ["clap", "ast", "dithered"])
def test_a_row_depends_on_neither_chance_its_batch_nor_the_future(models, manifest, name):
    encoder = f"hf:{models / name}"
    cache = own(manifest, audio_encoder=encoder)
    rows = cache.recordings["v"].read("audio")
    changed = write_text(
        "changed.csv", "id,audio", f"v,{write_wav('w.wav', np.r_[SOUND[:19_200], SOUND[:9600]], 16_000)}"
    )
    later = own(changed, "later", audio_encoder=encoder).recordings["v"].read("audio")
    np.testing.assert_allclose(later[:6], rows[:6], 2e-3, 1e-5)
    assert (later[6] != rows[6]).any()
    live = LiveFeatures(cache.streams, audio_encoder=encoder)
    alone = [live.add_sound(step)[0].rows["audio"] for step in SOUND.reshape(-1, 3200)]
    np.testing.assert_allclose(alone, rows, 2e-3, 1e-5)

    assert cache.streams["audio"].settings["recipe"] == 2
    earlier = replace(cache.streams["audio"], settings=cache.streams["audio"].settings | {"recipe": 1})
    assert cache.streams["audio"].causality_checked and earlier.causality_checked == (name != "clap")
    with pytest.raises(EgocacheError, match="made by a release that computed it differently"):
        LiveFeatures({"audio": earlier}, audio_encoder=encoder)
    assert own(manifest, audio_encoder=encoder).streams == cache.streams


def test_a_model_whose_rows_were_right_keeps_its_recipe(models, manifest):
    assert own(manifest, audio_encoder=f"hf:{models}/hubert").streams["audio"].settings["recipe"] == 1


@torch.no_grad()
def test_ast_s_row_is_the_mean_of_the_patches_that_lie_within_the_sound(models, manifest):
    rows = own(manifest, audio_encoder=f"hf:{models}/ast").recordings["v"].read("audio")
    model, prepare = t.ASTModel.from_pretrained(models / "ast"), t.ASTFeatureExtractor.from_pretrained(models / "ast")
    for cutoff, patches in ((1, 1), (3, 5), (7, 9)):  # of 16 frames, every 10, in 18, 58 and 98 frames
        states = model(**prepare(window_of(cutoff), sampling_rate=16_000, return_tensors="pt")).last_hidden_state
        expected = states[0, 2:].view(12, 19, -1)[:, :patches].mean((0, 1))
        np.testing.assert_allclose(rows[cutoff - 1], expected, 2e-3, 1e-4)
    checks = egocache.audit("cache", Inputs(manifest=manifest), audio_encoder=f"hf:{models}/ast", samples=1)
    assert all(check.passed for check in checks)


@torch.no_grad()
def test_clap_s_window_is_repeated_to_the_end(models, manifest):
    rows = own(manifest, audio_encoder=f"hf:{models}/clap").recordings["v"].read("audio")
    model = t.ClapModel.from_pretrained(models / "clap").audio_model
    prepare = t.ClapFeatureExtractor.from_pretrained(models / "clap")
    for cutoff in (4, 7):
        repeated = np.resize(resample_poly(window_of(cutoff), 3, 1), 96_000)
        states = model(**prepare(repeated, sampling_rate=48_000, return_tensors="pt")).last_hidden_state
        np.testing.assert_allclose(rows[cutoff - 1], states[0].mean((1, 2)), 2e-3, 1e-4)


@pytest.mark.parametrize(
    ("audit", "message"), [("--no-audit", "another result in a batch than alone"), ("--audit", "disagrees with stock")]
)
def test_a_model_that_mixes_its_batch_is_refused(models, manifest, monkeypatch, audit, message):
    """A pair goes through the trial that is always made. The short audit takes three."""
    encode, least = HubAudio._encode_alike, 2 if audit == "--no-audit" else 3

    def mixing(self, batch, device):
        rows = encode(self, batch, device)
        return rows + 0.1 * rows[-1] if len(batch) >= least else rows

    monkeypatch.setattr(HubAudio, "_encode_alike", mixing)
    result = run("egocache", "extract", "--manifest", manifest, "--audio-encoder", f"hf:{models}/hubert", audit)
    assert result.status == 1 and message in result.err, result.err


@pytest.fixture
def hub(models, monkeypatch):
    """The client has three files of a commit. A local server gives `hub.status` for any other."""

    class Handler(http.server.BaseHTTPRequestHandler):
        status = 404

        def do_HEAD(self):
            self.send_response(self.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    shutil.copytree(models / "hubert", Path("hub/models--lab--voice/snapshots", "a" * 40))
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {"HF_HUB_CACHE": str(Path("hub").absolute()), "HF_HUB_OFFLINE": False, "ENDPOINT": address}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("EGOCACHE_HOME", str(Path("home").absolute()))
    yield Handler
    server.shutdown()
    server.server_close()


def test_only_a_404_means_that_a_processor_file_is_absent(hub, manifest, monkeypatch):
    command = "egocache", "extract", "--manifest", manifest, "--audio-encoder", f"hf:lab/voice@{'a' * 40}"
    for status, offline in ((403, False), (401, False), (404, True)):
        hub.status = status
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        result = run(*command)
        assert result.status == 1 and "can't download processor_config.json" in result.err, result.err
    assert not Path("caches").exists()
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert run(*command).status == 0
