"""A cache's folder, on disk or at an fsspec URL. Nothing read through one lies outside it."""

import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from egocache.errors import EgocacheError
from egocache.files.locks import LOCKS, lock
from egocache.files.writing import write_atomically

PIECE_BYTES = 2**22
SILENCE = 60  # seconds without a byte, after which an HTTP server is given up on
HUB_REPOSITORY = re.compile(r"hf://(?!buckets/)(?:(dataset|space|model)s/)?([^/@]*/?[^/@]*)(?:@([^/]+))?/?(.*)")


class DamageError(EgocacheError):
    """A file of a cache is missing, or is not what was written."""

    def __init__(self, where: object, cause: str) -> None:
        super().__init__(where, cause)
        self.problem = f"{where}: {cause}"

    def __str__(self) -> str:
        return f"{self.problem}. Copy the cache again, or run `egocache verify` and then the same `egocache extract`"


class Folder(ABC):
    location: Path | str

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Raises FileNotFoundError only where the file is absent. Only a local file can be relied on to seek."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write the whole file or none of it. Only one thread at a time may write through one folder."""

    @abstractmethod
    def names(self) -> set[str]: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    def locked(self, name: str) -> AbstractContextManager[object]:
        """Keeps writers apart, where the file system can."""
        return nullcontext()

    def __str__(self) -> str:
        return str(self.location)

    def read(self, name: str, limit: int) -> bytes | None:
        """The file, or enough of it to show that it is over the limit. None if it is absent."""
        pieces = []
        size = 0
        try:
            with self.open(name) as file:
                while size <= limit and (piece := file.read(PIECE_BYTES)):
                    pieces.append(piece)
                    size += len(piece)
        except FileNotFoundError:
            return None
        return b"".join(pieces)


class LocalFolder(Folder):
    location: Path

    def __init__(self, path: Path, root: Path | None = None) -> None:
        self.location = path
        self._root = root or path.resolve()

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.location / name, self._root)

    def _inside(self, name: str) -> Path:
        path = self.location / name
        if not Path(os.path.realpath(path)).is_relative_to(self._root):
            raise EgocacheError(f"{path}: is a link that leads outside the cache. If you trust it, copy with `cp -rL`")
        return path

    def open(self, name: str) -> BinaryIO:
        path = self._inside(name)
        if not path.is_file():  # opening a pipe would wait for ever
            raise FileNotFoundError(path)
        return path.open("rb")

    def write(self, name: str, data: bytes) -> None:
        write_atomically(self._inside(name), data, self._inside("."))

    def locked(self, name: str) -> AbstractContextManager[object]:
        self._inside(f"{LOCKS}/{name}")
        return lock(self.location, name)

    def names(self) -> set[str]:
        if self.location.is_file():
            raise EgocacheError(f"{self}: is a file, not a folder")
        return {path.name for path in self.location.iterdir()} if self.location.exists() else set()

    def is_folder(self) -> bool:
        return self.location.is_dir()


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self.location = url.rstrip("/")
        with self._errors(""):
            self._files, self._path = url_to_fs(self.location, **_options(self.location))

    def __truediv__(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self}/{name}")

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, EgocacheError):
            raise
        except TimeoutError:
            raise EgocacheError(f"{self}/{name}: the server fell silent; run the same command again") from None
        # Each protocol's library has its own errors.
        except Exception as error:
            raise EgocacheError(f"{self}/{name}: {str(error).strip() or type(error).__name__}") from None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        # One plain GET. Given no size, fsspec would ask for it first, and call any failure "not found".
        streaming = {"block_size": 0, "size": 1} if "http" in self._files.protocol else {}
        with self._errors(name), self._files.open(f"{self._path}/{name}", "rb", **streaming) as file:
            yield file

    def write(self, name: str, data: bytes) -> None:
        with self._errors(name):
            if not getattr(self._files, "async_impl", False):  # object stores have no folders
                self._files.makedirs(f"{self._path}/{name}".rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(f"{self._path}/{name}", data)

    def names(self) -> set[str]:
        with self._errors(""):
            if not self._files.exists(self._path):
                return set()
            listed = self._files.ls(self._path, detail=False, refresh=True)
            return {name.rstrip("/").rpartition("/")[2] for name in listed}

    def is_folder(self) -> bool:
        with self._errors(""):
            return self._files.isdir(self._path)


def _options(url: str) -> dict[str, object]:
    """Left alone, aiohttp ignores the proxy variables and ends any download after five minutes."""
    if not url.startswith(("http://", "https://")):
        return {}
    from aiohttp import ClientTimeout

    return {"client_kwargs": {"trust_env": True, "timeout": ClientTimeout(connect=SILENCE, sock_read=SILENCE)}}


def open_folder(location: str | Path) -> Folder:
    text = str(location).removeprefix("file://")
    return RemoteFolder(text) if "://" in text else LocalFolder(Path(text))


def open_destination(location: str | Path) -> Folder:
    """Refuses, before any request, a place that a cache can't be written to file by file."""
    if str(location).startswith(("http://", "https://")):
        raise EgocacheError(f"{location}: HTTP can only be read")
    hub = HUB_REPOSITORY.fullmatch(str(location))
    if hub:
        kind, repository, revision, inside = hub.groups()
        private = ["--repo-type", kind or "model", "--private"]
        # An upload ignores --private where the repository exists. Creating it fails there, and so stops the upload.
        create = ["hf", "repos", "create", repository, *private]
        upload = ["hf", "upload", repository, "FOLDER", inside.rstrip("/") or ".", *private]
        if revision:
            upload += ["--revision", unquote(revision)]
        upload += ["--exclude", f"{LOCKS}/*"]
        raise EgocacheError(
            f"{location}: each file would be a commit, and the hub allows too few of those. Write the cache to a "
            "folder, and then upload that FOLDER to a new private repository. This line stops if the name is taken, "
            f"because that repository could be public:\n  {shlex.join(create)} && {shlex.join(upload)}"
        )
    return open_folder(location)
