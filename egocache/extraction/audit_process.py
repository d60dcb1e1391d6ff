"""A backbone's short audit in a process of its own, where PyTorch's and transformers' switches disturb nobody.

It reports nothing. A pass is remembered as any pass is, and the extraction then finds it. After a failure or a crash
the extraction finds none, so it runs the audit itself and says what is wrong.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import IO, cast

import torch

from egocache.auditing.loading import audit_model, ops_for
from egocache.backbones.choice import release_of
from egocache.backbones.interface import open_weights
from egocache.backbones.rows import Picture
from egocache.backbones.weights.layout import Layout
from egocache.devices import choose_device, running_on
from egocache.settings import Settings


class AuditProcess:
    """It imports its libraries at once, and leaves the weights alone until `begin`."""

    def __init__(self, settings: Settings, device: str, plain: bool) -> None:
        self.settings = settings
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},  # so it runs the same code
        )
        self._messages = cast(IO[bytes], self._process.stdin)
        self._send((settings, device, plain))

    def begin(self, pictures: Sequence[Picture | None]) -> None:
        """Call it once the weights are downloaded and hashed, so that neither is done twice."""
        self._send(pictures)

    def wait(self) -> None:
        self._process.wait()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._messages.close()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # it has died
            self._messages.write(pickle.dumps(message))


def _audit(messages: IO[bytes]) -> None:
    settings, device_name, plain = pickle.load(messages)
    torch.set_num_threads(1)
    resolve_name(cast(Layout, release_of(settings).sizes).reference)  # imports transformers
    device = choose_device(device_name)
    pictures = pickle.load(messages)
    checkpoint = open_weights(settings)
    with running_on(device, None):
        audit_model(checkpoint, ops_for(checkpoint, settings, device, plain), settings, pictures)


if __name__ == "__main__":
    _audit(sys.stdin.buffer)
