"""The interface of a rating model, and the baseline μ + b_u + b_i."""

import dataclasses
import functools
from typing import ClassVar

import flax.struct
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.interactions import Histories
from listrec_jax.data.tasks import PREDICT_RATINGS, Task
from listrec_jax.models.base import ConfiguredModel
from listrec_jax.models.hyperparameters import ModelConfig
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key, PyTree

BIAS_L2 = 5.0  # A bias is shrunk as if it had this many further ratings with no residual.
BIAS_SWEEP_COUNT = 5


def take_known_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `table[indices]`, with zeros for the index −1 of an unknown id."""
    rows = table[indices]
    rows[indices < 0] = 0
    return rows


def fit_biases(
    residuals: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray],
    sizes: tuple[int, int],
    l2: float,
    weights: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Returns two tables of biases that minimize Σ weight (residual − first − second)² + λ‖b‖²."""
    biases = [np.zeros(size) for size in sizes]
    divisors = [np.bincount(indices, weights, size) + l2 for indices, size in zip(groups, sizes, strict=True)]
    for side in (1, 0) * BIAS_SWEEP_COUNT:
        remaining = residuals - biases[1 - side][groups[1 - side]]
        remaining = remaining if weights is None else weights * remaining
        biases[side] = np.bincount(groups[side], remaining, sizes[side]) / divisors[side]
    return [table.astype(np.float32) for table in biases]


class BiasParams(flax.struct.PyTreeNode):
    global_mean: np.ndarray  # μ, []
    user_biases: np.ndarray  # [users]
    item_biases: np.ndarray  # [items]

    def sum_biases(self, pairs: Pairs) -> np.ndarray:
        user_biases = take_known_rows(self.user_biases, pairs.users)
        return self.global_mean + user_biases + take_known_rows(self.item_biases, pairs.targets)


@dataclasses.dataclass(frozen=True, eq=False)
class RatingModel[Config: ModelConfig](ConfiguredModel[Config]):
    """Predicts μ + b_u + b_i. A subclass overrides `init` and `compute_ratings`."""

    name = "rating_biases"
    tasks: ClassVar[tuple[Task, ...]] = (PREDICT_RATINGS,)
    reads = ("lists",)

    @functools.cached_property
    def ratings(self) -> csr_array:
        """[users, items] float32, with an entry for each rating, even one of 0."""
        assert self.data.follow_values is not None
        return csr.with_values(self.data.follow_values, self.data.follow_values.data.astype(np.float32))

    @functools.cached_property
    def rated_pairs(self) -> Pairs:
        """The entries of `ratings`, in their order."""
        times = self.data.follow_times
        users = csr.get_entry_rows(self.ratings)
        return Pairs(
            users,
            self.ratings.indices,
            None if times is None else times.data,
            context=self.data.follow_context,
        )

    @functools.cached_property
    def rating_range(self) -> tuple[float, float]:
        return float(self.ratings.data.min()), float(self.ratings.data.max())

    def init(self, key: Key) -> PyTree:
        mean = np.array(self.ratings.data.mean(dtype=np.float64), np.float32)
        groups = self.rated_pairs.users, self.rated_pairs.targets
        return BiasParams(mean, *fit_biases(self.ratings.data - mean, groups, self.ratings.shape, BIAS_L2))

    def compute_ratings(self, state: PyTree, pairs: Pairs) -> np.ndarray:
        """Returns the predictions before clipping."""
        return state.sum_biases(pairs)

    def predict_ratings(self, state: PyTree, pairs: Pairs) -> np.ndarray:
        """Returns a rating in the observed range for each pair. The index −1 is an unknown user or item.

        `pairs.context` may have the attributes of the users too.
        """
        return self.convert_scores(self.compute_ratings(state, pairs))

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        """A request cannot give ratings, so only those of the training data count."""
        return self.has_ratings(histories.get_user_indices(unknown=-1))

    def has_ratings(self, users: np.ndarray) -> np.ndarray:
        return take_known_rows(csr.count_per_row(self.ratings), users) > 0

    def compute_all_ratings(self, state: PyTree, users: np.ndarray) -> np.ndarray:
        """Returns [users, items], the predictions of every item before clipping."""
        items = np.arange(self.data.list_count)
        pairs = Pairs(users.repeat(len(items)), np.tile(items, len(users)))
        return self.compute_ratings(state, pairs).reshape(len(users), len(items))

    def score(self, state: PyTree, histories: Histories) -> Scores:
        def score_block(rows: np.ndarray) -> np.ndarray:
            return self.convert_scores(self.compute_all_ratings(state, histories.users[rows]))

        return Scores.from_blocks(len(histories), self.data.list_count, score_block)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Returns the predictions for results of `compute_ratings`."""
        return scores.astype(np.float32).clip(*self.rating_range)
