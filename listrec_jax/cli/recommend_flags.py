"""The flags of `listrec recommend` and `listrec predict`."""

import argparse
from pathlib import Path
from typing import NamedTuple

from listrec_jax.cli.flag_types import (
    StoreOnce,
    add_files_flag,
    add_plugin_flag,
    split_commas,
)


class IdFlag(NamedTuple):
    column: str | None  # What `--NAME_file` reads from a table; None for the id of what is recommended.
    description: str


ID_FLAGS = {
    "users": IdFlag("user_id", "known users (default: one anonymous user)"),
    "items": IdFlag("item_id", "items to add to the history, or to the list"),
    "lists": IdFlag("list_id", "followed lists to add to the history, or the lists to complete"),
    "allow": IdFlag(None, "recommend only these lists or items"),
    "block": IdFlag(None, "never recommend these"),
    "withdraw": IdFlag(None, "never recommend these, nor name them in explanations"),
    "similar_to": IdFlag("list_id", "return lists similar to each of these"),
}


def _parse_where(text: str) -> tuple[str, list[str]]:
    """Without a value, as in `language=`, it selects the lists that have none."""
    column, separator, values = text.partition("=")
    if not (column and separator):
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUES, such as language=en,fr, got {text!r:.80}")
    return column, split_commas(values) or [""]


def _parse_max_per(text: str) -> tuple[str, int]:
    column, _, limit = text.rpartition("=")
    if not (column and limit.isdecimal() and int(limit) >= 1):
        raise argparse.ArgumentTypeError(
            f"expected COLUMN=N with N >= 1, such as owner_id=2, got {text!r:.80}"
        )
    return column, int(limit)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add_flag = parser.add_argument
    add_flag("--workdir", required=True, help="the run directory")
    add_flag("--output", type=Path, help="a .csv, .parquet or .jsonl file (default: standard output)")
    add_plugin_flag(parser)


def add_predict_flags(parser: argparse.ArgumentParser) -> None:
    _add_run_flags(parser)
    parser.add_argument(
        "--pairs_file",
        required=True,
        action=StoreOnce,
        metavar="FILE",
        help="a table of user_id, item_id and optionally timestamp",
    )


def add_recommend_flags(parser: argparse.ArgumentParser) -> None:
    _add_run_flags(parser)
    add_flag = parser.add_argument
    add_flag("--k", type=int, default=10, help="results per user or list (default: %(default)s)")

    id_group = parser.add_argument_group(
        "ids",
        "Separate ids with commas, or use --NAME_file: a .txt file with one id per line, or a table,\n"
        "in which a user_id column makes the ids per user. Repeated flags and files add up.",
    )
    for name, flag in ID_FLAGS.items():
        id_group.add_argument(
            f"--{name}", action="extend", type=split_commas, metavar="IDS", help=flag.description
        )
        add_files_flag(id_group, f"--{name}_file")

    add_query_flag = parser.add_mutually_exclusive_group().add_argument
    add_query_flag("--all_users", action="store_true", help="every known user")
    add_query_flag(
        "--all_lists", action="store_true", help="for every public list: similar lists, or its completion"
    )
    add_query_flag("--for_item", action=StoreOnce, metavar="ITEM", help="the best lists with this item")

    add_files_flag(
        parser,
        "--add_lists",
        "a list_items table, with optional columns of lists, to apply for this call",
    )
    add_flag(
        "--where",
        action="append",
        default=[],
        type=_parse_where,
        metavar="COLUMN=VALUES",
        help="only lists with one of these values of an attribute or owner_id; repeat for more columns",
    )
    add_flag(
        "--max_per",
        action="append",
        default=[],
        type=_parse_max_per,
        metavar="COLUMN=N",
        help="at most N results of a query with the same value of an attribute or owner_id",
    )
    add_flag("--include_seen", action="store_true", help="include lists that the user follows")
    add_flag("--fallback", action="store_true", help="give unknown users popular lists instead of an error")
    add_flag("--explain", action="store_true", help="add the reason for each result")
    add_flag("--popularity_weight", type=float, help="scales the popularity term of a score (default: 1)")
    add_flag("--variety", type=float, default=0.0, help="0 to 1: weight of uncovered items against the score")
    add_flag("--novelty", type=float, help="coverage models: weight of items not yet consumed")
    add_flag("--diversity", type=float, help="coverage models: weight of the spread over topics")
