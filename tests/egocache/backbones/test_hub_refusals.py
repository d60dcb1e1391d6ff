"""What the hub's refusals are taken to mean. The real client asks a loopback server that answers as the hub does."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub.constants
import pytest

from egocache import EgocacheError
from egocache.backbones import BACKBONES
from egocache.backbones.weights import hub
from tests.support.commands import run
from tests.support.media_files import noise_wav, write_text

GATED = "gated. Ask for access at https://huggingface.co/lab/voice and log in"
REFUSALS = [
    (401, None, "Check the model's name"),
    (401, "RepoNotFound", "Check the model's name"),
    (404, "RepoNotFound", "check its spelling"),
    (404, "RevisionNotFound", "no such branch, tag or commit"),
    (401, "GatedRepo", GATED),
    (403, "GatedRepo", GATED),
    (403, None, "proxy or mirror"),
]


@pytest.fixture
def server(monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        answer = None

        def do_HEAD(self):
            status, code = self.answer
            self.send_response(status)
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusing) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{listening.server_port}"
        settings = {"HF_HUB_CACHE": str(Path("hub").absolute()), "HF_HUB_OFFLINE": False, "ENDPOINT": address}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = True
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("EGOCACHE_HOME", str(Path("home").absolute()))
        yield Refusing
        listening.shutdown()


@pytest.mark.parametrize(("status", "code", "advice"), REFUSALS)
def test_a_refusal_says_what_to_do(server, status, code, advice):
    server.answer = status, code
    manifest = write_text("m.csv", "audio", noise_wav("a.wav", 1))
    result = run("egocache", "extract", "--manifest", manifest, "--audio-encoder", "hf:lab/voice")
    assert result.status == 1
    assert f"lab/voice: can't download config.json: the server answered {status}" in result.err
    assert advice in result.err


@pytest.mark.parametrize("code", ["EntryNotFound", None], ids=["the hub", "a mirror"])
def test_only_a_404_for_the_file_itself_is_taken_and_remembered_as_its_absence(server, code):
    release = replace(BACKBONES["qwen3b"], repository="lab/voice")
    for refusal in REFUSALS:
        server.answer = refusal[:2]
        with pytest.raises(EgocacheError, match=f"answered {refusal[0]}") as caught:
            hub.fetch(release, "processor_config.json", optional=True)
        assert not isinstance(caught.value, hub.AbsentError)
    server.answer = 404, code
    for cause in ("answered 404", "has no processor_config.json"):
        with pytest.raises(hub.AbsentError, match=cause):
            hub.fetch(release, "processor_config.json", optional=True)
