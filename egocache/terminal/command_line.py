"""What the `egocache` and `heads` commands share: `--version`, `--quiet`, completion, notices and errors."""

import functools
import inspect
import io
import json
import logging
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
        self._loggers = [logging.getLogger(each) for each in {"egocache", name}]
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

            own = inspect.signature(function)
            quiet = inspect.Parameter("quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Quiet)
            vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), quiet])
            run.__annotations__ = {**function.__annotations__, "quiet": Quiet}
            self.app.command(name)(run)
            return function

        return add

    @staticmethod
    def print_json(value: Any) -> None:
        """Print dicts, lists, dataclasses, paths and NumPy values as strict JSON, in which NaN becomes null."""
        plain = msgspec.to_builtins(value, enc_hook=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))
        print(json.dumps(json.loads(json.dumps(plain), parse_constant=lambda _: None), indent=1))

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
        for logger in self._loggers if quiet else ():
            logger.setLevel(logging.ERROR)

    def _show_version(self, asked: bool) -> None:
        if asked:
            print(self._name, version("egocache"))
            raise typer.Exit


def pass_on(options: Mapping[str, Any], target: Callable[..., Result], **changed: Any) -> Result:
    """Call a function or class with each of a command's options that it has a parameter of the same name for."""
    taken = inspect.signature(target).parameters
    return target(**{name: value for name, value in options.items() if name in taken} | changed)
