"""Files in the layout of huggingface.co.

An extraction of labels alone imports this file, so PyTorch is imported only when a tensor is read.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from http.client import responses
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from egocache.backbones.names import PINNED
from egocache.backbones.rows import Release
from egocache.errors import EgocacheError
from egocache.files.hashes import hash_bytes
from egocache.files.remembered import once_for_file, recall, remember
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer
from egocache.terminal.cores import usable_cores
from egocache.terminal.wording import first_line

if TYPE_CHECKING:
    from torch import Tensor

THREADS = min(max(8, usable_cores()), 16)  # that read and hash. On few cores, most of them wait for the disk.
HASH_RECIPE = 1  # raise it if `hash_tensor` changes, so that remembered hashes are dropped
ADVICE = {
    (401,): "Check the model's name, since a missing one gets this answer. If it is right, run `hf auth login`.",
    (403,): "Log in with `hf auth login`, or ask whether a proxy or mirror blocks this model.",
    (429, *range(500, 600)): "Try again later.",
}
# By the hub's own code for a 404 that is not about the file. A user who is logged in gets the first in place of a 401.
NOT_FOUND_ADVICE = {
    "RepoNotFound": "No model that you may read has this name, so check its spelling.",
    "RevisionNotFound": "The model has no such branch, tag or commit.",
}


class AbsentError(EgocacheError):
    """The hub said that a commit has no such file. A refusal or a lost connection says nothing of the kind."""


def fetch(release: Release, name: str, optional: bool = False) -> Path:
    """A commit never changes, so the hub is not asked for a file that its client has, or an optional one it lacked."""
    from huggingface_hub import try_to_load_from_cache

    repository = str(release.repository)
    revision = release.revision
    source = f"{repository}@{revision}"
    if not PINNED.fullmatch(source):
        return download(repository, revision, name, "--weights DIR")
    with suppress(OSError, ValueError):  # the download then says what is wrong
        known = try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(known, str):
            return Path(known)
        if optional and (known is not None or recall("absent", [source, name])):
            raise AbsentError(f"{source}: has no {name}")
    try:
        return download(repository, revision, name, "--weights DIR")
    except AbsentError:
        # The client keeps no such note from a mirror, and without one the model could not be used offline.
        remember("absent", [source, name], True)
        raise


def download(repository: str, revision: str | None, name: str, option: str) -> Path:
    """`option` is how the user can give a copy instead."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    # The hub client's errors share no base class, and its HTTP library changes between versions.
    except Exception as error:
        status, code = _answer(error)
        absent = status == HTTPStatus.NOT_FOUND and code not in NOT_FOUND_ADVICE
        cause = _explain(status, code, repository) if status else first_line(error)
        kind = AbsentError if absent else EgocacheError
        raise kind(f"{repository}: can't download {name}: {cause}\nWith a copy on disk, give {option}") from None


def resolve_revision(release: Release) -> str:
    """The commit that the release's branch or tag stands at."""
    return fetch(release, "config.json").parent.name


def _answer(error: BaseException) -> tuple[int | None, str]:
    """A refusal's status, and the hub's code for it. The client may wrap it in advice to check the connection."""
    underneath: BaseException | None = error
    while underneath is not None:
        response = getattr(underneath, "response", None)
        if response is not None and response.status_code >= HTTPStatus.BAD_REQUEST:
            return response.status_code, response.headers.get("X-Error-Code", "")
        underneath = underneath.__cause__
    return None, ""


def _explain(status: int, code: str, repository: str) -> str:
    if code == "GatedRepo":  # a 403, or a 401 for a user who is not logged in
        page = f"https://huggingface.co/{repository}"
        advice = f"The model is gated. Ask for access at {page} and log in with `hf auth login`."
    elif status == HTTPStatus.NOT_FOUND:
        advice = NOT_FOUND_ADVICE.get(code, "")
    else:
        advice = next((text for statuses, text in ADVICE.items() if status in statuses), "")
    return f"the server answered {status} {responses.get(status, '')}. {advice}".rstrip()


def read_header(path: Path) -> dict[str, tuple[int, ...]]:
    if not path.is_file():
        raise EgocacheError(f"{path}: is missing, and holds weights that are needed")
    if is_lfs_pointer(path):
        raise EgocacheError(f"{path}: is {LFS_CAUSE}")
    try:
        with safe_open(path, "np") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise EgocacheError(f"{path}: is truncated or not safetensors: {error}") from None


def item_bytes(path: Path, key: str) -> int:
    with safe_open(path, "np") as file:
        bits = re.search(r"\d+", file.get_slice(key).get_dtype())  # such as BF16 or F32
    return max(1, int(bits[0]) // 8) if bits else 1


def read_tensor(path: Path, key: str) -> "Tensor":
    # Opened afresh, so that the pages of a 10-GB mapping don't stay resident.
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def read_as_float32(path: Path) -> dict[str, "Tensor"]:
    """Every tensor of a small file."""
    return {key: read_tensor(path, key).float().clone() for key in read_header(path)}


def hash_tensor(tensor: "Tensor") -> str:
    import torch

    return hash_bytes(tensor.flatten().view(torch.uint8).numpy().data)


def hash_tensors(path: Path, keys: Sequence[str]) -> dict[str, str]:
    """The hash of each of these weights. They are read only if the file is new to this user, or has changed."""

    def read_and_hash() -> dict[str, str]:
        with ThreadPoolExecutor(THREADS) as pool:
            return dict(zip(keys, pool.map(lambda key: hash_tensor(read_tensor(path, key)), keys), strict=True))

    return once_for_file("hashes", path, [HASH_RECIPE, sorted(keys)], read_and_hash)
