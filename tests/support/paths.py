"""Where the checkout and the files of earlier releases are."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
RELEASED = CHECKOUT / "tests" / "released"
