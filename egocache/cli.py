"""The `egocache` command. It only gathers the subcommands, which are in `commands/`."""

from egocache.commands.audit import audit
from egocache.commands.bench import bench
from egocache.commands.caches import copy, info, merge, verify
from egocache.commands.extract import extract
from egocache.commands.prepare import prepare
from egocache.commands.sample import sample
from egocache.commands.view import view
from egocache.terminal.command_line import CommandLine

program = CommandLine(
    "egocache", "Extract strictly causal omni-model features of first-person recordings into caches that can be shared."
)
for command in (sample, prepare, view, extract, info, verify, copy, merge, audit, bench):
    program.command()(command)

app = program.app
main = program.main
