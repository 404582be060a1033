"""Assigns each pair to training, validation or test: as the data says, at random, by time or by order."""

import dataclasses

import numpy as np

from listrec_jax.data import time_cut
from listrec_jax.data.dataset import TEST, TRAIN, VALIDATION, Pairs
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError

METHODS = ("auto", "random", "time", "last")
DEFAULT_FRACTIONS = (0.1, 0.1)
MIN_HOLDOUT_COUNT = 10  # A metric on fewer pairs is too noisy to select anything.
UNSEEN_HOLDOUT_FRACTIONS = (0.25, 0.5)  # of the unseen pairs of an update, for validation and for test


def _describe_fraction(fraction: float) -> str:
    return "a tenth" if fraction == 0.1 else f"{100 * fraction:g}%"


@dataclasses.dataclass(frozen=True)
class SplitRule:
    """The settings `data.split`, `data.split_fractions`, `data.split_times` and `data.fold`."""

    method: str = "auto"
    fractions: tuple[float, ...] = DEFAULT_FRACTIONS  # For validation and for test.
    times: tuple[float, ...] = ()  # When validation and test begin and, optionally, when test ends.
    fold: int = 0  # Moves a split by time back by this many test periods.

    def describe_fractions(self, unit: str) -> str:
        validation, test = map(_describe_fraction, self.fractions)
        return f"{validation} of {unit} for validation, and {test} for test"


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    split_indices: np.ndarray  # [pairs] TRAIN, VALIDATION or TEST, or more for a pair after the test period
    description: str
    is_predefined: bool = False
    is_candidate: np.ndarray | None = None  # [pairs] for `time_cut.cut_tables`; None cuts no table
    has_added_validation: bool = False  # whether validation is part of a predefined training set

    def has_enough_pairs(self, *splits: int) -> bool:
        return all(np.count_nonzero(self.split_indices == split) >= MIN_HOLDOUT_COUNT for split in splits)


