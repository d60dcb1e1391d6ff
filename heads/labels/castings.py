"""Who counts as the wearer of a recording. With `--wearer each` every speaker does in turn, and each is a casting."""

from collections import defaultdict
from collections.abc import Sequence

from egocache import EgocacheError, Speech
from egocache.constants import UNKNOWN_PERSON
from heads.labels.targets import BIN_MICROSECONDS

MARK = "/wearer-"  # no manifest or dataset gives an id with a slash
SAME_FEATURES = (
    "SAME FEATURES FOR EVERY WEARER: --wearer each changes only the labels. Features that don't know the wearer "
    "can't tell a recording's castings apart, so they can't say whose turn it is."
)


def castings(name: str, speech: Sequence[Speech], cutoffs: int, labelled: int | None, rule: str) -> dict[str, int]:
    """The person who is the wearer, by the id that a run gives the recording with that wearer.

    Castings are numbered by who speaks first, because two caches of the same labels may number their people otherwise.
    """
    if rule != "each":
        if labelled is None:
            raise EgocacheError(
                f"{name} has speech labels but no wearer, so there is no one whose speech to forecast. Give "
                '--wearer each (in a recipe, wearer = "each") to cast every speaker as the wearer in turn'
            )
        return {name: labelled}
    spans = defaultdict(list)
    for said in speech:
        if max(0, said.start_us) < min(said.end_us, cutoffs * BIN_MICROSECONDS):  # labels may outlast an excerpt
            spans[said.person].append((said.start_us, said.end_us))
    people = sorted(spans.keys() - {UNKNOWN_PERSON}, key=lambda person: sorted(spans[person]))
    if labelled is not None and labelled not in people:  # a wearer who never speaks
        people.append(labelled)
    return {f"{name}{MARK}{number}": person for number, person in enumerate(people)}


def recording_of(name: str) -> str:
    """The id of the recording that a casting is of. Any other id is given back as it is."""
    return name.rpartition(MARK)[0] or name


def refuse_tuning(rule: str) -> None:
    if rule == "each":
        raise EgocacheError(
            "tuning can't go with --wearer each, because the model would get the same media with conflicting targets"
        )
