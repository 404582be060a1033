"""The commands `listrec recommend` and `listrec predict`."""

import json
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import listrec_jax as listrec
from listrec_jax._internal.logs import logger
from listrec_jax._internal.paths import to_local_path
from listrec_jax.cli import id_files
from listrec_jax.cli.output import format_table, write_output
from listrec_jax.cli.recommend_flags import ID_FLAGS
from listrec_jax.data.readers.list_edits import read_list_edits
from listrec_jax.data.tasks import COMPLETE_LISTS, TASKS
from listrec_jax.errors import ListrecError
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage import files

_USER_FLAGS = ("all_users", "include_seen", "fallback", "explain", "variety", "novelty", "diversity")


def run_recommend(options: Namespace) -> None:
    suffix = _get_output_suffix(options.output)
    flags = vars(options)
    recommender = listrec.load(options.workdir)
    task = TASKS[recommender.task]
    ids = {name: id_files.collect_ids(name, flags[name], flags[f"{name}_file"], task) for name in ID_FLAGS}
    for path in options.add_lists:
        edits = read_list_edits(path, recommender.list_attributes)
        recommender.add_lists(
            edits.items,
            titles=edits.titles,
            descriptions=edits.descriptions,
            owners=edits.owners,
            recommendable=edits.recommendable,
            attributes=edits.attributes,
            persist=False,
        )
    if withdrawn_ids := ids.pop("withdraw"):
        recommender.withdraw(**{f"{task.target}s": withdrawn_ids}, persist=False)
    result = _query_recommender(recommender, options, ids)

    if "reason_ids" in result:
        result["reason_ids"] = _format_reason_ids(result["reason_ids"], suffix)
    _write_result(result, options.output)


def run_predict(options: Namespace) -> None:
    _get_output_suffix(options.output)
    _write_result(listrec.predict(options.workdir, options.pairs_file), options.output)


def _get_output_suffix(output: Path | None) -> str:
    """Rejects a URL or an unknown format, so call it before any work is done."""
    return files.get_table_suffix(to_local_path(output, "output")) if output else ".csv"


def _write_result(result: pd.DataFrame, output: Path | None) -> None:
    if output:
        files.write_table(output, result)
        logger.info("wrote %s rows to %s", f"{len(result):,}", output)
    elif sys.stdout.isatty():
        write_output(format_table(result))
    else:
        write_output(files.escape_csv_formulas(result).to_csv(index=False))


def _format_reason_ids(reason_ids: pd.Series, suffix: str) -> pd.Series:
    if suffix == ".parquet":  # Typed arrays give the column its type even if all of them are empty.
        return reason_ids.map(lambda ids: np.array(ids, str))
    return reason_ids.map(json.JSONEncoder(ensure_ascii=False).encode) if suffix == ".csv" else reason_ids


def _query_recommender(recommender: Recommender, options: Namespace, ids: dict[str, Any]) -> pd.DataFrame:
    query_ids = ids.pop("similar_to")
    arguments = {"k": options.k, "allow": ids.pop("allow"), "block": ids.pop("block")} | _collect_filters(
        options
    )
    user_arguments = ids | {name: getattr(options, name) for name in _USER_FLAGS}
    weight = {} if options.popularity_weight is None else {"popularity_weight": options.popularity_weight}

    if options.all_lists and recommender.task == COMPLETE_LISTS.name:
        user_arguments["all_lists"] = True
    elif options.all_lists:
        _reject_flags("--all_lists", user_arguments | {"popularity_weight": weight, "similar_to": query_ids})
        return recommender.similar_lists(all_lists=True, **arguments)
    if query_ids is not None:
        other_flags = {"popularity_weight": weight, "for_item": options.for_item}
        _reject_flags("--similar_to", user_arguments | other_flags)
        is_single_query = len(query_ids) == 1 and not options.similar_to_file
        return recommender.similar_lists(query_ids[0] if is_single_query else query_ids, **arguments)
    if options.for_item is not None:
        _reject_flags("--for_item", user_arguments)
        return recommender.lists_for_item(options.for_item, **arguments, **weight)
    return recommender.recommend(**arguments, **user_arguments, **weight)


def _collect_filters(options: Namespace) -> dict[str, Any]:
    """Repeated values of one column add up in `--where`; in `--max_per`, the lowest limit applies."""
    where: dict[str, list[str]] = defaultdict(list)
    for column, values in options.where:
        where[column] += values
    return {"where": where or None, "max_per": dict(sorted(options.max_per, reverse=True))}


def _reject_flags(query_flag: str, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value:
            raise ListrecError(f"--{name} does not apply to {query_flag}")
