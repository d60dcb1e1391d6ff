"""A public dataset's JSON files, and our own listing of it in manifests/."""

import json
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egocache.datasets.table import MAX_TEXT_MEGABYTES, check_size
from egocache.errors import EgocacheError
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer


def read_listing(dataset: str) -> dict[str, Any]:
    package = Path(__file__).parents[1]
    # A wheel holds manifests/ inside the package; a checkout holds it beside.
    folder = package / "manifests" if (package / "manifests").is_dir() else package.parent / "manifests"
    return tomllib.loads((folder / f"{dataset}.toml").read_text("utf-8"))


@contextmanager
def open_json(
    path: Path, dataset: str, shrink: Callable[[dict[str, Any]], Any] | None = None, megabytes: int = MAX_TEXT_MEGABYTES
) -> Iterator[Any]:
    """The file's content. Whatever surprises the block finds in it come out naming the file."""
    check_size(path, megabytes)
    if is_lfs_pointer(path):
        raise EgocacheError(f"{path}: is {LFS_CAUSE}")
    try:
        # Some transcripts are cp1252. Only their words differ, and we don't read those.
        yield json.loads(path.read_text("utf-8-sig", errors="replace"), object_hook=shrink)
    except KeyError as error:
        raise EgocacheError(f"{path}: an entry has no {error}") from None
    except json.JSONDecodeError as error:
        raise EgocacheError(f"{path}: is not in {dataset}'s JSON format (cut short, or not UTF-8?): {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise EgocacheError(f"{path}: is not in {dataset}'s JSON format: {error}") from None
