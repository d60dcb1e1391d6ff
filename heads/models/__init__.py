"""The heads. Each maps a batch to an `Output`."""

from heads.models.egospeak import EgoSpeak
from heads.models.fused import Fused
from heads.models.parts import Head, Shapes
from heads.models.rules import Prior, Rule
from heads.settings import Settings, fusion_of


def build_head(settings: Settings, shapes: Shapes) -> Head:
    family = fusion_of(settings).family
    if family == "rule":
        return Prior() if settings.fusion == "prior" else Rule()
    return (EgoSpeak if family == "egospeak" else Fused)(settings, shapes)
