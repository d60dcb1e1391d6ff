"""The logger that the package's notices go to."""

import logging

log = logging.getLogger("heads")
