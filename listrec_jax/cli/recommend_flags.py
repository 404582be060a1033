"""The flags of `listrec recommend`, `listrec search` and `listrec predict`."""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from listrec_jax.cli.flag_types import (
    StoreOnce,
    add_files_flag,
    add_plugin_flag,
    split_commas,
)
from listrec_jax.serving.request import Request, ResultFilter, SearchRequest


def _describe_field(field: dataclasses.Field[Any]) -> str:
    return field.metadata["description"].replace("`", "")


# The flags that take ids, and their descriptions. Each has a --NAME_file too.
ID_FLAGS = {
    field.name: _describe_field(field) for field in dataclasses.fields(Request) if "Ids" in str(field.type)
} | {
    "withdraw": "Lists neither to return nor to name in explanations.",
    "similar_to": "Returns lists, or in the other tasks items, similar to each of these.",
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


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {text!r:.80}")
    return text.lower() == "true"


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
        help="a table of user_id, item_id or list_id, and optionally timestamp and the context",
    )


_OPTIONS_BY_ANNOTATION: dict[object, dict[str, Any]] = {
    "bool": {"action": "store_true"},
    "int": {"type": int},
    **{annotation: {"action": StoreOnce} for annotation in ("str", "str | None", "Id | None")},
    "float": {"type": float},
    "PerUserWeight": {"type": float},
    **{
        annotation: {"action": "append", "type": _parse_where, "metavar": "COLUMN=VALUES"}
        for annotation in ("Where", "UserAttributes")
    },
    "MaxPer": {"action": "append", "type": _parse_max_per, "metavar": "COLUMN=N"},
}


def _add_field_flags(parser: argparse.ArgumentParser, request_class: type[ResultFilter]) -> None:
    """Adds a flag for each field that is not a collection of ids."""
    for field in dataclasses.fields(request_class):
        if field.name in ID_FLAGS:
            continue
        options: dict[str, Any] = dict(
            _OPTIONS_BY_ANNOTATION[field.type], default=field.default, help=_describe_field(field)
        )
        if field.default is dataclasses.MISSING:
            options |= {"required": True, "default": None}
        elif field.default:
            options["help"] += " (default: %(default)s)"
        if field.default is True:
            options |= {
                "action": "store",
                "type": _parse_boolean,
                "nargs": "?",
                "const": True,
                "metavar": "BOOL",
            }
        parser.add_argument(f"--{field.name}", **options)


def _add_id_flags(parser: argparse._ActionsContainer, names: Iterable[str]) -> None:
    for name in names:
        parser.add_argument(
            f"--{name}", action="extend", type=split_commas, metavar="IDS", help=ID_FLAGS[name]
        )
        add_files_flag(parser, f"--{name}_file")


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    _add_run_flags(parser)
    _add_field_flags(parser, SearchRequest)
    _add_id_flags(parser, ("allow", "block"))


def add_recommend_flags(parser: argparse.ArgumentParser) -> None:
    _add_run_flags(parser)
    id_group = parser.add_argument_group(
        "ids",
        "Separate ids with commas, or use --NAME_file: a .txt file with one id per line, or a table,\n"
        "in which a user_id column makes the ids per user. Repeated flags and files add up.",
    )
    _add_id_flags(id_group, ID_FLAGS)
    id_group.add_argument(
        "--for_item",
        action=StoreOnce,
        metavar="ITEM",
        help="Returns the best lists with this item, for the one of --users.",
    )
    _add_field_flags(parser, Request)
    add_files_flag(
        parser, "--add_lists", "A list_items table, with optional columns of lists, to apply for this call."
    )
