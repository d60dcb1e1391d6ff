"""Edits and damages a run's files."""

import hashlib
import json

from egocache.files.hashes import digest


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def reseal(folder):
    """Give an edited run matching hashes, as its author could."""
    record = json.loads((folder / "run.json").read_bytes())
    record.pop("checksum", None)
    for name in record["files"] if isinstance(record.get("files"), dict) else ():
        if (folder / name).is_file():
            record["files"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    (folder / "run.json").write_text(json.dumps(record | {"checksum": digest(record)}))


def edit(path, *keys, to):
    entry = content = json.loads(path.read_bytes())
    for key in keys[:-1]:
        entry = entry[key]
    entry[keys[-1]] = to
    path.write_text(json.dumps(content))
