"""What the `egocache` and `heads` commands share: `--version`, `--quiet`, completion, notices and errors."""

import functools
import inspect
import io
import json
import logging
import math
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

import msgspec
import typer
from tqdm.contrib.logging import logging_redirect_tqdm

from egocache.errors import EgocacheError

Result = TypeVar("Result")
Command = Callable[..., None]
Quiet = Annotated[
    bool, typer.Option("--quiet", "-q", help="Hide notices and progress bars. Results and errors are still printed.")
]


class CommandLine:
    """A program with subcommands. `name` is also the name of its logger."""

    def __init__(self, name: str, description: str) -> None:
        self._name = name
        self._loggers = [logging.getLogger(package) for package in {"egocache", name}]
        self.app = typer.Typer(
            help=description,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
            context_settings={"help_option_names": ["-h", "--help"]},
        )
        show_version = typer.Option("--version", callback=self._show_version, help="Print the version and exit.")

        @self.app.callback()
        def options(version: Annotated[bool, show_version] = False, quiet: Quiet = False) -> None:
            self._hush(quiet)

    def command(self, name: str | None = None) -> Callable[[Command], Command]:
        """Add a function as a subcommand, as Typer's decorator does, and give it `--quiet`."""

        def add(function: Command) -> Command:
            @functools.wraps(function)
            def run(quiet: bool, **options: Any) -> None:
                self._hush(quiet)
                function(**options)

            signature = inspect.signature(function)
            quiet = inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Quiet)
            parameters = [*signature.parameters.values(), quiet]
            vars(run)["__signature__"] = signature.replace(parameters=parameters)
            run.__annotations__ = {**function.__annotations__, "quiet": Quiet}
            self.app.command(name)(run)
            return function

        return add

    @staticmethod
    def print_json(value: Any) -> None:
        """Print dicts, lists, dataclasses, paths and NumPy values as strict JSON, in which NaN becomes null."""
        plain = msgspec.to_builtins(value, enc_hook=_as_builtin)
        # msgspec's own encoder can't escape to ASCII, and refuses the name of a file that isn't UTF-8.
        print(json.dumps(_finite_or_none(plain), indent=1))

    def main(self) -> None:
        """Run the subcommand in `sys.argv`. A fault in the user's input ends it with a message and status 1."""
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("note: %(message)s"))
        for logger in self._loggers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with logging_redirect_tqdm(self._loggers):  # a notice gets its own line above the bar
                self.app(prog_name=self._name)
        except (EgocacheError, OSError) as error:
            sys.exit(f"error: {error}")
        finally:
            for logger in self._loggers:
                logger.removeHandler(handler)
                logger.setLevel(logging.NOTSET)

    def _hush(self, quiet: bool) -> None:
        if quiet:
            for logger in self._loggers:
                logger.setLevel(logging.ERROR)

    def _show_version(self, asked: bool) -> None:
        if asked:
            print(self._name, version("egocache"))
            raise typer.Exit


def show(as_json: bool, data: Any, *lines: object) -> None:
    """Print a command's result, either as data for a program or as lines for a person."""
    if as_json:
        CommandLine.print_json(data)
    elif lines:
        print(*lines, sep="\n")


def _as_builtin(value: Any) -> Any:
    """A NumPy value as a list or a number, and anything else, such as a path, as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _finite_or_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite_or_none(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def pass_on(options: Mapping[str, Any], target: Callable[..., Result], **changed: Any) -> Result:
    """Call a function or class with each of a command's options that it has a parameter of the same name for."""
    taken = inspect.signature(target).parameters
    arguments = {name: value for name, value in options.items() if name in taken}
    return target(**arguments | changed)
