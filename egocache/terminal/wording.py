"""Phrases that several messages share."""

import mimetypes
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

# What each kind of folder is known by, what it is, and which command takes it.
FOLDERS = {
    "cache.json": "a cache. `egocache info` describes it, and `heads fit --features` trains on it",
    "run.json": "a run. `heads info` describes it, and `heads report` shows its results",
    "Main": "a copy of EasyCom. `egocache extract --dataset easycom --root` makes a cache from it",
    "config.json": "a model's checkpoint. `egocache extract` takes it as --weights",
}
LIST_THEM = "`egocache prepare FOLDER --out study` lists recordings in a CSV for `egocache extract --manifest`"


def explain_path(path: str | Path) -> str:
    """Say what a path holds and which command takes it, for a message about a path given in the wrong place."""
    path = Path(path)
    if path.is_dir():
        return _explain_folder(path)
    if not path.exists():
        return "There is no such file or folder"
    if path.name in FOLDERS:
        return f"It is a file, and its folder is {FOLDERS[path.name]}"
    if is_media(path):
        return f"It is a recording, which `heads predict` takes with a run. {LIST_THEM}"
    if path.suffix == ".csv":
        return "It is a file. If it lists recordings, give it to `egocache extract --manifest`"
    return "It is a file"


def _explain_folder(folder: Path) -> str:
    for mark, what in FOLDERS.items():
        if (folder / mark).exists():
            return f"It is {what}"
        inner = next(folder.glob(f"*/{mark}"), None)
        if inner:
            return f"It is a folder, and {inner.parent} in it is {what}"
    table = next(folder.glob("*.csv"), None)
    if table:
        return f"It is a folder. If {table} lists your recordings, give that to `egocache extract --manifest`"
    if any(map(is_media, folder.iterdir())):
        return f"It is a folder of recordings. {LIST_THEM}"
    return "It is a folder"


def is_media(path: Path) -> bool:
    """Whether its name says that it holds sound or video."""
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith(("audio/", "video/")) or path.suffix.lower() in (".flac", ".m4a", ".mkv", ".mts", ".ogg")


def counted(number: int, noun: str) -> str:
    """Such as "1 recording" and "1,200 recordings"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def some_of(names: Iterable[str], shown: int = 8) -> str:
    """The first few names, and how many more there are."""
    all_names = list(names)
    first = ", ".join(all_names[:shown])
    more = len(all_names) - shown
    return f"{first} and {more} more" if more > 0 else first


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def flag(setting: str) -> str:
    """The command-line option of a setting, such as `--batch-size` for `batch_size`."""
    return "--" + setting.replace("_", "-")


def listed(phrases: Sequence[str], conjunction: str = "and") -> str:
    """The phrases as in a sentence: "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each key whose value differs, such as "epochs is 3, and was 1"."""
    keys = (key for key in {**then, **now} if then.get(key) != now.get(key))
    return {key: f"{key} is {now.get(key)!r:.80}, and was {then.get(key)!r:.80}" for key in keys}
