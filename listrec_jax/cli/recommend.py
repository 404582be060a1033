"""The commands `listrec recommend`, `listrec search` and `listrec predict`."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable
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
from listrec_jax.data.tasks import RECOMMEND_LISTS, Task
from listrec_jax.errors import ListrecError
from listrec_jax.serving.request import (
    ListsForItemRequest,
    Request,
    ResultFilter,
    SearchRequest,
    SimilarItemsRequest,
    SimilarListsRequest,
)
from listrec_jax.storage import files


def run_recommend(options: Namespace) -> None:
    suffix = _get_output_suffix(options.output)
    flags = vars(options)
    recommender = listrec.load(options.workdir)
    task = recommender.roles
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
    result = recommender.answer_request(_build_request(options, ids, task)).to_frame()

    if "reason_ids" in result:
        result["reason_ids"] = _format_reason_ids(result["reason_ids"], suffix)
    _write_result(result, options.output)


def run_search(options: Namespace) -> None:
    _get_output_suffix(options.output)
    flags = vars(options) | _collect_filters(options)
    for name in ("allow", "block"):
        flags[name] = id_files.collect_ids(name, flags[name], flags[f"{name}_file"], RECOMMEND_LISTS)
    request = SearchRequest(**{field.name: flags[field.name] for field in dataclasses.fields(SearchRequest)})
    _write_result(listrec.load(options.workdir).answer_request(request).to_frame(), options.output)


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


def _build_request(options: Namespace, ids: dict[str, Any], task: Task) -> ResultFilter:
    values = (
        vars(options) | ids | _collect_filters(options) | {"attributes": _collect_values(options.attributes)}
    )
    given: dict[str, Any] = {
        field.name: values[field.name]
        for field in dataclasses.fields(Request)
        if values[field.name] != field.default
    }
    given |= {name: values[name] for name in ("similar_to", "for_item") if values[name] is not None}
    if options.all_lists and task.query != "list":
        _check_flags(given, SimilarListsRequest, "--all_lists")
        return SimilarListsRequest(**given)
    if "similar_to" in given:
        list_ids = given.pop("similar_to")
        is_single_query = len(list_ids) == 1 and not options.similar_to_file
        request_class = SimilarListsRequest if task.target == "list" else SimilarItemsRequest
        _check_flags(given, request_class, "--similar_to")
        return request_class(list_ids[0] if is_single_query else list_ids, **given)
    if "for_item" in given:
        item_id = given.pop("for_item")
        if len(given.get("users", ())) == 1:
            (given["user"],) = given.pop("users")
        _check_flags(given, ListsForItemRequest, "--for_item")
        return ListsForItemRequest(item_id, **given)
    return Request(**given)


def _collect_filters(options: Namespace) -> dict[str, Any]:
    """Repeated values of one column add up in `--where`; in `--max_per`, the lowest limit applies."""
    max_per = dict(sorted(options.max_per or (), reverse=True))
    return {"where": _collect_values(options.where), "max_per": max_per or None}


def _collect_values(flag_values: list[tuple[str, list[str]]] | None) -> dict[str, list[str]] | None:
    by_column: dict[str, list[str]] = defaultdict(list)
    for column, values in flag_values or ():
        by_column[column] += values
    return by_column or None


def _check_flags(names: Iterable[str], request_class: type[ResultFilter], query_flag: str) -> None:
    field_names = [field.name for field in dataclasses.fields(request_class)]
    for name in names:
        if name not in field_names:
            raise ListrecError(f"--{name} does not apply to {query_flag}")
