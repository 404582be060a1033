"""Splits a data set into training feedback and the ground truth for validation and test."""

import dataclasses
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data import sequences, time_cut
from listrec_jax.data.dataset import TEST, TRAIN, VALIDATION, Catalog, Dataset, Pairs
from listrec_jax.data.holdout import Assigner, Assignment, SplitRule
from listrec_jax.data.interactions import Feedback

_MAX_BLOCK_ENTRIES = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    train: Feedback
    ground_truth: dict[str, csr_array]  # by split name, [users, lists]; graded if it comes from items
    description: str
    is_predefined: bool = False  # whether the split came with the data
    trains_on_all: bool = False  # whether nothing is held out
    held_out: dict[str, csr_array] = dataclasses.field(default_factory=dict)  # by split name, the pairs
    holds_out_items: bool = False  # whether `held_out` is [users, items], and not [users, lists]
    held_out_pairs: dict[str, Pairs] = dataclasses.field(default_factory=dict)  # with their times and values
    hidden_lists: csr_array | None = None  # [users, lists] disliked, and so never ranked
    # If validation was taken from a given training set: the split as given, which a model is tested on.
    given_split: "Split | None" = None

    @property
    def tested(self) -> "Split":
        """The split whose `train` a model is fitted on before it is tested."""
        return self.given_split or self

    def order_validation(self, *, by_value: bool) -> csr_array | None:
        """Returns the validation pairs as an ordered matrix, if each user's precede their test pairs."""
        if self.held_out_pairs.keys() != {"validation", "test"}:
            return None
        validation, test = self.held_out_pairs["validation"], self.held_out_pairs["test"]
        shape = self.held_out["validation"].shape
        if by_value:
            return order_pairs(validation, shape, by_value=True)
        if validation.times is None or test.times is None or validation.times.min() == test.times.max():
            return None
        test_starts = time_cut.find_earliest(test.users, test.times, shape[0])
        return (
            order_pairs(validation, shape)
            if (validation.times <= test_starts[validation.users]).all()
            else None
        )


def build_feedback(dataset: Dataset, train: Dataset | None = None) -> Feedback:
    """Returns the matrices that a model trains on: from `train`, a subset of `dataset`, or else from all."""
    counts_followers = has_followers(dataset)
    dataset = train or dataset
    catalog, follows, consumed = dataset.catalog, dataset.follows, dataset.consumed
    follow_shape = len(catalog.users), len(catalog.lists)
    user_items = consumed.to_csr((len(catalog.users), len(catalog.items)))
    if counts_followers:
        followed_lists = follows.targets[~_is_own_list(catalog, follows)]
        popularity = np.bincount(followed_lists, minlength=len(catalog.lists))
    else:
        popularity = _count_consumers(user_items, dataset.item_positions)
    has_items = csr.count_per_row(dataset.item_positions) > 0
    owned_lists = csr.filter_entries(catalog.owned, has_items[catalog.owned.indices])
    return Feedback(
        item_positions=dataset.item_positions,
        consumed=user_items,
        follows=csr.to_binary(follows.to_csr(follow_shape) + owned_lists),
        popularity=popularity,
        corpus=dataset.corpus,
        follow_times=None if follows.times is None else follows.to_csr(follow_shape, follows.times),
        follow_values=None if follows.values is None else follows.to_csr(follow_shape, follows.values),
        item_order=order_pairs(consumed, user_items.shape),
        list_order=order_pairs(follows, follow_shape, by_value=catalog.task.has_positions),
        follow_context=follows.context,
        **describe_catalog(catalog),
    )


def describe_catalog(catalog: Catalog) -> dict[str, Any]:
    """Returns the fields of `Feedback` that repeat `catalog`."""
    return {
        "list_texts": catalog.list_texts,
        "list_attributes": catalog.attributes,
        "profiles": catalog.profiles,
        "user_people": catalog.query_owners,
    }


def order_pairs(pairs: Pairs, shape: tuple[int, int], *, by_value: bool = False) -> csr_array | None:
    """Returns the ordered matrix of `pairs`, by their times or their values, or None if they have none."""
    keys = pairs.values if by_value else pairs.times
    return None if keys is None else sequences.order_entries(pairs.to_csr(shape, keys), keys, pairs.times)


def split_dataset(
    dataset: Dataset,
    *,
    seed: int,
    rule: SplitRule | None = None,
    cold: bool = False,
    unseen: csr_array | None = None,
) -> Split:
    """Holds out follows or, if there are none, items. With `cold`, a random split holds out whole lists.

    Args:
        unseen: If given, the only entries of `get_holdout_candidates` that may be held out.
    """
    are_items = not has_followers(dataset)
    pairs = dataset.consumed if are_items else dataset.follows
    assigner = Assigner(
        pairs,
        np.ones(len(pairs.users), bool) if are_items else _find_candidate_follows(dataset),
        dataset.catalog.task,
        rule or SplitRule(),
        np.random.default_rng(seed),
        are_items,
        holds_out_lists=cold and not are_items,
    )
    assignment = assigner.assign_pairs(None if unseen is None else unseen[pairs.users, pairs.targets] > 0)
    is_fixed = assignment.is_predefined and (assignment.split_indices != TRAIN).any()
    if not is_fixed and not assignment.has_enough_pairs(VALIDATION, TEST):
        amount = "is too little" if unseen is None else f"are too few new pairs ({unseen.nnz:,})"
        description = f"none: there {amount} to hold out, so training runs a fixed number of rounds"
        return Split(build_feedback(dataset), {}, description, trains_on_all=True)

    split = _build_split(dataset, assignment)
    if not (assignment.has_added_validation and split.held_out.keys() == {"validation", "test"}):
        return split
    given_indices = np.where(assignment.split_indices == TEST, TEST, TRAIN)
    given_split = _build_split(dataset, dataclasses.replace(assignment, split_indices=given_indices))
    return dataclasses.replace(split, given_split=given_split)


