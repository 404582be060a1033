"""Puts the tables of a data set into the roles that a task gives them.

    task             users  lists  follows     items of a list          consumed
    recommend_items  users  items  user_items  itself, and its lists    followed and owned lists
    complete_lists   lists  items  list_items  itself                   items of the owner's other lists
    predict_ratings  users  items  ratings     itself
    predict_clicks   users  either impressions itself, or its items

What has the role of an item is called a feature here. The first features are the items themselves, in order.
They carry the items' text.
"""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, eye_array, hstack

from listrec_jax._internal import csr
from listrec_jax._internal.logs import logger
from listrec_jax.data import relations, tasks
from listrec_jax.data.dataset import (
    NO_OWNER,
    NO_PAIRS,
    TEST,
    TRAIN,
    VALIDATION,
    Catalog,
    Dataset,
    Pairs,
    Vocabulary,
)
from listrec_jax.data.tasks import Task
from listrec_jax.data.text import Corpus
from listrec_jax.errors import ListrecError

MAX_OWNER_ITEM_COUNT = 128  # Per list. Without a limit, the data would be quadratic in an owner's lists.
MIN_HOLDOUT_LENGTH = 3  # A shorter list is only trained on.
_UNRATED_NOTE = "rows of user_items without a rating or below data.min_rating, left out"
_ITEM_FEATURE_PREFIX = "\0"  # Keeps the id of an item, as a feature, distinct from that of a list.


def map_dataset(dataset: Dataset, task: Task) -> Dataset:
    """Returns `dataset` in the roles of `task`. Raises `ListrecError` if it lacks what the task needs."""
    if (error := find_task_error(dataset, task)) is not None:
        names = [name for name, other in tasks.TASKS.items() if find_task_error(dataset, other) is None]
        raise ListrecError(error + (f"; the data suits task={' or '.join(names)}" if names else ""))
    if not task.prediction and (count := dataset.notes.get(relations.DISLIKED_ITEMS_NOTE)):
        logger.warning("%s: %s", relations.DISLIKED_ITEMS_NOTE, f"{count:,}")
    match task:
        case tasks.RECOMMEND_ITEMS:
            return _map_for_item_recommendation(dataset)
        case tasks.COMPLETE_LISTS:
            return _map_for_completion(dataset)
        case tasks.PREDICT_RATINGS:
            return _map_for_ratings(dataset)
        case tasks.PREDICT_CLICKS | tasks.PREDICT_LIST_CLICKS:
            return _map_for_clicks(dataset)
    return dataset


def find_task_error(dataset: Dataset, task: Task) -> str | None:
    """Returns why `dataset` cannot be used for `task`, or None if it can."""
    if task.name in dataset.task_errors:
        return dataset.task_errors[task.name]
    counts = dataset.counts
    if task is tasks.PREDICT_RATINGS:
        ratings = dataset.rating_rows.values
        has_ratings = ratings is not None and not np.isnan(ratings).all()
        return None if has_ratings else "predict_ratings needs a user_items table with a rating column"
    if task is not tasks.RECOMMEND_LISTS:
        return None if counts.get(task.pair_table) else f"{task.name} needs rows in {task.pair_table}"
    if not counts["list_items"]:
        return "the data has no list_items rows, so there are no lists to recommend"
    if not (counts["user_items"] or counts["user_lists"]):
        return "the data needs rows in user_items, in user_lists, or in both"
    return None


def _make_item_dataset(source: Dataset, task: Task, queries: Vocabulary, pairs: Pairs) -> Dataset:
    """Returns a data set whose targets are the items, each with itself as its only feature."""
    items, is_private = source.catalog.items, source.catalog.is_private_item
    catalog = Catalog(
        users=queries,
        lists=items,
        items=_name_features(items),
        owners=np.full(len(items), NO_OWNER, np.int32),
        recommendable=np.ones(len(items), bool) if is_private is None else ~is_private,
        attributes=source.item_attributes,
        task=task,
        profiles=source.catalog.profiles,
    )
    return Dataset(
        catalog,
        item_positions=eye_array(len(items), dtype=np.int32, format="csr"),
        consumed=NO_PAIRS,
        follows=pairs,
        corpus=source.corpus,
        notes=source.notes,
        is_synthetic=source.is_synthetic,
        table_rows=source.table_rows,
        export=source.export,
        friends=source.friends,
        mapped_from=source,
    )