@dataclasses.dataclass(frozen=True, eq=False)
class Assigner:
    """Divides `pairs`, which are follows or, if `are_items`, the consumed items of data without follows."""

    pairs: Pairs
    is_candidate: np.ndarray  # [pairs] whether each may be held out
    task: Task
    rule: SplitRule
    rng: np.random.Generator
    are_items: bool = False
    holds_out_lists: bool = False  # Whether a random split takes whole lists, which are then cold.

    @property
    def unit(self) -> str:
        return "each user's items" if self.are_items else f"each {self.task.query}'s {self.task.target}s"

    @property
    def pair_name(self) -> str:
        return "consumed items" if self.are_items else self.task.pairs

    def assign_pairs(self, is_unseen: np.ndarray | None = None) -> Assignment:
        """With `is_unseen` [pairs], only those pairs are held out."""
        assignment = self._apply_rule()
        if is_unseen is None:
            return assignment
        if not (
            assignment.is_predefined or self.holds_out_lists or self.rule.method == "last" or self.rule.times
        ):
            return self._assign_unseen(is_unseen)
        restriction = "only pairs that are new since train.init_from are held out"
        return dataclasses.replace(
            assignment,
            split_indices=np.where(is_unseen, assignment.split_indices, TRAIN),
            description=f"{assignment.description}; {restriction}",
        )

    def _apply_rule(self) -> Assignment:
        method, given_indices = self.rule.method, self.pairs.split_indices
        if method == "time":
            return self._require_split_by_time()
        if method == "random" and self.task.has_positions:
            raise ListrecError(
                f"{self.task.name} continues a list, so data.split cannot be random; use last or time"
            )
        if method == "random":
            return self._assign_at_random()
        if method == "last" and not self.task.has_positions:
            return self._assign_last_pairs()
        if self.are_items and self.pairs.times is not None:
            split_indices = self._sample_per_user(self.is_candidate, (TEST, VALIDATION), self.pairs.times)
            return Assignment(split_indices, "each user's latest items")
        if not self.are_items and given_indices is not None and (given_indices != TRAIN).any():
            return self._assign_as_given(given_indices)
        if self.pairs.times is not None and not self.holds_out_lists:
            assignment = self._assign_by_time(self.pairs.times)
            if assignment.has_enough_pairs(VALIDATION, TEST):
                return assignment
        return self._assign_at_random()

    def _get_times(self) -> np.ndarray:
        if self.pairs.times is None or not time_cut.has_time_order(self.pairs):
            raise ListrecError(
                f"data.split={self.rule.method} needs timestamps of the {self.pair_name}, and not all equal"
            )
        return self.pairs.times

    def _require_split_by_time(self) -> Assignment:
        assignment = self._assign_by_time(times := self._get_times())
        counts = np.bincount(assignment.split_indices[self.is_candidate], minlength=TEST + 1)
        if counts[: TEST + 1].min() < MIN_HOLDOUT_COUNT:
            raise ListrecError(
                f"data.split=time leaves {counts[TRAIN]:,} {self.pair_name} for training, "
                f"{counts[VALIDATION]:,} for validation and {counts[TEST]:,} for test, but each needs "
                f"{MIN_HOLDOUT_COUNT}; the timestamps run from {time_cut.format_time(times.min())} "
                f"to {time_cut.format_time(times.max())}"
            )
        return assignment

    def _assign_by_time(self, times: np.ndarray) -> Assignment:
        """Splits at two times, which keeps simultaneous pairs together."""
        rule = self.rule
        if rule.times:
            cutoffs = np.nextafter(rule.times, -np.inf)
            labels = "validation from", "test from", "until"
            periods = zip(labels, map(time_cut.format_time, rule.times), strict=False)
            description = ", ".join(map(" ".join, periods))
        else:
            (validation, test), end = rule.fractions, 1 - rule.fold * rule.fractions[1]
            cutoffs = np.quantile(times, [end - (validation + test), end - test, end], method="lower")
            unit = (
                f"the first {100 * end:g}% of the {self.pair_name}" if rule.fold else f"the {self.pair_name}"
            )
            amount = (
                "two tenths" if rule.fractions == DEFAULT_FRACTIONS else f"{100 * (validation + test):g}%"
            )
            description = f"the last {amount} of {unit}, for validation and then test"
        split_indices = np.where(self.is_candidate, np.searchsorted(cutoffs, times), TRAIN)
        return Assignment(split_indices, f"by time: {description}", is_candidate=self.is_candidate)

    def _assign_last_pairs(self) -> Assignment:
        """Of simultaneous pairs, that of the higher index is later, as in a history."""
        time_ranks = np.argsort(np.argsort(self._get_times(), kind="stable"))
        rows, ranks, counts = self._rank_per_user(self.is_candidate, time_ranks)
        split_indices = np.full(len(self.is_candidate), TRAIN, np.int8)
        for rank, split in enumerate((TEST, VALIDATION)):
            split_indices[rows[(ranks == rank) & (counts[self.pairs.users[rows]] > 2)]] = split
        return Assignment(
            split_indices,
            f"the last of {self.unit} for test, and the one before it for validation",
            is_candidate=self.is_candidate,
        )

    def _assign_at_random(self) -> Assignment:
        unit = f"the {self.task.target}s, whole" if self.holds_out_lists else self.unit
        return Assignment(
            self._sample_splits(self.is_candidate, (TEST, VALIDATION)),
            f"at random: {self.rule.describe_fractions(unit)}",
            is_candidate=self.is_candidate if self.holds_out_lists else None,
        )

    def _assign_as_given(self, given_indices: np.ndarray) -> Assignment:
        """Takes validation from the training pairs, if the data has none."""
        split_indices = np.where(self.is_candidate, given_indices, TRAIN)
        assignment = Assignment(split_indices, self.task.predefined_split, True, self.is_candidate)
        if (split_indices == VALIDATION).any():
            return assignment
        is_train = self.is_candidate & (split_indices == TRAIN)
        sampled_indices = self._select_latest(is_train, split_indices == TEST)
        if sampled_indices is None:
            sampled_indices = self._sample_splits(is_train, (VALIDATION,))
        amount = _describe_fraction(self.rule.fractions[0])
        with_validation = dataclasses.replace(
            assignment,
            split_indices=np.maximum(split_indices, sampled_indices),
            description=f"{assignment.description}; {amount} of train validates, and the test fits all of it",
            has_added_validation=True,
        )
        return with_validation if with_validation.has_enough_pairs(VALIDATION) else assignment

    def _select_latest(self, is_train: np.ndarray, is_test: np.ndarray) -> np.ndarray | None:
        """Assigns the end of train to VALIDATION, if test follows train in time and there are enough."""
        times = self.pairs.times
        if times is None or self.holds_out_lists or not (is_train.any() and is_test.any()):
            return None
        is_late = is_train & (
            times > np.quantile(times[is_train], 1 - self.rule.fractions[0], method="lower")
        )
        is_by_time = times[is_train].max() <= times[is_test].min()
        return (
            np.where(is_late, VALIDATION, TRAIN)
            if is_by_time and is_late.sum() >= MIN_HOLDOUT_COUNT
            else None
        )

    def _assign_unseen(self, is_unseen: np.ndarray) -> Assignment:
        """Holds out `UNSEEN_HOLDOUT_FRACTIONS` of the unseen pairs, but at most `rule.fractions` of all."""
        unseen_count, times = int(np.count_nonzero(is_unseen)), self.pairs.times
        max_fractions = np.array(self.rule.fractions) * len(is_unseen) / max(unseen_count, 1)
        validation_fraction, test_fraction = np.minimum(UNSEEN_HOLDOUT_FRACTIONS, max_fractions)
        quantiles = [1 - test_fraction - validation_fraction, 1 - test_fraction]
        description = (
            f"of the {unseen_count:,} pairs that are new since train.init_from, "
            f"{validation_fraction:.0%} for validation and {test_fraction:.0%} for test"
        )
        if times is not None and unseen_count and self.rule.method != "random":
            cutoffs = np.quantile(times[is_unseen], quantiles, method="lower")
            split_indices = np.where(is_unseen, np.searchsorted(cutoffs, times), TRAIN)
            by_time = Assignment(split_indices, f"by time: {description}", is_candidate=is_unseen)
            if by_time.has_enough_pairs(VALIDATION, TEST):
                return by_time
        split_indices = np.full(len(is_unseen), TRAIN, np.int8)
        split_indices[is_unseen] = np.searchsorted(
            quantiles, (self.rng.permutation(unseen_count) + 0.5) / max(unseen_count, 1)
        )
        return Assignment(split_indices, f"at random: {description}")

    def _sample_splits(self, is_candidate: np.ndarray, splits: tuple[int, ...]) -> np.ndarray:
        if not self.holds_out_lists:
            return self._sample_per_user(is_candidate, splits)
        probabilities = [self.rule.fractions[split - VALIDATION] for split in splits]
        targets = self.pairs.targets
        list_splits = self.rng.choice(
            [*splits, TRAIN], targets.max() + 1, p=[*probabilities, 1 - sum(probabilities)]
        )
        return np.where(is_candidate, list_splits[targets], TRAIN)

    def _rank_per_user(self, is_candidate: np.ndarray, times: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Returns the candidates, latest first or in random order; their ranks; and each user's count."""
        rows = np.flatnonzero(is_candidate)
        users = self.pairs.users[rows]
        if times is None:
            rows = rows[np.argsort(users + self.rng.random(len(users)) / 2)]
        else:
            rows = rows[np.lexsort((-times[rows], users))]
        counts = np.bincount(users)
        return rows, np.arange(len(users)) - (np.cumsum(counts) - counts)[users], counts

    def _sample_per_user(
        self, is_candidate: np.ndarray, splits: tuple[int, ...], times: np.ndarray | None = None
    ) -> np.ndarray:
        """Assigns a fraction of each user's candidates to each of `splits`. At least one stays in TRAIN."""
        rows, ranks, counts = self._rank_per_user(is_candidate, times)
        users, split_indices = self.pairs.users[rows], np.full(len(is_candidate), TRAIN, np.int8)
        start_ranks = np.zeros_like(counts)
        for split in splits:
            # Stochastic rounding keeps the fraction unbiased for users with few pairs.
            expected_counts = self.rule.fractions[split - VALIDATION] * counts
            holdout_counts = (expected_counts + self.rng.random(len(counts))).astype(int)
            stop_ranks = np.minimum(start_ranks + holdout_counts, counts - 1)
            split_indices[rows[(ranks >= start_ranks[users]) & (ranks < stop_ranks[users])]] = split
            start_ranks = stop_ranks
        return split_indices
