"""Proxies, slow servers and the hub. Every address here is a loopback server of the test's own."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from egocache.store import folders
from tests.support.commands import run
from tests.support.paths import CHECKOUT, RELEASED

FIRST_FORMAT = RELEASED / "format-1"


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    from fsspec.implementations.http import HTTPFileSystem

    HTTPFileSystem.clear_instance_cache()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ExitStack() as servers:

        def serve(handler):
            handler = functools.partial(handler, directory=FIRST_FORMAT / "cache")
            server = servers.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            servers.callback(server.shutdown)
            return f"127.0.0.1:{server.server_port}"

        yield serve


def test_the_proxy_variables_are_followed(serve, monkeypatch):
    asked = []

    class Proxy(Files):
        def do_GET(self):
            asked.append(self.path)
            self.path = urlsplit(self.path).path
            super().do_GET()

        def do_CONNECT(self):
            asked.append(self.path)
            self.send_error(407)

    server, proxy = serve(Files), serve(Proxy)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{proxy}")
    result = run("egocache", "info", f"https://{server}")
    assert (result.status, asked) == (1, [server])
    assert "407" in result.err and "secret" not in result.err
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy}")
    assert run("egocache", "verify", f"http://{server}").status == 0
    assert f"http://{server}/cache.json" in asked
    asked.clear()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (run("egocache", "verify", f"http://{server}").status, asked) == (0, [])


def test_a_slow_but_steady_download_has_no_time_limit(serve, monkeypatch):
    import aiohttp

    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.6))
    monkeypatch.setattr(folders, "SILENCE", 0.6)

    class Slow(Files):
        def copyfile(self, source, sink):
            while piece := source.read(150 if "cache.json" in self.path else -1):
                sink.write(piece)
                time.sleep(0.1 * ("cache.json" in self.path))

    start = time.monotonic()
    assert run("egocache", "copy", f"http://{serve(Slow)}", "copy").status == 0
    assert time.monotonic() - start > 1.2


@pytest.mark.parametrize("when", ["before the headers", "part-way", "as a proxy"])
def test_a_server_that_falls_silent_is_an_error(serve, monkeypatch, when):
    monkeypatch.setattr(folders, "SILENCE", 0.3)
    over = threading.Event()

    class Silent(Files):
        def do_GET(self):
            if when == "part-way":
                with self.send_head() as file:
                    self.wfile.write(file.read(9))
            over.wait(3)

        do_CONNECT = do_GET

    url = f"http://{serve(Silent)}"
    if when == "as a proxy":
        monkeypatch.setenv("HTTPS_PROXY", url)
        url = f"https://{serve(Files)}"
    result = run("egocache", "copy", url, "copy")
    over.set()
    assert (result.status, result.err) == (
        1,
        f"error: {url}/cache.json: the server fell silent; run the same command again",
    )


def upload_advice(*command):
    result = run("egocache", *command)
    assert result.status == 1
    return result.err.splitlines()[-1].strip()


def test_the_hub_is_refused_with_the_manual_s_command():
    cache = FIRST_FORMAT / "cache"
    url = "hf://datasets/my-lab/features"
    advice = upload_advice("copy", cache, url)
    assert upload_advice("merge", cache, cache, "--out", url) == advice
    assert advice.replace("FOLDER", "small") in (CHECKOUT / "docs" / "extract.md").read_text().splitlines()
    inside = "hf upload lab/features FOLDER easycom/3b --repo-type model --private --revision v2 "
    assert inside in upload_advice("copy", cache, "hf://lab/features@v2/easycom/3b/")


@pytest.mark.parametrize("taken", [True, False], ids=["a public repository has the name", "a new name"])
def test_the_advised_command_uploads_only_to_a_private_repository_that_it_made(serve, taken):
    programs = Path(sys.executable).parent
    if not shutil.which("hf", path=programs):
        pytest.skip("needs the `hf` command of huggingface_hub")
    created = []
    uploads = []

    class Hub(Files):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != "/api/repos/create":
                uploads.append(self.path)
                self.send_error(400)  # it is enough to see where the upload goes
                return
            exists = taken or bool(created)
            if not exists:
                created.append(json.loads(body))
            self.send_response(409 if exists else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"url": f"{address}/datasets/lab/features"}).encode())

    address = f"http://{serve(Hub)}"
    Path("FOLDER").mkdir()
    Path("FOLDER/cache.json").write_text("{}")
    environment = {"PATH": str(programs), "HOME": str(Path.cwd()), "HF_ENDPOINT": address, "HF_TOKEN": "made-up"}
    # `hf` also looks for updates, so any such request ends at our server too.
    environment |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_XET": "1", "HTTPS_PROXY": address}
    advice = upload_advice("copy", FIRST_FORMAT / "cache", "hf://datasets/lab/features")
    result = subprocess.run(advice, shell=True, env=environment, capture_output=True, text=True, timeout=120)
    if taken:
        assert (uploads, "409" in result.stderr) == ([], True), result.stderr
    else:
        (repository,) = created
        assert repository.get("private") or repository.get("visibility") == "private"
        assert [path for path in uploads if path.startswith("/api/datasets/lab/features/")], result.stderr