def _map_for_ratings(source: Dataset) -> Dataset:
    assert source.rating_rows.values is not None
    is_rated = ~np.isnan(source.rating_rows.values)
    notes = {cause: count for cause, count in source.notes.items() if cause != relations.DISLIKED_ITEMS_NOTE}
    if unrated_count := int(np.count_nonzero(~is_rated)):
        notes[_UNRATED_NOTE] = unrated_count
        logger.warning("%s: %s", _UNRATED_NOTE, f"{unrated_count:,}")
    ratings = relations.deduplicate_ratings(source.rating_rows.select_rows(is_rated))
    mapped = _make_item_dataset(source, tasks.PREDICT_RATINGS, source.catalog.users, ratings)
    return dataclasses.replace(mapped, notes=notes)


def _map_for_clicks(source: Dataset) -> Dataset:
    if source.impression_target == "item":
        return _make_item_dataset(source, tasks.PREDICT_CLICKS, source.catalog.users, source.impressions)
    catalog = dataclasses.replace(source.catalog, task=tasks.PREDICT_LIST_CLICKS)
    mapped = dataclasses.replace(source, consumed=NO_PAIRS, follows=source.impressions, mapped_from=source)
    if not source.item_positions.nnz:  # Without list_items, each list is its own only item.
        catalog = dataclasses.replace(catalog, items=_name_features(catalog.lists), is_private_item=None)
        positions = eye_array(len(catalog.lists), dtype=np.int32, format="csr")
        mapped = dataclasses.replace(mapped, item_positions=positions, corpus=Corpus(catalog.list_texts))
    return dataclasses.replace(mapped, catalog=catalog)


def _name_features(targets: Vocabulary) -> Vocabulary:
    prefix, separator = (pa.scalar(text, pa.large_string()) for text in (_ITEM_FEATURE_PREFIX, ""))
    return Vocabulary(pc.binary_join_element_wise(prefix, targets.ids, separator), targets.titles)


def _map_for_item_recommendation(source: Dataset) -> Dataset:
    catalog, follows = source.catalog, source.follows
    mapped = _make_item_dataset(source, tasks.RECOMMEND_ITEMS, catalog.users, source.consumed)
    features, item_count = mapped.catalog.items, len(catalog.items)
    features = Vocabulary(
        pa.concat_arrays([features.ids, catalog.lists.ids]),
        pa.concat_arrays([features.titles, catalog.lists.titles]),
    )
    item_features = hstack([mapped.item_positions, source.item_positions.T], format="csr").sorted_indices()

    item_times = None
    if source.item_times is not None:  # An item's first feature is the item itself, which has no time.
        by_item = csr.with_values(source.item_positions, source.item_times).T.tocsr()
        item_times = np.insert(by_item.data, by_item.indptr[:-1], -np.inf)

    # An owned list has no time, so a split by time keeps it.
    shape = catalog.owned.shape
    user_lists = Pairs.from_csr(csr.to_binary(follows.to_csr(shape) + catalog.owned))
    if follows.times is not None:
        times = np.full(len(user_lists.users), -np.inf)
        times[follows.to_csr(shape)[user_lists.users, user_lists.targets] > 0] = follows.times
        user_lists = user_lists._replace(times=times)

    own_items = csr.to_binary(catalog.owned @ source.item_positions)
    hidden_items = source.disliked_items.to_csr(own_items.shape) + own_items
    is_private = np.pad(~_find_public_lists(source), (item_count, 0))
    return dataclasses.replace(
        mapped,
        catalog=dataclasses.replace(mapped.catalog, items=features, is_private_item=is_private),
        item_positions=csr.with_values(item_features, csr.get_entry_offsets(item_features) + 1),
        item_times=item_times,
        consumed=user_lists._replace(targets=user_lists.targets + np.int32(item_count)),
        corpus=Corpus(
            pa.concat_arrays([source.corpus.texts, pa.nulls(len(catalog.lists), pa.large_string())])
        ),
        disliked_lists=Pairs.from_csr(hidden_items),
    )


