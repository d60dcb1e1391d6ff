"""A seeded split of groups that leaves earlier groups where they are."""

from collections import Counter
from collections.abc import Iterable, Mapping

from egocache.files.hashes import hash_bytes


def draw_splits(groups: Iterable[str], fixed: Mapping[str, str], dev: float, test: float, seed: int) -> dict[str, str]:
    """The split of each group. Those not in `fixed` fill what the splits lack: first test, then dev, then train."""
    splits = {group: fixed.get(group, "") for group in groups}
    new = [group for group, split in splits.items() if not split]
    new.sort(key=lambda group: hash_bytes(f"{seed} {group}".encode()))
    held = Counter(splits.values())
    spare = len(new) if held["train"] else len(new) - 1  # train must have a group
    places: list[str] = []
    for split, share in (("test", test), ("dev", dev)):
        wanted = max(1, round(share * len(splits))) if share else 0
        places += [split] * min(wanted - held[split], spare - len(places))
    return splits | dict(zip(new, places + ["train"] * len(new), strict=False))
