"""Converts a run's lists and items to data frames."""

import numpy as np
import pandas as pd
import pyarrow as pa

from listrec_jax._internal import csr
from listrec_jax.data.dataset import NO_OWNER, Catalog
from listrec_jax.serving.snapshot import Snapshot


def build_lists_frame(snapshot: Snapshot) -> pd.DataFrame:
    """Returns the value of `Recommender.lists`."""
    catalog, data = snapshot.catalog, snapshot.model.data
    if catalog.task.target == "item":
        return _build_frame(_describe_lists_of_items(catalog))
    owner_indices = pa.array(catalog.owners, mask=catalog.owners == NO_OWNER)
    columns = {"list_id": catalog.lists.ids, "title": catalog.lists.titles}
    if catalog.descriptions is not None:
        columns["description"] = catalog.descriptions
    columns |= {
        "owner_id": catalog.users.ids.take(owner_indices).fill_null(""),
        "recommendable": snapshot.context.candidate_mask,
        "item_count": data.list_lengths,
        "popularity": data.popularity,
    }
    return _build_frame(columns | dict(catalog.attributes))


def build_items_frame(snapshot: Snapshot) -> pd.DataFrame:
    """Returns the value of `Recommender.items`."""
    catalog = snapshot.catalog
    if catalog.task.target == "item":
        columns = {
            "item_id": catalog.lists.ids,
            "title": catalog.lists.titles,
            "recommendable": snapshot.context.candidate_mask,
            "popularity": snapshot.model.data.popularity,
        }
        return _build_frame(columns | dict(catalog.attributes))
    items = catalog.items
    public_lists = snapshot.model.data.item_positions[np.flatnonzero(snapshot.context.candidate_mask)]
    return _build_frame(
        {"item_id": items.ids, "title": items.titles, "list_count": csr.count_per_column(public_lists)}
    )


def _describe_lists_of_items(catalog: Catalog) -> dict[str, pa.Array | np.ndarray]:
    """The lists have the role of users, or are the features that follow the items."""
    if catalog.task.query == "list":
        vocabulary, is_private, rows = catalog.users, catalog.is_private_user, slice(None)
    else:
        vocabulary, is_private, rows = catalog.items, catalog.is_private_item, slice(len(catalog.lists), None)
    is_private = np.zeros(len(vocabulary), bool) if is_private is None else is_private
    return {"list_id": vocabulary.ids[rows], "title": vocabulary.titles[rows], "is_private": is_private[rows]}


def _build_frame(columns: dict[str, pa.Array | np.ndarray]) -> pd.DataFrame:
    """Copies NumPy columns, so that modifying the frame does not affect the run."""
    return pd.DataFrame(
        {
            name: pd.arrays.ArrowStringArray(values) if isinstance(values, pa.Array) else values
            for name, values in columns.items()
        },
        copy=True,
    )
