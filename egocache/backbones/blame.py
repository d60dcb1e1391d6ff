"""Whether a crash came from inside transformers, or is a bug of ours."""

import traceback
from types import FrameType

FUNCTION_CALLER = "egocache.backbones.function"  # whatever fails below it is the user's to see in full


def raised_by_transformers(error: BaseException) -> bool:
    """Judge by whose code comes last in the traceback. PyTorch and other libraries count as their caller's."""
    if isinstance(error, ImportError) and (error.name or "").startswith("transformers"):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_globals.get("__name__") == FUNCTION_CALLER for frame in frames):
        return False
    for frame in reversed(frames):
        package = _package_of(frame)
        if package in ("egocache", "transformers"):
            return package == "transformers"
    return False


def _package_of(frame: FrameType) -> str:
    """A method that one of transformers' classes inherits counts as theirs."""
    of_the_object = type(frame.f_locals.get("self")).__module__.partition(".")[0]
    if of_the_object == "transformers":
        return of_the_object
    return frame.f_globals.get("__name__", "").partition(".")[0]
