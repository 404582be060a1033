"""Predicts the ratings or the clicks of pairs of ids."""

import os
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal.logs import logger
from listrec_jax._internal.paths import to_local_path
from listrec_jax.data.categories import VALUE_SEPARATOR
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.optional_tables import read_context
from listrec_jax.data.readers import formats
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.frames import read_frame
from listrec_jax.data.timestamps import parse_timestamps
from listrec_jax.errors import UnsupportedError
from listrec_jax.models.ratings.base import RatingModel
from listrec_jax.serving.request_ids import check_spelling
from listrec_jax.serving.snapshot import Snapshot

type PairsLike = pd.DataFrame | pa.Table | Mapping[str, object] | str | os.PathLike[str]
"""A frame, a dict of columns, or the path of a table."""


def make_pairs_spec(snapshot: Snapshot) -> ColumnSpec:
    task, data = snapshot.catalog.task, snapshot.model.data
    spec = ColumnSpec([task.query_column, task.target_column], ["timestamp"])
    return spec.with_attributes([*(data.follow_context or ()), *data.profiles.attributes])


def predict_pairs(snapshot: Snapshot, pairs: PairsLike) -> pd.DataFrame:
    """Returns the result of `Recommender.predict`."""
    catalog, model = snapshot.catalog, snapshot.model
    if not isinstance(model, RatingModel):
        raise UnsupportedError(
            f"`predict` needs the task predict_ratings or predict_clicks, but this has {catalog.task.name}"
        )
    vocabularies = {catalog.task.query_column: catalog.users, catalog.task.target_column: catalog.lists}
    spec = make_pairs_spec(snapshot)
    if isinstance(pairs, str | os.PathLike):
        table = formats.read_table(to_local_path(pairs, "pairs"), spec)
    else:
        table = read_frame(pairs, spec, "pairs")
        formats.log_unused_columns(table, spec)
    columns, indices, unknown_counts = {}, [], {}
    for name, vocabulary in vocabularies.items():
        ids = table.get_ids(name)
        distinct_ids = ids.dictionary.to_pylist()
        found = [vocabulary.index.get(key, -1) for key in distinct_ids]
        if unknown_ids := [key for key, index in zip(distinct_ids, found, strict=True) if index < 0]:
            check_spelling(vocabulary, unknown_ids, name)
        indices.append(np.array(found, int)[ids.indices.to_numpy()])
        columns[name] = pd.arrays.ArrowStringArray(pc.cast(ids, pa.large_string()))
        unknown_counts[name] = int(np.count_nonzero(indices[-1] < 0))
    times = parse_timestamps(table, "timestamp") if table.has_column("timestamp") else None
    context = read_context(
        table, [name for name in spec.attributes if table.has_column(name)], VALUE_SEPARATOR
    )

    values = model.predict_ratings(
        snapshot.prepared_state, Pairs(indices[0], indices[1], times, context=context)
    )
    frame = pd.DataFrame(columns | {str(catalog.task.prediction): values})
    frame.attrs["unknown"] = {name: count for name, count in unknown_counts.items() if count}
    for name, count in frame.attrs["unknown"].items():
        logger.warning("%s rows have an unknown %s, and are predicted from the biases", f"{count:,}", name)
    return frame
