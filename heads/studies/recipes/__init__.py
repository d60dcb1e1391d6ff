"""The recipes that come with the package. `--help` lists them, so nothing slow is imported here."""

from importlib import resources
from pathlib import Path


def shipped() -> dict[str, Path]:
    """Each recipe's file, by its name."""
    folder = Path(str(resources.files(__name__)))
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}
