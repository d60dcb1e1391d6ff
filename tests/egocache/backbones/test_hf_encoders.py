"""`hf:` encoders against stock transformers, on small random checkpoints."""

import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file
from scipy.signal import resample_poly

import egocache
from egocache import EgocacheError, Inputs, LiveFeatures
from tests.support.commands import run
from tests.support.hub_models import HUBERT, SOUND, STACK, WHISPER, save_models
from tests.support.media_files import noise_frames, write_media, write_text
from tests.support.own_functions import own

VIT, SIZE = STACK | {"image_size": 32, "patch_size": 8}, {"height": 32, "width": 32}
CROPPING = {"size": {"shortest_edge": 48}, "crop_size": SIZE}
MODELS = {
    "hubert": lambda: (t.HubertForCTC(t.HubertConfig(**HUBERT)), t.Wav2Vec2FeatureExtractor()),
    "at24k": lambda: (t.HubertModel(t.HubertConfig(**HUBERT)), t.Wav2Vec2FeatureExtractor(sampling_rate=24_000)),
    "whisper": lambda: (
        t.WhisperModel(t.WhisperConfig(**WHISPER, max_source_positions=100)),
        t.WhisperFeatureExtractor(chunk_length=2),
    ),
    "registers": lambda: (
        t.Dinov2WithRegistersModel(t.Dinov2WithRegistersConfig(**VIT)),
        t.BitImageProcessor(**CROPPING),
    ),
    "clip": lambda: (t.CLIPModel(t.CLIPConfig(text_config=STACK, vision_config=VIT)), t.CLIPImageProcessor(**CROPPING)),
    "convnext": lambda: (
        t.ConvNextModel(t.ConvNextConfig(num_stages=2, hidden_sizes=[4, 4], depths=[1, 1])),
        t.ConvNextImageProcessor(size={"shortest_edge": 32}),
    ),
    "mae": lambda: (t.ViTMAEModel(t.ViTMAEConfig(**VIT, mask_ratio=0.0)), t.ViTImageProcessor(size=SIZE)),
    "video": lambda: (t.VideoMAEModel(t.VideoMAEConfig(**VIT)), t.VideoMAEImageProcessor(**CROPPING)),
    "codec": lambda: (
        t.EncodecModel(t.EncodecConfig(hidden_size=8, num_filters=2, codebook_size=4, num_lstm_layers=1)),
        t.EncodecFeatureExtractor(),
    ),
    "text": lambda: (t.BertModel(t.BertConfig(**STACK)),),
}
FRAMES = noise_frames(1.4, size=(32, 32))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(MODELS, tmp_path_factory.mktemp("hf"))


@pytest.fixture
def manifest():
    return write_text("m.csv", "video", write_media("v.mkv", FRAMES, [(0, SOUND)], 16_000))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("name", "layer"), [("hubert", None), ("hubert", 1), ("at24k", None), ("whisper", None)])
