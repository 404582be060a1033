"""The `embeddings` command: a run's user and list vectors, by id, for a vector database."""

import dataclasses
import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from listrec_jax._internal.paths import to_local_path
from listrec_jax.data.interactions import Histories
from listrec_jax.errors import UnsupportedError
from listrec_jax.models import operations
from listrec_jax.retrieval.scores import Scores
from listrec_jax.serving.recommender import load
from listrec_jax.serving.request import Request
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.storage.atomic import write_atomically
from listrec_jax.storage.output_directory import check_output_directory
from listrec_jax.types import Array

_MAX_BIAS_COLUMNS = 2  # Beside a local term, a table this narrow holds biases or a placeholder.


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """The result of `embeddings`. Each `vector` column holds float32 arrays of one size.

    Attributes:
        users: `user_id` and `vector`, for the users whose history the model can use.
        lists: `list_id` and `vector`, for the lists that can be recommended.
        items: `item_id` and `vector`. A run has the two tables that its task matches; the third is None.
        is_whole_score: Whether the dot product of two vectors is the score of `recommend`.
    """

    is_whole_score: bool
    users: pd.DataFrame | None = None
    lists: pd.DataFrame | None = None
    items: pd.DataFrame | None = None


def embeddings(workdir: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Embeddings:
    """Returns the vectors of a run, with its stored edits, and without private, withdrawn or deleted lists.

    Args:
        workdir: a run directory or a live directory.
        output: a new or empty directory, in which to write each table, such as `users.parquet`.

    Raises:
        UnsupportedError: if the model does not score by vectors.
    """
    directory = None if output is None else to_local_path(output, "output")
    if directory is not None:
        check_output_directory(directory)
    snapshot = load(workdir)._get_snapshot()
    catalog, task = snapshot.catalog, snapshot.catalog.task
    request = snapshot.encode_request(
        Request(all_users=task.query == "user", all_lists=task.query == "list", distinct=False)
    )
    users = np.flatnonzero(operations.find_usable_histories(snapshot.model, request.histories))
    lists = np.flatnonzero(request.mask.candidate_mask)
    scores = _compute_scores(snapshot, request.histories.take_rows(users))
    list_vectors, is_whole_score = _select_list_vectors(scores, lists)

    metadata = {"is_whole_score": json.dumps(is_whole_score)}
    tables = {
        f"{task.query}s": pa.table(
            {
                task.query_column: request.user_ids.take(users),
                "vector": _to_column(scores.queries),
            },
            metadata=metadata,
        ),
        f"{task.target}s": pa.table(
            {task.target_column: catalog.lists.ids.take(lists), "vector": _to_column(list_vectors)},
            metadata=metadata,
        ),
    }
    if directory is not None:
        with write_atomically(directory, is_directory=True) as temporary:
            for name, table in tables.items():
                pq.write_table(table, temporary / f"{name}.parquet")
    return Embeddings(is_whole_score, **{name: table.to_pandas() for name, table in tables.items()})


def _compute_scores(snapshot: Snapshot, histories: Histories) -> Scores:
    model = snapshot.model
    scores = model.score(snapshot.prepared_state, histories) if operations.scores_each_list(model) else None
    if scores is None or (scores.local is not None and scores.table.shape[1] <= _MAX_BIAS_COLUMNS):
        raise UnsupportedError(f"{model.name} does not score by vectors; export those of a model such as als")
    return scores


def _select_list_vectors(scores: Scores, lists: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns the vectors that most users see, and whether the dot product is every user's whole score."""
    table = np.asarray(scores.table)
    if scores.groups is None or scores.table_rows is None or not len(scores.groups):
        return table[lists], scores.local is None
    groups, user_counts = np.unique(scores.groups, return_counts=True)
    rows = scores.table_rows(int(groups[user_counts.argmax()]))
    return table[rows[lists]], scores.local is None and len(groups) == 1


def _to_column(vectors: Array) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(np.asarray(vectors, np.float32).ravel(), vectors.shape[1])
