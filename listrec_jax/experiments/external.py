"""Exports a split for other frameworks, and reads their rankings for a comparison."""

import functools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.paths import to_local_path
from listrec_jax.config import ConfigLike, Settings, check_config, load_config
from listrec_jax.data.dataset import Catalog, Vocabulary
from listrec_jax.data.interactions import Histories
from listrec_jax.data.readers import formats
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.research import BUNDLE_FOLLOWS
from listrec_jax.data.table import Table
from listrec_jax.data.tasks import TASKS
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.evaluation.evaluator import Ranker
from listrec_jax.experiments import inputs
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, ScoreCallback
from listrec_jax.storage import atomic, files
from listrec_jax.storage.output_directory import check_output_directory


def export(
    output: str | os.PathLike[str],
    data: inputs.DataLike = None,
    *,
    config: ConfigLike = "default",
    settings: Settings = None,
) -> None:
    """Writes the split that `compare` would use, in the bundle-benchmark layout, and its id tables.

    Args:
        output: a new or empty directory.
        data: a data set or a path. The default is what the config names.
    """
    output_directory, config = to_local_path(output, "output").resolve(), load_config(config, settings)
    check_config(config)
    check_output_directory(output_directory)
    if TASKS[config.task].target != "list":
        raise UnsupportedError(f"the bundle-benchmark layout is for recommend_lists, got task={config.task}")
    dataset = inputs.load_dataset(config, data)
    split, catalog = inputs.make_split(config, dataset).tested, dataset.catalog
    if not dataset.counts["user_lists"] or "test" not in split.ground_truth:
        raise UnsupportedError("the bundle-benchmark layout needs held-out follows, and this data has none")

    follows = {"train": split.train.follows} | split.ground_truth
    matrices = {"bundle_item.txt": split.train.item_positions, "user_item.txt": split.train.consumed}
    matrices |= {
        filename: follows.get(name, csr.make_empty(1, 1)) for name, filename in BUNDLE_FOLLOWS.items()
    }
    vocabularies = {"user": catalog.users, "list": catalog.lists, "item": catalog.items}
    sizes = "\t".join(str(len(vocabulary)) for vocabulary in vocabularies.values())
    atomic.remove_incomplete_writes(output_directory)
    with atomic.write_atomically(output_directory, is_directory=True) as temporary:
        for filename, matrix in matrices.items():
            _write_pairs(temporary / filename, matrix)
        files.write_text(temporary / f"{output_directory.name}_data_size.txt", sizes + "\n")
        for kind, vocabulary in vocabularies.items():
            indices = np.arange(len(vocabulary))
            id_table = pd.DataFrame(
                {f"{kind}_index": indices, f"{kind}_id": vocabulary.get_id_column(indices)}
            )
            files.write_table(temporary / f"{kind}_ids.csv", id_table)


def _write_pairs(path: Path, matrix: csr_array) -> None:
    """Writes the row and column of each entry. Sorting a row by value puts a list's items in order."""
    rows = csr.get_entry_rows(matrix)
    order = np.lexsort((matrix.data, rows))
    pairs = pd.DataFrame({"row": rows[order], "column": matrix.indices[order]})
    pairs.to_csv(path, sep="\t", header=False, index=False)


def read_rankings(path: Path, catalog: Catalog) -> Ranker:
    """Returns the ranker for a table of `rank` with `user_id` and `list_id`, or with exported indices."""
    if (task := catalog.task).prediction:
        raise ListrecError(f"{path} holds rankings, which {task.name} cannot evaluate")
    columns = [f"{kind}_{suffix}" for suffix in ("id", "index") for kind in (task.query, task.target)]
    table = formats.read_table(path, ColumnSpec(["rank"], columns))
    users = _read_indices(path, table, task.query, catalog.users)
    lists = _read_indices(path, table, task.target, catalog.lists)
    order = np.lexsort((table.get_numbers("rank"), users))
    row_lengths = np.bincount(users, minlength=len(catalog.users))
    return Ranker(
        functools.partial(_mask_rankings, csr.build_csr(row_lengths, lists[order], len(catalog.lists)))
    )


def _read_indices(path: Path, table: Table, kind: str, vocabulary: Vocabulary) -> np.ndarray:
    if table.has_column(column := f"{kind}_id"):
        indices = pc.index_in(table.get_ids(column), vocabulary.ids).fill_null(-1).to_numpy()
    elif table.has_column(column := f"{kind}_index"):
        indices = table.get_numbers(column)
    else:
        raise ListrecError(f"{path} has neither {kind}_id nor {kind}_index")
    is_valid = (indices >= 0) & (indices < len(vocabulary)) & (indices % 1 == 0)
    table.check_rows(column, ~is_valid, "is not in this data")
    return indices.astype(int)


def _mask_rankings(
    ranked_lists: csr_array, histories: Histories, mask: Mask, k: int, callback: ScoreCallback | None
) -> Ranking:
    """Returns the first `k` lists that `mask` allows in each user's row of `ranked_lists`."""
    ranking = Ranking.make_empty(len(histories), k)
    for row, user in enumerate(histories.users):
        lists = pd.unique(csr.get_row(ranked_lists, user)[0])
        is_excluded = np.isin(lists, csr.get_row(mask.excluded, row)[0])
        top_lists = lists[mask.candidate_mask[lists] & ~is_excluded][:k]
        ranking.lists[row, : len(top_lists)] = top_lists
    return ranking