@torch.no_grad()
def test_a_row_is_the_mean_of_stock_s_states_for_its_window(models, manifest, name, layer):
    cache = own(manifest, audio_encoder=f"hf:{models / name}" + (f":layer={layer}" if layer else ""))
    model, prepare = t.AutoModel.from_pretrained(models / name), t.AutoFeatureExtractor.from_pretrained(models / name)
    for cutoff in (1, 4, 7):
        window = SOUND[max(0, cutoff - 5) * 3200 : cutoff * 3200] / np.float32(32768)
        window = resample_poly(window, 3, 2) if name == "at24k" else window
        inputs = prepare(window, sampling_rate=prepare.sampling_rate, return_tensors="pt")
        if name == "whisper":
            states = model.encoder(**inputs).last_hidden_state[0, : len(window) // 320]
        else:
            states = model(**inputs, output_hidden_states=True).hidden_states[layer or -1][0]
        np.testing.assert_allclose(cache.recordings["v"].read("audio")[cutoff - 1], states.mean(0), 2e-3, 1e-4)
    assert cache.recordings["v"].audits == {"passed"}


@pytest.mark.parametrize(("name", "skipped"), [("registers", 5), ("clip", 1), ("convnext", None)])
@torch.no_grad()
def test_a_grid_is_stock_s_patches_of_the_uncropped_frame(models, manifest, name, skipped):
    cache = own(manifest, visual_encoder=f"hf:{models / name}")
    model, stated = t.AutoModel.from_pretrained(models / name), t.AutoImageProcessor.from_pretrained(models / name)
    pixels = (torch.from_numpy(FRAMES[10][1]) / 255 - torch.tensor(stated.image_mean)) / torch.tensor(stated.image_std)
    states = getattr(model, "vision_model", model)(pixels.permute(2, 0, 1)[None]).last_hidden_state[0]
    expected = states[skipped:].view(4, 4, 16) if skipped else states.permute(1, 2, 0)
    np.testing.assert_allclose(cache.recordings["v"].read("visual")[1], expected, 2e-3, 1e-4)
    assert cache.recordings["v"].audits == {"passed"}


def test_a_mark_at_the_edge_of_a_wide_picture_changes_only_the_token_under_its_box(models):
    plain, marked = np.full((2, 64, 256, 3), 90, np.uint8)
    marked[20:28, 208:240] = 255
    write_text("boxes.csv", "time,person,x1,y1,x2,y2", "0.5,Bo,192,16,256,32")
    write_media("v.mkv", [(0, plain), (500, marked), (950, marked)])
    manifest = write_text("m.csv", "video,boxes", "v.mkv,boxes.csv")
    recording = own(manifest, visual_encoder=f"hf:{models}/registers:layer=0").recordings["v"]
    before, after = recording.read("visual")
    assert np.argwhere((before != after).any(-1)).tolist() == [[1, 3]]
    np.testing.assert_array_equal(recording.read("person")[1, 0], after[1, 3])


def test_changing_the_future_changes_no_earlier_row_and_live_use_agrees(models, manifest):
    both = {"audio_encoder": f"hf:{models}/hubert:layer=1", "visual_encoder": f"hf:{models}/registers"}
    Path("other").mkdir()
    frames, sound = FRAMES[:16] + noise_frames(1.4, 1, (32, 32))[16:], np.r_[SOUND[:12_800], SOUND[:9600]]
    changed = write_text("changed.csv", "video", write_media("other/v.mkv", frames, [(0, sound)], 16_000))
    cache = own(manifest, **both)
    before, after = cache.recordings["v"], own(changed, "after", **both).recordings["v"]
    for array, kept in {"audio": 4, "visual": 2, "pooled": 5}.items():
        np.testing.assert_array_equal(before.read(array)[:kept], after.read(array)[:kept])
        assert (before.read(array)[kept] != after.read(array)[kept]).any()

    assert not any(str(models) in path.read_text() for path in Path("cache").rglob("*.json"))
    with pytest.raises(EgocacheError, match="from a local folder, so give --audio-encoder hf:FOLDER"):
        LiveFeatures(cache.streams)
    assert all(check.passed for check in egocache.audit("cache", Inputs(manifest=manifest), samples=1, **both))
    live = LiveFeatures({"audio": cache.streams["audio"]}, weights=models / "hubert")
    np.testing.assert_allclose([each.rows["audio"] for each in live.add_sound(SOUND)], before.read("audio"), 2e-3, 1e-4)
    with pytest.raises(EgocacheError, match="was made with other weights"):
        LiveFeatures({"audio": cache.streams["audio"]}, audio_encoder=f"hf:{models}/at24k")


def test_a_cache_stays_at_the_commit_that_it_began_at(models, manifest, monkeypatch):
    """The hub's own client reads a cache of its own layout, in which the branch then moves."""
    repository, old, new = Path("hub/models--lab--voice").absolute(), "a" * 40, "b" * 40
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for commit, name in ((old, "hubert"), (new, "at24k")):
        shutil.copytree(models / name, repository / "snapshots" / commit)
        (absent := repository / ".no_exist" / commit).mkdir(parents=True)  # the client's notes of a 404
        (absent / "processor_config.json").touch()
    write_text(repository / "snapshots" / old / "README.md", "---", "license: mit", "---")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    stream = own(manifest, audio_encoder="hf:lab/voice").streams["audio"]
    assert (stream.backbone, stream.source, stream.licence) == ("hf:lab/voice", f"lab/voice@{old}", "mit")
    assert own(manifest, "local", audio_encoder=f"hf:{models}/hubert").streams["audio"].id == stream.id

    (repository / "refs/main").write_text(new)
    assert own(manifest, audio_encoder="hf:lab/voice").streams["audio"] == stream
    assert egocache.settings_for({"audio": stream})[0].audio_encoder == f"hf:lab/voice@{old}"
    assert own(manifest, "later", audio_encoder="hf:lab/voice").streams["audio"].source == f"lab/voice@{new}"
    with pytest.raises(EgocacheError, match=r"audio.weights: .* in the cache"):
        own(manifest, audio_encoder=f"hf:lab/voice@{new}")


def needing_remote_code(folder):
    write_text(folder / "custom.py", "open('ran', 'w')")
    edit(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModel": "custom.M"})


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def pickled_in_the_index(folder):
    pickled(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "pytorch_model.bin"}}')


def lacking_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if "layers.1.final" not in key}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("flag", "name", "spoil", "message"),
    [
        ("audio", "text", None, "A model of text can't be an encoder"),
        ("audio", "clip", None, "is a model of pictures, so give it as --visual-encoder"),
        ("visual", "hubert", None, "is a model of sound, so give it as --audio-encoder"),
        ("visual", "mae", None, "don't form a grid over the picture"),
        ("visual", "video", None, "takes a video or pieces of a picture"),
        ("audio", "codec", None, "transformers can't run it as an encoder"),
        ("audio", "hubert", lambda at: edit(at / "config.json", model_type="later"), "no model of the type 'later'"),
        ("audio", "hubert:layer=3", None, "has no layer 3; give one from 0 to 2"),
        ("audio", "hubert:layer=last", None, "the layer must be a whole number"),
        ("audio", "hubert/../nowhere", None, "is neither a folder nor the name of a model"),
        ("audio", "hubert", needing_remote_code, "It needs remote code, which egocache never runs"),
        ("audio", "hubert", pickled, "egocache reads only safetensors"),
        ("audio", "hubert", pickled_in_the_index, "it lists 'pytorch_model.bin'"),
        ("audio", "hubert", lacking_a_weight, "its files lack 2 of the weights, first encoder.layers.1.final"),
        ("audio", "hubert", lambda at: edit(at / "config.json", hidden_size=32), "transformers can't load it"),
        ("audio", "hubert", lambda at: edit(at / "config.json", quantization_config={"bits": 4}), "are quantised"),
        ("visual", "convnext", lambda at: edit(at / "config.json", pretrained_cfg={}), "is a timm model"),
        ("audio", "hubert", lambda at: (at / "config.json").unlink(), "has no config.json"),
    ],
)
def test_an_unsuitable_model_is_refused_before_anything_is_written(models, manifest, flag, name, spoil, message):
    folder = name.replace("/", ":").partition(":")[0]
    shutil.copytree(models / folder, folder)
    if spoil:
        spoil(Path(folder))
    result = run("egocache", "extract", "--manifest", manifest, f"--{flag}-encoder", f"hf:./{name}")
    assert result.status == 1 and message in result.err, result.err
    assert not Path("ran").exists() and not Path("caches").exists()


def test_a_config_cannot_choose_code_to_run_and_shards_keep_the_id(models, manifest):
    t.HubertForCTC.from_pretrained(models / "hubert").save_pretrained(folder := Path("odd"), max_shard_size="10KB")
    shutil.copy(models / "hubert/preprocessor_config.json", folder)
    write_text(folder / "custom.py", "open('ran', 'w')")
    edit(folder / "config.json", auto_map={"AutoModel": "custom.M"}, attn_implementation="no_such_kernel")
    edit(folder / "preprocessor_config.json", auto_map={"AutoFeatureExtractor": "custom.F"})
    odd, plain = (
        own(manifest, f"cache-{each.name}", audio_encoder=f"hf:{each}") for each in (folder, models / "hubert")
    )
    assert odd.streams["audio"].id == plain.streams["audio"].id and not Path("ran").exists()
