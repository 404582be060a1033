"""Defines and parses the flags of each command. Nothing heavy is imported here, so `--help` is quick."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from listrec_jax.cli.flag_types import (
    add_files_flag,
    add_plugin_flag,
    split_commas,
    split_integers,
)
from listrec_jax.cli.operations_flags import (
    add_embeddings_flags,
    add_erase_flags,
    add_evaluate_flags,
    add_publish_flags,
    add_record_flags,
)
from listrec_jax.cli.recommend_flags import add_predict_flags, add_recommend_flags, add_search_flags
from listrec_jax.errors import ListrecError, make_unknown_name_error

SETTING_PREFIX = "--config."
SETTINGS_HELP = """\
--config.NAME=VALUE changes any setting, for example:
  --config.data.path=DIR     a directory of tables, an s3:// or gs:// URL, or a SQLAlchemy URL
  --config.data.name=youshu  a public data set, downloaded once
  --config.task=TASK         recommend_lists, recommend_items, complete_lists,
                             predict_ratings or predict_clicks
  --config.seed=1  --config.model.dim=32  --config.eval.ks=10,50
"""
_COMMANDS_WITHOUT_LOG = ("inspect", "compare", "sweep", "export")
PARSER_OPTIONS: dict[str, Any] = {
    "formatter_class": argparse.RawDescriptionHelpFormatter,
    "allow_abbrev": False,
    "exit_on_error": False,
}


class _Command(NamedTuple):
    name: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    summary: str
    example: str
    takes_settings: bool = True


def parse_command(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of `listrec`. The result's `command` is the name of the command."""
    commands = {command.name: command for command in COMMANDS}
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise make_unknown_name_error("command", argv[0], commands)
    options = parse_flags(_build_parser(), argv)
    if options.settings and not commands[options.command].takes_settings:
        raise ListrecError(
            f"{options.command} takes no {SETTING_PREFIX}NAME settings: it uses those of the run"
        )
    return options


