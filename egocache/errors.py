"""How we tell the user that something is wrong: an error that stops the work, or a notice that doesn't."""

import logging

log = logging.getLogger("egocache")


class EgocacheError(Exception):
    """A fault in what the user gave us. The message names the file and the cause."""
