"""Trains, evaluates and saves one config, as `listrec train` does.

example:
  python launch.py --config=configs/lire.py --config.model.dim=32 --workdir=RUN
"""

import argparse
import sys

from absl import app, flags, logging
from absl.flags import argparse_flags

from listrec_jax._internal.plugins import load_plugins
from listrec_jax.cli import arguments, process


def parse_flags(argv: list[str]) -> argparse.Namespace:
    """Parses absl's own flags, such as `--flagfile`, and those of `listrec train`."""
    logging.set_verbosity(logging.WARNING)  # At INFO, Orbax logs every step of a checkpoint.
    parser = argparse_flags.ArgumentParser(
        description=__doc__, epilog=arguments.SETTINGS_HELP, **arguments.PARSER_OPTIONS
    )
    arguments.add_train_flags(parser)
    return arguments.parse_flags(parser, flags.FLAGS.read_flags_from_files(argv[1:]))


def main(options: argparse.Namespace) -> None:
    with process.prepare_imports():
        from listrec_jax.cli import commands
    load_plugins(options.plugin)
    commands.run_train(options.config, options.settings, options.workdir)


if __name__ == "__main__":
    sys.exit(process.run_program(lambda: app.run(main, flags_parser=parse_flags)))
