"""Splits a data set into training feedback and the ground truth for validation and test."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data import sequences, time_cut
from listrec_jax.data.dataset import TEST, TRAIN, VALIDATION, Catalog, Dataset, Pairs
from listrec_jax.data.interactions import Feedback

HOLDOUT_FRACTION = 0.1  # for validation, and the same again for test
MIN_HOLDOUT_COUNT = 10  # A metric on fewer pairs is too noisy to select anything.
UNSEEN_HOLDOUT_FRACTIONS = (0.25, 0.5)  # of the unseen pairs of an update, for validation and for test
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


@dataclasses.dataclass(frozen=True, eq=False)
class _Assignment:
    split_indices: np.ndarray  # [pairs] TRAIN, VALIDATION or TEST
    description: str
    is_predefined: bool = False
    is_candidate: np.ndarray | None = None  # [pairs] for `time_cut.cut_tables`; None cuts no table
    has_added_validation: bool = False  # whether validation is part of a predefined training set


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
        list_texts=catalog.list_texts,
        follow_times=None if follows.times is None else follows.to_csr(follow_shape, follows.times),
        follow_values=None if follows.values is None else follows.to_csr(follow_shape, follows.values),
        item_order=order_pairs(consumed, user_items.shape),
        list_order=order_pairs(follows, follow_shape, by_value=catalog.task.has_positions),
    )


def order_pairs(pairs: Pairs, shape: tuple[int, int], *, by_value: bool = False) -> csr_array | None:
    """Returns the ordered matrix of `pairs`, by their times or their values, or None if they have none."""
    keys = pairs.values if by_value else pairs.times
    return None if keys is None else sequences.order_entries(pairs.to_csr(shape), keys, pairs.times)


def split_dataset(
    dataset: Dataset, *, seed: int, cold: bool = False, unseen: csr_array | None = None
) -> Split:
    """Holds out follows or, if there are none, items. With `cold`, a random split holds out whole lists.

    Args:
        unseen: If given, the only entries of `get_holdout_candidates` that may be held out.
    """
    rng = np.random.default_rng(seed)
    holds_out_follows = has_followers(dataset)
    pairs = dataset.follows if holds_out_follows else dataset.consumed
    assignment = _assign_follows(rng, dataset, cold=cold) if holds_out_follows else _assign_items(rng, pairs)
    if unseen is not None:
        is_unseen = unseen[pairs.users, pairs.targets] > 0
        if assignment.is_predefined or (cold and holds_out_follows):
            assignment = _restrict_assignment(assignment, is_unseen)
        else:
            assignment = _assign_unseen_pairs(rng, pairs, is_unseen)
    is_fixed = assignment.is_predefined and (assignment.split_indices != TRAIN).any()
    if not is_fixed and not _has_enough_pairs(assignment.split_indices, VALIDATION, TEST):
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
    return _build_split(dataset, _Assignment(split_indices, "given pairs for test"))


def _build_split(dataset: Dataset, assignment: _Assignment) -> Split:
    holds_out_follows, description = has_followers(dataset), assignment.description
    pairs = dataset.follows if holds_out_follows else dataset.consumed
    is_train = assignment.split_indices == TRAIN
    if not holds_out_follows:
        subset = dataclasses.replace(dataset, consumed=pairs.select_rows(is_train))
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


def _has_enough_pairs(split_indices: np.ndarray, *splits: int) -> bool:
    return all(np.count_nonzero(split_indices == split) >= MIN_HOLDOUT_COUNT for split in splits)


def _assign_follows(rng: np.random.Generator, dataset: Dataset, *, cold: bool) -> _Assignment:
    follows, is_candidate = dataset.follows, _find_candidate_follows(dataset)
    task = dataset.catalog.task
    sample_splits = _sample_whole_lists if cold else _sample_per_user
    if follows.split_indices is not None and (follows.split_indices != TRAIN).any():
        split_indices = np.where(is_candidate, follows.split_indices, TRAIN)
        assignment = _Assignment(split_indices, task.predefined_split, True, is_candidate)
        if (split_indices == VALIDATION).any():
            return assignment
        is_train = is_candidate & (split_indices == TRAIN)
        sampled_indices = None if cold else _select_latest(follows, is_train, split_indices == TEST)
        if sampled_indices is None:
            sampled_indices = sample_splits(rng, follows, is_train, (VALIDATION,))
        if not _has_enough_pairs(sampled_indices, VALIDATION):
            return assignment
        return dataclasses.replace(
            assignment,
            split_indices=np.maximum(split_indices, sampled_indices),
            description=f"{task.predefined_split}; a tenth of train validates, and the test fits all of it",
            has_added_validation=True,
        )
    if not cold and follows.times is not None:
        cutoffs = np.quantile(follows.times, [1 - 2 * HOLDOUT_FRACTION, 1 - HOLDOUT_FRACTION], method="lower")
        description = f"by time: the last two tenths of the {task.pairs}, for validation and then test"
        if by_time := _assign_by_time(follows.times, is_candidate, cutoffs, description):
            return by_time
    unit = f"the {task.target}s, whole" if cold else f"each {task.query}'s {task.target}s"
    description = f"at random: a tenth of {unit} for validation, and a tenth for test"
    split_indices = sample_splits(rng, follows, is_candidate, (TEST, VALIDATION))
    return _Assignment(split_indices, description, is_candidate=is_candidate if cold else None)


def _select_latest(pairs: Pairs, is_train: np.ndarray, is_test: np.ndarray) -> np.ndarray | None:
    """Assigns the last tenth of train to VALIDATION, if test follows train in time and there are enough."""
    if pairs.times is None or not (is_train.any() and is_test.any()):
        return None
    train_times = pairs.times[is_train]
    cutoff = np.quantile(train_times, 1 - HOLDOUT_FRACTION, method="lower")
    split_indices = np.where(is_train & (pairs.times > cutoff), VALIDATION, TRAIN)
    is_by_time = train_times.max() <= pairs.times[is_test].min()
    return split_indices if is_by_time and _has_enough_pairs(split_indices, VALIDATION) else None


def _assign_items(rng: np.random.Generator, consumed: Pairs) -> _Assignment:
    is_candidate = np.ones(len(consumed.users), bool)
    split_indices = _sample_per_user(rng, consumed, is_candidate, (TEST, VALIDATION), times=consumed.times)
    if consumed.times is not None:
        return _Assignment(split_indices, "each user's latest items")
    description = "at random: a tenth of each user's items for validation, and a tenth for test"
    return _Assignment(split_indices, description)


def _restrict_assignment(assignment: _Assignment, is_unseen: np.ndarray) -> _Assignment:
    return dataclasses.replace(
        assignment,
        split_indices=np.where(is_unseen, assignment.split_indices, TRAIN),
        description=f"{assignment.description}; only pairs that are new since train.init_from are held out",
    )


def _assign_unseen_pairs(rng: np.random.Generator, pairs: Pairs, is_unseen: np.ndarray) -> _Assignment:
    """Holds out `UNSEEN_HOLDOUT_FRACTIONS` of the unseen pairs, but at most `HOLDOUT_FRACTION` of all."""
    unseen_count = int(np.count_nonzero(is_unseen))
    max_fraction = HOLDOUT_FRACTION * len(is_unseen) / max(unseen_count, 1)
    validation_fraction, test_fraction = (min(value, max_fraction) for value in UNSEEN_HOLDOUT_FRACTIONS)
    quantiles = [1 - test_fraction - validation_fraction, 1 - test_fraction]
    description = (
        f"of the {unseen_count:,} pairs that are new since train.init_from, "
        f"{validation_fraction:.0%} for validation and {test_fraction:.0%} for test"
    )
    if pairs.times is not None and unseen_count:
        cutoffs = np.quantile(pairs.times[is_unseen], quantiles, method="lower")
        if assignment := _assign_by_time(pairs.times, is_unseen, cutoffs, f"by time: {description}"):
            return assignment
    split_indices = np.full(len(is_unseen), TRAIN, np.int8)
    split_indices[is_unseen] = np.searchsorted(
        quantiles, (rng.permutation(unseen_count) + 0.5) / max(unseen_count, 1)
    )
    return _Assignment(split_indices, f"at random: {description}")


def _assign_by_time(
    times: np.ndarray, is_candidate: np.ndarray, cutoffs: np.ndarray, description: str
) -> _Assignment | None:
    """Splits at two times, which keeps simultaneous pairs together. Returns None if a split is too small."""
    split_indices = np.where(is_candidate, np.searchsorted(cutoffs, times), TRAIN)
    if not _has_enough_pairs(split_indices, VALIDATION, TEST):
        return None
    return _Assignment(split_indices, description, is_candidate=is_candidate)


def _sample_per_user(
    rng: np.random.Generator,
    pairs: Pairs,
    is_candidate: np.ndarray,
    splits: tuple[int, ...],
    *,
    times: np.ndarray | None = None,
) -> np.ndarray:
    """Assigns a fraction of each user's candidates to each of `splits`, and leaves at least one in TRAIN.

    The candidates are taken in random order or, with `times`, latest first.
    """
    rows = np.flatnonzero(is_candidate)
    users = pairs.users[rows]
    if times is None:
        rows = rows[np.argsort(users + rng.random(len(users)) / 2)]
    else:
        rows = rows[np.lexsort((-times[rows], users))]
    candidate_counts = np.bincount(users)
    first_rows = np.cumsum(candidate_counts) - candidate_counts
    rank_within_user = np.arange(len(users)) - first_rows[users]
    split_indices = np.full(len(pairs.users), TRAIN, np.int8)
    start_ranks = np.zeros_like(candidate_counts)
    for split in splits:
        # Stochastic rounding keeps the fraction unbiased for users with few pairs.
        holdout_counts = (HOLDOUT_FRACTION * candidate_counts + rng.random(len(candidate_counts))).astype(int)
        stop_ranks = np.minimum(start_ranks + holdout_counts, candidate_counts - 1)
        is_held_out = (rank_within_user >= start_ranks[users]) & (rank_within_user < stop_ranks[users])
        split_indices[rows[is_held_out]] = split
        start_ranks = stop_ranks
    return split_indices


def _sample_whole_lists(
    rng: np.random.Generator, follows: Pairs, is_candidate: np.ndarray, splits: tuple[int, ...]
) -> np.ndarray:
    """Assigns a fraction of the lists, with all their candidate follows, to each of `splits`."""
    probabilities = [*[HOLDOUT_FRACTION] * len(splits), 1 - HOLDOUT_FRACTION * len(splits)]
    list_splits = rng.choice([*splits, TRAIN], follows.targets.max() + 1, p=probabilities)
    return np.where(is_candidate, list_splits[follows.targets], TRAIN)
