"""The `heads` command. Its subcommands are in `commands/`."""

from collections.abc import Callable

from egocache import CommandLine
from heads.commands import forecasting, results, training

program = CommandLine("heads", "Train, score and run heads that forecast speech from an egocache cache.")
app = program.app
main = program.main
COMMANDS: dict[str, Callable[..., None]] = {
    "fit": training.fit,
    "info": results.info,
    "eval": results.evaluate,
    "score": results.score,
    "pairs": results.pairs,
    "compare": results.compare,
    "report": results.report,
    "table": results.table,
    "study": training.study,
    "tune": training.tune,
    "predict": forecasting.predict,
    "live": forecasting.live,
    "bench": forecasting.bench,
}
for name, command in COMMANDS.items():
    program.command(name)(command)