def parse_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv` with `parser`, and collects the `--config.NAME=VALUE` flags in `settings`."""
    settings, other_arguments = _split_settings(argv)
    try:
        options, unknown_arguments = parser.parse_known_args(other_arguments)
    except argparse.ArgumentError as error:
        raise ListrecError(str(error)) from error
    if unknown_arguments:
        flags = [f"--{name}" for name in vars(options) if name != "command"]
        raise make_unknown_name_error("flag", re.split(r"=|(?<=://)", unknown_arguments[0])[0], flags)
    options.settings = settings
    return options


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `listrec train`, `listrec sweep` and `launch.py` share."""
    _add_config_flag(parser, default="auto")
    _add_workdir_flag(parser)
    add_plugin_flag(parser)


def _split_settings(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the settings by dotted name, and the other arguments."""
    settings, other_arguments = {}, []
    remaining = iter(argv)
    for argument in remaining:
        if not argument.startswith(SETTING_PREFIX):
            other_arguments.append(argument)
            continue
        name, equals_sign, value = argument.removeprefix(SETTING_PREFIX).partition("=")
        if not equals_sign and (value := next(remaining, "--")).startswith("--"):
            raise ListrecError(f"{argument} needs a value, as in {argument}=VALUE")
        settings[name] = value
    return settings, other_arguments


class _PrintVersion(argparse.Action):
    """Looks up the version only when it is requested, because `importlib.metadata` is slow to import."""

    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        import importlib.metadata

        print(f"listrec {importlib.metadata.version('listrec-jax')}")
        parser.exit()


def _build_parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser("listrec", description="Recommends user-made lists.", **PARSER_OPTIONS)
    root.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the version and exit",
    )
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_flags, summary, example, takes_settings in COMMANDS:
        settings_help = SETTINGS_HELP if takes_settings else ""
        epilog = f"{settings_help}\nexample:\n  listrec {name} {example}"
        description = f"{summary[0].upper()}{summary[1:]}."
        parser = subparsers.add_parser(
            name, help=summary, description=description, epilog=epilog, **PARSER_OPTIONS
        )
        add_flags(parser)
        if name not in _COMMANDS_WITHOUT_LOG:
            parser.add_argument(
                "--store",
                metavar="URL",
                help="the PostgreSQL database of the edits (default: $LISTREC_STORE)",
            )
    return root


def _add_config_flag(parser: argparse.ArgumentParser, default: str = "default") -> None:
    parser.add_argument(
        "--config", default=default, help="a built-in config's name, or a file (default: %(default)s)"
    )


def _add_workdir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", help="the directory to write or resume (default: a new one under runs/)")


def _add_compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--configs", action="extend", type=split_commas, default=[], help="names or files")
    parser.add_argument("--seeds", action="extend", type=split_integers, help="(default: 0,1,2)")
    add_flag = parser.add_argument
    add_flag(
        "--trials", type=int, default=1, help="settings that each model may try on validation (default: 1)"
    )
    add_flag("--folds", type=int, default=1, help="rolling splits by time (default: 1)")
    add_flag("--baseline", help="the model to test the others against (default: the best on validation)")
    add_flag(
        "--metrics", action="extend", type=split_commas, default=[], help="the columns, such as recall@20,auc"
    )
    add_files_flag(parser, "--rankings", "another framework's ranked lists, as one more model")
    _add_workdir_flag(parser)
    add_plugin_flag(parser)


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    add_train_flags(parser)
    add_flag = parser.add_argument
    add_flag(
        "--grid", action="append", nargs="+", default=[], metavar=("SETTING", "VALUE"), help="values to try"
    )
    add_flag(
        "--range",
        action="append",
        nargs=3,
        default=[],
        metavar=("SETTING", "LOW", "HIGH"),
        help="sample from this range, log-uniformly if LOW is above 0",
    )
    add_flag(
        "--trials",
        type=int,
        help="random trials (default: the whole grid); alone, it searches the model's own space",
    )


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_config_flag(parser)
    parser.add_argument("--output", required=True, type=Path, help="a new or empty directory")


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    def add_flag(name: str, default: object, description: str, **options: Any) -> None:
        """argparse converts a default that is a string, as it does the flag's value."""
        variable = f"LISTREC_{name.upper()}"
        description += f" (default: ${variable}" + (")" if default is None else f", or {default})")
        value = os.environ.get(variable) or default
        parser.add_argument(f"--{name}", default=value, required=value is None, help=description, **options)

    add_flag("workdir", None, "a live directory or a finished run")
    add_flag("host", "127.0.0.1", "any other than loopback needs a token")
    add_flag("port", 8000, "0 selects a free one", type=int)
    add_flag("workers", 1, "the number of processes", type=int)
    add_flag("keep_alive", 75, "of an idle connection", type=int, metavar="SECONDS")
    description = "a Python file that registers a model (default: the paths in $LISTREC_PLUGIN, as in $PATH)"
    add_files_flag(parser, "--plugin", description)


COMMANDS = (
    _Command(
        "train",
        add_train_flags,
        "train, evaluate and save one config",
        "--config.data.path=DIR --workdir=RUN",
    ),
    _Command(
        "recommend",
        add_recommend_flags,
        "recommend lists or items from a finished run",
        "--workdir=RUN --users=ann,bob --k=10",
        takes_settings=False,
    ),
    _Command(
        "search",
        add_search_flags,
        "find lists by a text",
        '--workdir=RUN --text="cozy mysteries" --user=ann',
        takes_settings=False,
    ),
    _Command(
        "record",
        add_record_flags,
        "store events of users",
        "--workdir=LIVE --events_file=events.csv",
        takes_settings=False,
    ),
    _Command(
        "erase",
        add_erase_flags,
        "erase users from a live directory or a run",
        "--workdir=LIVE --users=ann,bob",
        takes_settings=False,
    ),
    _Command(
        "predict",
        add_predict_flags,
        "predict ratings or clicks from a finished run",
        "--workdir=RUN --pairs_file=pairs.csv --output=ratings.csv",
        takes_settings=False,
    ),
    _Command(
        "serve",
        _add_serve_flags,
        "serve a live directory or a run over HTTP",
        "--workdir=LIVE --port=8000",
        takes_settings=False,
    ),
    _Command(
        "evaluate",
        add_evaluate_flags,
        "evaluate a finished run on the follows that it has not been trained on",
        "--workdir=RUN --config.data.path=DIR --config.eval.ks=5,50",
    ),
    _Command(
        "publish",
        add_publish_flags,
        "check a run against the live model, and then make it live",
        "--workdir=RUN --to=LIVE",
        takes_settings=False,
    ),
    _Command(
        "move_log",
        add_evaluate_flags,
        "move the edits, events and erasures from SQLite to PostgreSQL",
        "--workdir=LIVE --store=postgresql://HOST/DB",
        takes_settings=False,
    ),
    _Command(
        "embeddings",
        add_embeddings_flags,
        "write a run's user and list vectors as Parquet",
        "--workdir=RUN --output=OUT",
        takes_settings=False,
    ),
    _Command(
        "inspect",
        _add_config_flag,
        "describe a data set, and which models it supports",
        "--config.data.path=DIR",
    ),
    _Command(
        "compare",
        _add_compare_flags,
        "compare models over seeds on one split",
        "--configs=glb,als,lire_plus --trials=10 --baseline=glb --config.data.path=DIR",
    ),
    _Command(
        "sweep",
        _add_sweep_flags,
        "search settings on the validation split",
        "--config=als --grid model.dim 32 64 --range model.l2 1 100 --trials=20 --config.data.path=DIR",
    ),
    _Command(
        "export",
        _add_export_flags,
        "write the split in the bundle-benchmark layout",
        "--config.data.path=DIR --output=OUT",
    ),
)
