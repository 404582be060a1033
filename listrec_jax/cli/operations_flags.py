"""The flags of `evaluate`, `publish`, `embeddings`, `record` and `erase`."""

import argparse

from listrec_jax.cli.flag_types import StoreOnce, add_files_flag, add_plugin_flag, split_commas


def add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="a run or a live directory")
    add_plugin_flag(parser)


def add_publish_flags(parser: argparse.ArgumentParser) -> None:
    add_flag = parser.add_argument
    add_flag("--workdir", help="the run to publish, or a live directory with its edits")
    add_flag("--to", required=True, metavar="LIVE", help="the live directory")
    add_flag("--force", action="store_true", help="publish even if a check fails")
    add_flag("--rollback", action="store_true", help="return to the previous model, without --workdir")
    add_flag(
        "--max_shrinkage",
        type=float,
        metavar="FRACTION",
        help="by how much the lists, users, items or a table may shrink (default: 0.1)",
    )
    add_flag(
        "--max_change",
        type=float,
        metavar="FRACTION",
        help="how much of a table of the live model may be gone or changed (default: 0.2)",
    )
    add_flag(
        "--significance",
        type=float,
        metavar="P",
        help="the p-value below which a worse run fails (default: 0.025)",
    )
    add_plugin_flag(parser)


def add_embeddings_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="a run or a live directory")
    parser.add_argument("--output", required=True, help="a new or empty directory")
    add_plugin_flag(parser)


def add_record_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="a run or a live directory")
    description = "a table of user_id, kind, list_id or item_id, and optionally timestamp"
    parser.add_argument("--events_file", required=True, action=StoreOnce, metavar="FILE", help=description)
    add_plugin_flag(parser)


def add_erase_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="a run or a live directory")
    parser.add_argument(
        "--users", action="extend", type=split_commas, metavar="IDS", help="the users to erase"
    )
    add_files_flag(parser, "--users_file", "a .txt file with one id per line, or a table with user_id")
    add_plugin_flag(parser)
