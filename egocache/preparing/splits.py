"""A seeded split of groups that leaves earlier groups where they are."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping


def draw_splits(groups: Iterable[str], fixed: Mapping[str, str], dev: float, test: float, seed: int) -> dict[str, str]:
    """The split of each group. Those not in `fixed` fill what the splits lack: first test, then dev, then train."""
    splits = {group: fixed.get(group, "") for group in groups}
    new = [group for group, split in splits.items() if not split]
    new.sort(key=lambda group: hashlib.sha256(f"{seed} {group}".encode()).digest())
    held = Counter(splits.values())
    spare, places = len(new) - (not held["train"]), list[str]()
    for split, share in (("test", test), ("dev", dev)):
        wanted = max(1, round(share * len(splits))) if share else 0
        places += [split] * min(wanted - held[split], spare - len(places))
    return splits | dict(zip(new, places + ["train"] * len(new), strict=False))
