"""Applies the restrictions of a log to data that is trained or evaluated on."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from listrec_jax._internal.logs import logger
from listrec_jax.data import task_mapping
from listrec_jax.data.dataset import Dataset
from listrec_jax.serving.edits import restrict_catalog
from listrec_jax.storage.log.entries import Entry, Field, LogState, ModelVersion
from listrec_jax.storage.log.erasures import Erasures, Marker


def restrict_dataset(dataset: Dataset, entries: Sequence[Entry]) -> Dataset:
    """Removes erased users, and hides what is private or deleted. A withdrawal is left to serving."""
    hidden = [
        subject
        for subject, state in LogState.from_entries(entries).items()
        if state.is_restricted(Field.RECOMMENDABLE) or state.is_restricted(Field.DELETED)
    ]
    source = _remove_erased_users(dataset.original, Erasures(entries))
    catalog = restrict_catalog(source.catalog, source.catalog, dict.fromkeys(hidden, False))
    if catalog is dataset.original.catalog:
        return dataset
    for kind in ("list", "item"):
        if count := int(
            catalog.get_restrictions(kind)[1].sum() - source.catalog.get_restrictions(kind)[1].sum()
        ):
            logger.warning(
                "%ss that stay hidden, as they were made private or deleted: %s", kind, f"{count:,}"
            )
    return task_mapping.map_dataset(dataclasses.replace(source, catalog=catalog), dataset.catalog.task)


def _remove_erased_users(source: Dataset, erasures: Erasures) -> Dataset:
    """Of a user who has returned, only the rows that are dated before the erasure are removed."""
    cutoffs = _find_erasure_times(source, erasures)
    if np.isinf(cutoffs).all():
        return source
    absent_users = erasures.find_erased_users(
        source.catalog.users, ModelVersion(0, source.export).user_export_time
    )
    cutoffs[list(absent_users)] = np.inf
    if absent_users:
        logger.warning("erased users whose rows are left out: %s", f"{len(absent_users):,}")
    return source.remove_user_rows(cutoffs)


def _find_erasure_times(source: Dataset, erasures: Erasures) -> np.ndarray:
    """Returns [users] seconds, and −∞ for a user who was never erased."""
    times = np.full(len(source.catalog.users), -np.inf)
    for user, time_ns in erasures.find_erased_users(source.catalog.users, export_time=0).items():
        times[user] = time_ns / 1e9
    return times


def list_returns(dataset: Dataset, entries: Sequence[Entry]) -> list[Entry]:
    """Returns a marker for each erased user who has a row that is dated after the erasure."""
    source, erasures = dataset.original, Erasures(entries)
    times, markers = _find_erasure_times(source, erasures), []
    for pairs in (source.follows, source.consumed, source.impressions):
        if pairs.times is not None:
            is_later = np.isfinite(times[pairs.users]) & (pairs.times > times[pairs.users])
            for user_id in source.catalog.users.ids.take(np.unique(pairs.users[is_later])).to_pylist():
                markers += erasures.list_returns([user_id], erasures.get_time(Marker.ERASED, user_id) + 1)
    return markers
