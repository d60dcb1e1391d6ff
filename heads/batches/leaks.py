"""Finds recordings that are not independent: those of one group, and those that are made from the same file."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from egocache import EgocacheError
from egocache.constants import DATASET_NAMES

Identity = Mapping[str, Any]  # a recording's `split`, `group`, `media` and `sources`, as run.json holds them
Side = Mapping[str, Identity]  # recordings by id, which must be independent of those on every other side
OF_SPEECH = "speech-"  # starts the source that is a hash of a recording's speech times


class Overlap(NamedTuple):
    """Two recordings on different sides that are not independent."""

    first: str
    second: str
    group: str | None  # the group of both, or None where they share only a file


def files_of(identity: Identity) -> set[str]:
    """The hashes of a recording's media. An earlier release's run has only the one of all its files together."""
    return {identity["media"], *identity.get("sources", ())}


def _ties(identity: Identity) -> list[tuple[str, str]]:
    """What a recording may have in common with another."""
    files = [("file", file) for file in sorted(files_of(identity))]
    return [("group", identity["group"]), *files]


def overlaps(sides: Sequence[Side]) -> Iterator[Overlap]:
    # For each tie, the recordings that have it, by the number of their side.
    holders: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    groups = {}
    for number, side in enumerate(sides):
        for name, identity in side.items():
            groups[name] = identity["group"]
            for tie in _ties(identity):
                holders[tie][number].append(name)
    for by_side in holders.values():
        for one_side, other_side in itertools.combinations(by_side.values(), 2):
            for first, second in itertools.product(one_side, other_side):
                shared_group = groups[first] if groups[first] == groups[second] else None
                yield Overlap(first, second, shared_group)


def is_published(dataset: str | None) -> bool:
    """Whether the split is the dataset's own. It is kept even if it cuts a group, so that scores match the papers'."""
    return dataset in DATASET_NAMES


def require_apart(sides: Sequence[Side], dataset: str | None, where: object) -> list[str]:
    """Refuse media or a group that lies on two sides. Returns the groups that a published split has put on two."""
    shared = set()
    for first, second, group in overlaps(sides):
        if group is not None and is_published(dataset):
            shared.add(group)
            continue
        identities = {name: identity for side in sides for name, identity in side.items()}
        shared_files = files_of(identities[first]) & files_of(identities[second])
        if group is not None:
            cause = f"are both in the group {group}"
        elif all(file.startswith(OF_SPEECH) for file in shared_files):
            cause = "have the very same speech times"
        else:
            cause = "are made from the same file"
        pair = " and ".join(f"{name} ({identities[name]['split']})" for name in (first, second))
        raise EgocacheError(
            f"{where}: {pair} {cause}, so a score on one would reward remembering the other. Put them in one split or "
            "leave one out, and run `egocache extract` again"
        )
    return sorted(shared)


def independent_sets(recordings: Side) -> dict[str, str]:
    """A name for each recording that it shares with all that it is tied to, directly or through others.

    The name is that of the first of their groups.
    """
    parents = {identity["group"]: identity["group"] for identity in recordings.values()}

    def root(group: str) -> str:
        while parents[group] != group:
            group = parents[group]
        return group

    first_holders: dict[str, str] = {}
    for identity in recordings.values():
        for file in files_of(identity):
            holder = first_holders.setdefault(file, identity["group"])
            earlier, later = sorted([root(holder), root(identity["group"])])
            parents[later] = earlier
    return {name: root(identity["group"]) for name, identity in recordings.items()}


def in_splits(recordings: Side, splits: Collection[str]) -> Side:
    return {name: identity for name, identity in recordings.items() if identity["split"] in splits}
