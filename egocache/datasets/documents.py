"""A public dataset's JSON files, and our own listing of it in manifests/."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egocache.datasets.text import MAX_TEXT_MEGABYTES, check_size
from egocache.errors import EgocacheError
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer
from egocache.validation import parse_json, refusing


def read_listing(dataset: str) -> dict[str, Any]:
    package = Path(__file__).parents[1]
    # A wheel holds manifests/ inside the package; a checkout holds it beside.
    folder = package / "manifests" if (package / "manifests").is_dir() else package.parent / "manifests"
    return tomllib.loads((folder / f"{dataset}.toml").read_text("utf-8"))


@contextmanager
def open_json(
    path: Path, dataset: str, shrink: Callable[[dict[str, Any]], Any] | None = None, megabytes: int = MAX_TEXT_MEGABYTES
) -> Iterator[Any]:
    """The file's content. If the block finds it `Malformed`, the error names the file."""
    check_size(path, megabytes)
    if is_lfs_pointer(path):
        raise EgocacheError(f"{path}: is {LFS_CAUSE}")
    with refusing(f"{path}: is not in {dataset}'s JSON format"):
        # Some transcripts are cp1252. Only their words differ, and we don't read those.
        yield parse_json(path.read_text("utf-8-sig", errors="replace"), shrink)