def hold_out_pairs(dataset: Dataset, test_pairs: csr_array) -> Split:
    """Returns the split that tests on `test_pairs`, which are entries of `get_holdout_candidates`."""
    pairs = dataset.follows if has_followers(dataset) else dataset.consumed
    split_indices = np.where(test_pairs[pairs.users, pairs.targets] > 0, TEST, TRAIN)
    return _build_split(dataset, Assignment(split_indices, "given pairs for test"))


def _build_split(dataset: Dataset, assignment: Assignment) -> Split:
    holds_out_follows, description = has_followers(dataset), assignment.description
    pairs = dataset.follows if holds_out_follows else dataset.consumed
    is_train = assignment.split_indices == TRAIN
    if not holds_out_follows:
        subset = dataclasses.replace(dataset, consumed=pairs.select_rows(is_train))
        if pairs.times is not None and dataset.item_times is not None:
            cutoff = pairs.times[is_train].max(initial=-np.inf)
            if cutoff < pairs.times[~is_train].min():
                positions = time_cut.cut_list_items(dataset, np.full(len(dataset.catalog.lists), cutoff))
                subset = dataclasses.replace(subset, item_positions=positions)
                description += ", with list_items cut at the same time"
    elif assignment.is_candidate is not None and time_cut.has_time_order(pairs):
        subset, clause = time_cut.cut_tables(dataset, ~is_train, assignment.is_candidate)
        description += clause
    else:
        subset = dataclasses.replace(dataset, follows=pairs.select_rows(is_train))
    train = build_feedback(dataset, subset)
    shape = train.follows.shape if holds_out_follows else train.consumed.shape
    held_out_pairs = {
        name: pairs.select_rows(is_held_out)
        for name, split_index in (("validation", VALIDATION), ("test", TEST))
        if (is_held_out := assignment.split_indices == split_index).any()
    }
    held_out = {name: rows.to_csr(shape) for name, rows in held_out_pairs.items()}
    ground_truth = {
        name: matrix if holds_out_follows else derive_ground_truth(matrix, train, get_dislikes(dataset))
        for name, matrix in held_out.items()
    }
    return Split(
        train,
        ground_truth,
        description,
        is_predefined=assignment.is_predefined,
        held_out=held_out,
        holds_out_items=not holds_out_follows,
        held_out_pairs=held_out_pairs,
        hidden_lists=get_dislikes(dataset),
    )


def get_holdout_candidates(dataset: Dataset) -> csr_array:
    """Returns the pairs that a split can hold out: [users, lists] if `has_followers`, else [users, items]."""
    catalog = dataset.catalog
    if not has_followers(dataset):
        return dataset.consumed.to_csr((len(catalog.users), len(catalog.items)))
    follows = dataset.follows.select_rows(_find_candidate_follows(dataset))
    return follows.to_csr((len(catalog.users), len(catalog.lists)))


def make_thesis_split(dataset: Dataset) -> Split:
    """Holds out nothing: the ground truth is each user's own lists, or the lists that contain their items."""
    train = build_feedback(dataset)
    if has_followers(dataset):
        ground_truth = csr.remove_entries(train.follows.sorted_indices(), get_dislikes(dataset))
    else:
        ground_truth = derive_ground_truth(train.consumed, train, get_dislikes(dataset))
    description = "the thesis's: the ground truth is part of the input, so the metrics are circular"
    return Split(train, {"thesis": ground_truth}, description, trains_on_all=True)


def _is_own_list(catalog: Catalog, follows: Pairs) -> np.ndarray:
    return catalog.owners[follows.targets] == follows.users


def has_followers(dataset: Dataset) -> bool:
    """Returns whether follows, and not consumed items, define popularity and the ground truth."""
    return not len(dataset.consumed.users) or not _is_own_list(dataset.catalog, dataset.follows).all()


def _count_consumers(user_items: csr_array, item_positions: csr_array) -> np.ndarray:
    """Returns [lists] the number of users who consumed an item of each list."""
    item_lists = csr.to_binary(item_positions).T.tocsr()
    counts = np.zeros(item_positions.shape[0], int)
    for block in csr.split_by_cost(user_items @ csr.count_per_row(item_lists), _MAX_BLOCK_ENTRIES):
        counts += csr.count_per_column(user_items[block] @ item_lists)
    return counts


def derive_ground_truth(user_items: csr_array, data: Feedback, dislikes: csr_array) -> csr_array:
    """Returns [users, lists] the number of each user's `user_items` in each list that they do not dislike."""
    return csr.remove_entries((user_items @ data.item_lists).sorted_indices(), dislikes)


def get_dislikes(dataset: Dataset) -> csr_array:
    """Returns [users, lists] ones."""
    return dataset.disliked_lists.to_csr((len(dataset.catalog.users), len(dataset.catalog.lists)))


def _find_candidate_follows(dataset: Dataset) -> np.ndarray:
    follows, catalog = dataset.follows, dataset.catalog
    is_candidate = catalog.recommendable[follows.targets] & ~_is_own_list(catalog, follows)
    if len(dataset.disliked_lists.users) and len(follows.users):
        is_candidate &= get_dislikes(dataset)[follows.users, follows.targets] == 0
    if catalog.is_private_user is not None:
        is_candidate &= ~catalog.is_private_user[follows.users]
    return is_candidate
