"""Commands in a new process, to see what they import."""

import json
import subprocess
import sys
from typing import NamedTuple

PROGRAM = """
import contextlib, importlib, io, json, sys
for program, *arguments in json.loads(sys.argv[1]):
    sys.argv = [program, *arguments]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            importlib.import_module(program + ".cli").main()
    except SystemExit as exit:
        print(json.dumps([str(exit.code or ""), list(sys.modules)]))
"""


class Answer(NamedTuple):
    command: str
    error: str  # empty if it succeeded
    imported: set[str]  # by this command or an earlier one


def fresh_commands(commands):
    """One new process runs the commands in turn."""
    words = json.dumps([command.split() for command in commands])
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, words], text=True).splitlines()
    answers = []
    for command, line in zip(commands, lines, strict=True):
        error, imported = json.loads(line)
        answers.append(Answer(command, error, set(imported)))
    return answers
