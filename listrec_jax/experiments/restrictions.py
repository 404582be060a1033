"""Applies the restrictions of a log to data that is trained or evaluated on."""

import dataclasses
from collections.abc import Iterable

from listrec_jax._internal.logs import logger
from listrec_jax.data import task_mapping
from listrec_jax.data.dataset import Dataset
from listrec_jax.serving.edits import restrict_catalog
from listrec_jax.storage.log.entries import Entry, Field, LogState


def restrict_dataset(dataset: Dataset, entries: Iterable[Entry]) -> Dataset:
    """Returns `dataset` with what is private or deleted hidden. A withdrawal is left to serving."""
    hidden = [
        subject
        for subject, state in LogState.from_entries(entries).items()
        if state.is_restricted(Field.RECOMMENDABLE) or state.is_restricted(Field.DELETED)
    ]
    source = dataset.original
    catalog = restrict_catalog(source.catalog, source.catalog, dict.fromkeys(hidden, False))
    if catalog is source.catalog:
        return dataset
    for kind in ("list", "item"):
        if count := int(
            catalog.get_restrictions(kind)[1].sum() - source.catalog.get_restrictions(kind)[1].sum()
        ):
            logger.warning(
                "%ss that stay hidden, as they were made private or deleted: %s", kind, f"{count:,}"
            )
    return task_mapping.map_dataset(dataclasses.replace(source, catalog=catalog), dataset.catalog.task)
