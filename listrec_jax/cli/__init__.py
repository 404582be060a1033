"""The `listrec` command. Results go to standard output; progress, logs and errors go to standard error."""

import sys
from collections.abc import Sequence

from listrec_jax.cli import arguments, process


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's arguments, and returns the exit status."""

    def run_command() -> None:
        options = arguments.parse_command(sys.argv[1:] if argv is None else argv)
        with process.prepare_imports():
            from listrec_jax.cli import commands
        commands.run_command(options)

    return process.run_program(run_command)
