"""Whether an exception came from transformers itself, or from us."""

import traceback
from types import FrameType

from egocache.wording import first_line


def raised_by_transformers(error: BaseException) -> bool:
    """Judge by whose code comes last in the traceback. PyTorch and other libraries count as their caller's."""
    if isinstance(error, ImportError) and (error.name or "").startswith("transformers"):
        return True
    owners = [_owner(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [owner for owner in owners if owner in ("egocache", "transformers")][-1:] == ["transformers"]


def _owner(frame: FrameType) -> str:
    """A method that one of transformers' classes inherits counts as theirs."""
    of_the_object = type(frame.f_locals.get("self")).__module__.partition(".")[0]
    return of_the_object if of_the_object == "transformers" else frame.f_globals.get("__name__", "").partition(".")[0]


def describe_failure(error: BaseException) -> str:
    from transformers import __version__

    return f"transformers {__version__} failed as the reference ({type(error).__name__}: {first_line(error)})"
