"""What several commands print."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import heads
from egocache.terminal.command_line import show


def show_report(as_json: bool, page: Path, data: Mapping[str, Any], *lines: str) -> None:
    from heads.reporting.destination import files_folder

    wrote = f"Wrote {page}. Its tables, figures and events are also in {files_folder(page)}"
    show(as_json, {"report": page, "files": files_folder(page), **data}, *lines, wrote)


def show_trained(as_json: bool, run: "heads.Run", wrote: str, **paths: Path) -> None:
    from heads.reporting.terminal import describe_briefly

    show(as_json, heads.run_info(run) | paths, describe_briefly(run), wrote)
