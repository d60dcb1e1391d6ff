"""Says how a planned run differs from a stored one, so that only the same run is ever replaced."""

from collections.abc import Iterator
from dataclasses import asdict

from egocache.terminal.wording import changes
from heads.models.responses import train_alike
from heads.runs.consistency import settings_in
from heads.runs.record import Record, stored_form

# What to say of the entries of a tuning or an evaluation whose values are only hashes.
HASHED = {
    "heads": "other heads are scored",
    "from": "the tuning starts from another head, or from other features or labels",
}


def differences(old: Record, new: Record) -> list[str]:
    """A phrase for each difference. A setting that an older release lacked counts as its default."""
    found = _in_the_head(old, new)
    if not found and old.folds != new.folds:
        found.append("the recordings fall into other folds")

    if bool(old.tuning) != bool(new.tuning):
        return [*found, _only_one_is_from("tune", is_new=bool(new.tuning))]
    if new.tuning:
        # Its streams are unknown until it is trained. They follow from where the tuning starts.
        return found + _in_entry("tuning", old, new)

    if bool(old.evaluation) != bool(new.evaluation):
        return [*found, _only_one_is_from("eval", is_new=bool(new.evaluation))]
    if new.evaluation:
        found += _in_entry("evaluation", old, new)
    return [*found, *_in_the_data(old, new)]


def learnt_alike(a: Record, b: Record) -> bool:
    """Whether both learnt from the same other caches and runs, whatever their folders are called."""
    return [other.digest for other in a.learnt_from] == [other.digest for other in b.learnt_from]


def _in_the_head(old: Record, new: Record) -> list[str]:
    found = list(changes(asdict(settings_in(old)), asdict(settings_in(new))).values())
    if old.code != new.code:
        found.append("the head's code differs")
    if old.predictions != new.predictions:
        found.append("the predictions differ, or only one was scored with --fixed")
    if new.behaviour:
        if not old.behaviour:
            found.append("the old run doesn't record what its head returns")
        elif not found and not train_alike(old.behaviour, new.behaviour):
            found.append("the head's code gives other logits for the same inputs, or another loss")
    return found


def _only_one_is_from(command: str, is_new: bool) -> str:
    return f"only the {'new' if is_new else 'old'} run comes from `heads {command}`"


def _in_entry(name: str, old: Record, new: Record) -> list[str]:
    changed = changes(stored_form(old)[name], stored_form(new)[name])
    return [HASHED.get(key, phrase) for key, phrase in changed.items()]


def _in_the_data(old: Record, new: Record) -> Iterator[str]:
    for name in old.streams | new.streams:
        stream = new.stream(name)
        if stream and name in old.streams:
            for cause in old.stream_differences(name, stream).values():
                yield f"the {name} stream's {cause}"
        else:
            yield f"the {name} stream differs"
    if not learnt_alike(old, new):
        yield "the caches of --also or the heads of --init differ"
    if old.labels_digest != new.labels_digest:
        yield "the recordings, their labels or their splits differ"
    if old.media_digest != new.media_digest:
        yield "the media, channels, boxes or signals that are read differ"
