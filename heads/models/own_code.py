"""Loads the class of a user's own `Head`. Settings that name a built-in head pass through without importing torch."""

import inspect
import shlex
from dataclasses import replace

from egocache import Code, EgocacheError, load_code
from egocache.errors import blaming
from heads.fusions import CustomFusion, own_row
from heads.settings import Settings


def load_head_class(given: object) -> Code:
    from heads.models.parts import Head  # which imports PyTorch

    code = load_code(given)
    with blaming(code.name):
        if not (isinstance(code.value, type) and issubclass(code.value, Head)):
            raise EgocacheError("a --fusion must be a subclass of heads.Head")
        try:
            inspect.signature(code.value.__init__).bind(None, {})
        except TypeError:
            raise EgocacheError("its __init__ must take one argument, the shapes") from None
    return code


def load_fusion(given: object) -> str:
    """Import the class that the user names, and give its name with its row."""
    code = load_head_class(given)
    with blaming(code.name):
        row = own_row(code.value.reads, code.value.history, code.sha256, code)
    return CustomFusion.of(code.name, row)


def with_head_loaded(settings: Settings) -> Settings:
    """Import the head if the user's own settings name one. Settings that were read from a run never import."""
    if not settings.is_loaded:
        settings = replace(settings, fusion=load_fusion(settings.fusion))
    if settings.row.outside:
        raise EgocacheError("these settings are of another program's predictions, so they have no head to train")
    require_code(settings, "these settings")
    return settings


def require_code(settings: Settings, owner: object) -> None:
    if settings.row.source and not settings.row.code:
        raise EgocacheError(
            f"{owner}: a run holds only the name and hash of its author's head. If you have that code and trust it, "
            f"name it with --fusion {shlex.quote(settings.fusion)}"
        )
