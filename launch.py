"""Trains, evaluates and saves one config, as `listrec train` does.

example:
  python launch.py --config=configs/lire.py --config.model.dim=32 --workdir=RUN
"""

import argparse
import sys

from absl import app, flags, logging
from absl.flags import argparse_flags
from ml_collections import ConfigDict, config_flags

from listrec_jax._internal.plugins import load_plugins
from listrec_jax.cli import arguments, process
from listrec_jax.errors import ListrecError


def parse_flags(argv: list[str]) -> argparse.Namespace:
    """Parses absl's own flags, such as `--flagfile`, and those of `listrec train`."""
    logging.set_verbosity(logging.WARNING)  # At INFO, Orbax logs every step of a checkpoint.
    parser = argparse_flags.ArgumentParser(
        description=__doc__, epilog=arguments.SETTINGS_HELP, **arguments.PARSER_OPTIONS
    )
    arguments.add_train_flags(parser)
    return arguments.parse_flags(parser, flags.FLAGS.read_flags_from_files(argv[1:]))


def parse_overrides(config: ConfigDict, settings: dict[str, str]) -> dict[str, object]:
    """Returns `settings` as values of the types that `config` declares for them.

    What `config_flags` cannot parse stays text, for `train` to resolve: None, a key that `config` lacks (in
    `data.names`, or a comparison's model settings), and a key named like a ConfigDict method (`items`).
    """
    from listrec_jax.config import flatten_config

    keys = [key for key, _ in flatten_config(config) if not hasattr(ConfigDict, key.rpartition(".")[2])]
    argv = ["launch.py"]
    argv += [f"--config.{key}={text}" for key, text in settings.items() if key in keys and text != "None"]
    flag_values = flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
        flag_values(argv)
    except flags.Error as error:
        raise ListrecError(str(error)) from error
    return settings | config_flags.get_override_values(flag_values["config"])


def main(options: argparse.Namespace) -> None:
    with process.prepare_imports():
        from listrec_jax.cli import commands
        from listrec_jax.config import load_config
    load_plugins(options.plugin)
    # `DEFINE_config_file` is not used, because it calls a loader method that Python 3.15 removed.
    config = load_config(options.config)
    overrides = parse_overrides(load_config(config), options.settings)
    commands.run_train(config, overrides, options.workdir)


if __name__ == "__main__":
    sys.exit(process.run_program(lambda: app.run(main, flags_parser=parse_flags)))
