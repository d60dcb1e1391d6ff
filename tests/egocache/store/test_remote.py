"""Proxies, slow servers and the hub. Every address here is a loopback server of the test's own."""

import functools
import http.server
import os
import shlex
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
from tests.support.paths import RELEASED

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


@pytest.mark.parametrize(
    ("url", "arguments"),
    [
        ("hf://datasets/lab/features", "lab/features FOLDER . --repo-type dataset"),
        ("hf://lab/features@v2/easycom/3b/", "lab/features FOLDER easycom/3b --repo-type model --revision v2"),
    ],
)
def test_the_hub_is_refused_with_a_command_that_hf_takes(url, arguments):
    for command in (
        ["copy", FIRST_FORMAT / "cache", url],
        ["merge", FIRST_FORMAT / "cache", FIRST_FORMAT / "cache", "--out", url],
    ):
        result = run("egocache", *command)
        advice = result.err.splitlines()[-1].strip()
        assert (result.status, advice) == (1, f"hf upload {arguments} --private --exclude '.locks/*'")
    # With --help it uploads nothing, and still refuses an option that it doesn't have.
    program = shutil.which("hf", path=Path(sys.executable).parent) or shutil.which("hf")
    if not program:
        pytest.skip("needs the `hf` command of huggingface_hub")
    upload = [program, *shlex.split(advice)[1:]]
    for extra, status in (([], 0), (["--no-such-option"], 2)):
        assert subprocess.run([*upload, *extra, "--help"], capture_output=True).returncode == status