def _map_for_completion(source: Dataset) -> Dataset:
    catalog, positions = source.catalog, source.item_positions
    lengths = csr.repeat_per_entry(positions, csr.count_per_row(positions))
    can_hold_out = lengths >= MIN_HOLDOUT_LENGTH
    split_indices = np.select(
        [can_hold_out & (positions.data == lengths), can_hold_out & (positions.data == lengths - 1)],
        [TEST, VALIDATION],
        TRAIN,
    ).astype(np.int8)
    pairs = Pairs.from_csr(positions)._replace(split_indices=split_indices, values=positions.data)
    if source.item_times is not None and np.isfinite(source.item_times).all():
        pairs = pairs._replace(times=source.item_times)
    mapped = _make_item_dataset(source, tasks.COMPLETE_LISTS, catalog.lists, pairs)

    # Held-out items are left out, so that they cannot reach a model through the owner's other lists.
    is_shared = (split_indices == TRAIN) & csr.repeat_per_entry(positions, _find_public_lists(source))
    times = np.zeros(positions.nnz) if pairs.times is None else pairs.times
    shared_times = csr.filter_entries(csr.with_values(positions, times), is_shared)
    owner_items = _collect_owner_items(shared_times, catalog.owners)
    query_catalog = dataclasses.replace(mapped.catalog, is_private_user=~catalog.recommendable)
    if catalog.profiles:  # A private list has no owner here, and so is never a friend's.
        owners = np.where(_find_public_lists(source), catalog.owners, NO_OWNER)
        query_catalog = dataclasses.replace(query_catalog, query_owner_ids=catalog.users, query_owners=owners)
    return dataclasses.replace(
        mapped,
        catalog=query_catalog,
        consumed=owner_items._replace(times=None) if pairs.times is None else owner_items,
    )


def _collect_owner_items(list_items: csr_array, owners: np.ndarray) -> Pairs:
    """Pairs each list with up to `MAX_OWNER_ITEM_COUNT` items of the next lists of the same owner.

    The values of `list_items` [lists, items] become the times of the pairs.
    """
    lists = np.flatnonzero(owners != NO_OWNER)
    lists = lists[np.argsort(owners[lists], kind="stable")]
    grouped, list_owners = list_items[lists], owners[lists]
    lengths = csr.count_per_row(grouped)
    entry_counts = np.bincount(list_owners, lengths).astype(int)
    owner_starts, owner_counts = (
        (np.cumsum(entry_counts) - entry_counts)[list_owners],
        entry_counts[list_owners],
    )

    # Each list reads on from its own last entry, cyclically among the entries of its owner.
    counts = np.minimum(owner_counts - lengths, MAX_OWNER_ITEM_COUNT)
    rows = np.repeat(np.arange(len(lists)), counts)
    steps = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    offsets = ((grouped.indptr[1:] - owner_starts)[rows] + steps) % owner_counts[rows]
    entries = owner_starts[rows] + offsets
    pairs = Pairs(lists[rows].astype(np.int32), grouped.indices[entries], grouped.data[entries])
    return relations.deduplicate_pairs(pairs) if len(entries) else NO_PAIRS


def _find_public_lists(source: Dataset) -> np.ndarray:
    """Returns [lists] whether a reason may refer to the list. One that `lists` lacks may be deleted."""
    catalog, described_ids = source.catalog, source.table_rows["list"].ids
    if not len(described_ids):
        return catalog.recommendable
    return catalog.recommendable & np.asarray(pc.is_in(catalog.lists.ids, described_ids))
