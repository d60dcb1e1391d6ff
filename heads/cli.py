"""The `heads` command."""

import io
import logging
import sys
from collections.abc import Callable

import typer
from tqdm.contrib.logging import logging_redirect_tqdm

from egocache import EgocacheError
from heads.commands import acting, judging, training

app = typer.Typer(
    help="Train and judge heads that forecast speech from an egocache cache.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "fit": training.fit,
    "eval": judging.evaluate,
    "compare": judging.compare,
    "report": judging.report,
    "study": training.study,
    "tune": training.tune,
    "predict": acting.predict,
    "live": acting.live,
    "bench": acting.bench,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    logging.basicConfig(format="note: %(message)s")
    logging.getLogger("egocache").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with logging_redirect_tqdm():  # a notice gets its own line above the bar
            app()
    except (EgocacheError, OSError) as error:
        sys.exit(f"error: {error}")
