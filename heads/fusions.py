"""Every system that `--fusion` names. `inputs` reads each family's arrays, and `models` builds its head."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fusion:
    vectors: tuple[str, ...] = ()  # arrays with a row a cutoff
    family: str = ""  # of what it adds to them
    slots: int = 0  # how many of the latest slots' tokens are attended to
    history: float | None = None  # its default, in seconds, where it reads further back than one
    identity: bool = False  # whether it follows people from slot to slot
    reads_labels: bool = False


BOTH = ("global", "audio")
PRIVILEGED = ("visibility", "delayed", "shuffled", "per-person", "aggregate")
FUSIONS = {
    "global": Fusion(("global",)),
    "audio": Fusion(("audio",)),
    "global+audio": Fusion(BOTH),
    "pooled": Fusion((*BOTH, "pooled")),
    "sva": Fusion(BOTH, "visual", slots=1),
    "tsva": Fusion(BOTH, "visual", slots=2),
    "temporal": Fusion(BOTH, "people", history=8),
    "person-set": Fusion(BOTH, "people", history=8),
    "tracks": Fusion(BOTH, "people", history=8, identity=True),
    "person-audio": Fusion(BOTH, "people", history=8, identity=True),
    "egospeak-gru": Fusion(family="egospeak", history=25.6),
    "egospeak-mamba": Fusion(family="egospeak", history=25.6),
    "egospeak-transformer": Fusion(family="egospeak", history=520),
    "global-matched": Fusion(("global",), "matched"),
    "prior": Fusion(family="rule"),
    "persistence": Fusion(family="rule", reads_labels=True),
    "silence-timeout": Fusion(family="rule", reads_labels=True),
    **{f"privileged-{kind}": Fusion(BOTH, "privileged", reads_labels=True) for kind in PRIVILEGED},
}
FAMILY_ARRAYS = {
    "visual": ("visual",),
    "people": ("person",),
    "privileged": ("person_valid",),
    "egospeak": ("audio", "visual"),
}
STREAM_OF = {
    "global": "global",
    "audio": "audio",
    "visual": "visual",
    **dict.fromkeys(("pooled", "person", "person_valid"), "people"),
}
SIGHT = frozenset(STREAM_OF) - {"global", "audio"}
