"""A complete model, built from a user's parameter initializer and pairwise loss."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from listrec_jax._internal import forking, parallel
from listrec_jax.data.interactions import Histories
from listrec_jax.errors import ListrecError
from listrec_jax.models.base import RoundInfo
from listrec_jax.models.custom_settings import (
    OptimizerLike,
    get_keyword_defaults,
    make_optimizer,
    select_settings,
)
from listrec_jax.models.embedding import EmbeddingTables, VectorTerm, sum_vector_terms
from listrec_jax.models.explanations import Contribution, HistoryTerms, collect_history_terms, make_term
from listrec_jax.models.pairwise import PairwiseConfig, PairwiseModel, TrainingPhase, run_round
from listrec_jax.retrieval.scores import Scores
from listrec_jax.training.fold_in import FoldInTerm, fold_in_vector
from listrec_jax.training.pairwise_loop import RowSelector
from listrec_jax.types import Key, PyTree

SCORE_BLOCK_CELL_COUNT = 2**22  # Users × lists × width in one call of a custom score.


class PairwiseFunctions(NamedTuple):
    """The arguments of `register_pairwise`."""

    init_params: Callable[..., PyTree]
    compute_loss: Callable[..., jax.Array]
    compute_score: Callable[..., jax.Array] | None
    select_rows: RowSelector
    build_features: Callable[..., PyTree] | None
    optimizer: OptimizerLike | None


class OptimizedState(flax.struct.PyTreeNode):
    """The training state of a model that has an optimizer. The first round starts from plain parameters."""

    params: PyTree
    optimizer_state: optax.OptState


@dataclasses.dataclass(frozen=True)
class _RowLayout:
    """Converts between a pytree of rows and one vector that concatenates them."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def flatten_rows(cls, rows: PyTree) -> tuple[np.ndarray, "_RowLayout"]:
        """Returns [n, width] vectors for `rows`, whose leaves are [n, ...], and their layout."""
        leaves, structure = jax.tree.flatten(rows)
        vectors = np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in leaves], dtype=np.float32)
        return vectors, cls(structure, tuple(leaf.shape[1:] for leaf in leaves))

    def unflatten_vector(self, vector: jax.Array) -> PyTree:
        leaves, start = [], 0
        for shape in self.shapes:
            leaves.append(vector[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return self.structure.unflatten(leaves)


@dataclasses.dataclass(frozen=True)
class _BoundFunctions:
    """The user's functions with their settings. Equal instances share traces and compiled code."""

    functions: PairwiseFunctions
    config: PairwiseConfig

    def call_function(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        return function(*arguments, **select_settings(function, self.config))

    def __call__(
        self, key: Key, state: PyTree, data: tuple[TrainingPhase, PyTree]
    ) -> tuple[PyTree, dict[str, jax.Array]]:
        """Runs one training round."""
        phase, features = data

        def compute_loss(*rows: PyTree, l2: jax.Array) -> jax.Array:
            return self.call_function(self.functions.compute_loss, *rows)

        if self.functions.optimizer is None:
            result = phase.train_params(key, state, compute_loss, self.functions.select_rows, features)
            return result.params, {"loss": result.loss}
        result = phase.train_params(
            key,
            state.params,
            compute_loss,
            self.functions.select_rows,
            features,
            optimizer=make_optimizer(self.functions.optimizer, self.config),
            optimizer_state=state.optimizer_state,
        )
        return OptimizedState(result.params, result.optimizer_state), {"loss": result.loss}


class _VectorFunctions(flax.struct.PyTreeNode):
    """The user's loss and score as functions of flat vectors."""

    shared: tuple[PyTree, ...]
    bound: _BoundFunctions = flax.struct.field(pytree_node=False)
    user_layout: _RowLayout = flax.struct.field(pytree_node=False)
    list_layout: _RowLayout = flax.struct.field(pytree_node=False)

    def call_function(
        self, function: Callable[..., jax.Array], user: jax.Array, *lists: jax.Array
    ) -> jax.Array:
        list_rows = map(self.list_layout.unflatten_vector, lists)
        return self.bound.call_function(
            function, self.user_layout.unflatten_vector(user), *list_rows, *self.shared
        )

    def compute_loss(self, user: jax.Array, positive: jax.Array, negative: jax.Array) -> jax.Array:
        return self.call_function(self.bound.functions.compute_loss, user, positive, negative)

    def compute_score(self, user: jax.Array, list_vector: jax.Array) -> jax.Array:
        assert self.bound.functions.compute_score is not None
        return self.call_function(self.bound.functions.compute_score, user, list_vector)


@jax.jit
def _compute_scores(
    functions: _VectorFunctions, user_vectors: jax.Array, list_vectors: jax.Array
) -> jax.Array:
    """Returns [users, lists]."""
    return jax.vmap(jax.vmap(functions.compute_score, (None, 0)), (0, None))(user_vectors, list_vectors)


@jax.jit
def _linearize_score(
    functions: _VectorFunctions, user_vector: jax.Array, list_vector: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(functions.compute_score)(user_vector, list_vector)


class CustomTables(EmbeddingTables):
    """Each vector concatenates the rows that `select_rows` returns."""

    functions: _VectorFunctions


@dataclasses.dataclass(frozen=True, eq=False)
class CustomPairwiseModel(PairwiseModel[PairwiseConfig]):
    """`register_pairwise` subclasses it with a `name`, a `config_class` and the `functions`."""

    functions: ClassVar[PairwiseFunctions]
    reads = ("lists",)

    @property
    def has_popularity_term(self) -> bool:
        """The term is defined for a dot product only."""
        return self.functions.compute_score is None

    @property
    def bound(self) -> _BoundFunctions:
        return _BoundFunctions(self.functions, self.config)

    @functools.cached_property
    def features(self) -> PyTree:
        build_features = self.functions.build_features
        return None if build_features is None else self.bound.call_function(build_features, self.data)

    def init(self, key: Key) -> PyTree:
        params = parallel.copy_to_host(self.bound.call_function(self.functions.init_params, key, self.data))
        try:
            tables = self.prepare_state(params)
        except IndexError as error:
            raise ListrecError(f"{self.name}: a table of `init_params` has too few rows: {error}") from error
        self._check_row_selection(params)
        if self.functions.compute_score is None:
            self._check_dot_product_score(tables)
        return params

    def _check_row_selection(self, params: PyTree) -> None:
        def select_list_rows(params: PyTree, features: PyTree, users: jax.Array) -> PyTree:
            return self.functions.select_rows(params, features, users, jnp.zeros((1, 1), jnp.int32))[1]

        try:  # With `out_axes=None`, vmap raises if the result depends on the users.
            select_for_users = jax.vmap(select_list_rows, (None, None, 0), out_axes=None)
            jax.eval_shape(select_for_users, params, self.features, np.zeros((2, 1), np.int32))
        except ValueError as error:
            raise ListrecError(
                f"{self.name}: the list rows of `select_rows` must not depend on `users`"
            ) from error

    def _check_dot_product_score(self, tables: CustomTables) -> None:
        """Raises unless the loss rewards a high dot product, which is the score that will be served.

        For a loss of the two dot products plus a penalty on each row, another negative changes the gradient
        for the positive only along the user's vector.
        """
        width = tables.user_vectors.shape[1]
        advice = (
            f"{self.name}: `compute_loss` must fall as the dot product of the user and the positive rises"
        )
        if tables.list_vectors.shape[1] != width:
            raise ListrecError(f"{advice}, but their sizes differ; pass `compute_score`")
        users, positives, *negatives = (
            np.random.default_rng(0).normal(0, width**-0.25, (4, 256, width)).astype(np.float32)
        )
        compute_gradients = jax.jit(jax.vmap(jax.grad(tables.functions.compute_loss, 1)))
        first, second = (np.asarray(compute_gradients(users, positives, negative)) for negative in negatives)
        change = first - second
        deviation = change - users * (np.vecdot(change, users) / np.vecdot(users, users))[:, None]
        if np.linalg.norm(deviation) > 1e-3 * np.linalg.norm(first):
            raise ListrecError(f"{advice}, but it uses another score; pass that as `compute_score`")
        if np.vecdot(first, users).sum() > 0:
            raise ListrecError(f"{advice}, but it rises; negate a log-posterior to get a loss")

    def advance(self, key: Key, state: PyTree) -> tuple[PyTree, RoundInfo]:
        if self.functions.optimizer is not None and not isinstance(state, OptimizedState):
            optimizer = make_optimizer(self.functions.optimizer, self.config)
            state = OptimizedState(state, optimizer.init(state))
        return run_round(self.bound, key, state, (self.list_phase, self.features))

    def strip_optimizer_state(self, state: PyTree) -> PyTree:
        return state.params if isinstance(state, OptimizedState) else state

    def prepare_state(self, state: PyTree) -> CustomTables:
        users, lists = np.arange(self.data.user_count), np.arange(self.data.list_count)
        user_rows, _, *shared = self.functions.select_rows(
            state, self.features, users, np.zeros((len(users), 1), int)
        )
        list_rows = self.functions.select_rows(state, self.features, users[:1], lists[None])[1]
        user_vectors, user_layout = _RowLayout.flatten_rows(user_rows)
        list_vectors, list_layout = _RowLayout.flatten_rows(jax.tree.map(lambda rows: rows[0], list_rows))
        return CustomTables(
            user_vectors, list_vectors, _VectorFunctions(tuple(shared), self.bound, user_layout, list_layout)
        )

    def fold_in_user(self, state: CustomTables, history: Histories) -> list[VectorTerm]:
        followed, negatives = self.choose_fold_in_lists(history)
        loss = Partial(_VectorFunctions.compute_loss, state.functions)
        term = FoldInTerm(loss, state.list_vectors[followed], state.list_vectors[negatives])
        l2 = self.config.l2 if "l2" in get_keyword_defaults(self.functions.compute_loss) else 0.0
        # A loss that normalizes its vectors has no gradient at zero, so the search starts elsewhere.
        (vectors,) = fold_in_vector([term], np.mean(state.user_vectors[:256], axis=0), l2=l2)
        return [VectorTerm("list", followed, vectors)]

    def score(self, state: CustomTables, histories: Histories) -> Scores:
        if self.functions.compute_score is None:
            return super().score(state, histories)
        forking.check_usable("run `compute_score`", forking.JAX)
        user_vectors, list_vectors = self.encode_users(state, histories), state.list_vectors
        block_size = max(1, min(256, SCORE_BLOCK_CELL_COUNT // list_vectors.size))

        def score_rows(rows: np.ndarray) -> np.ndarray:
            return parallel.map_padded_blocks(
                lambda block: _compute_scores(state.functions, block, list_vectors),
                user_vectors[rows],
                block_size,
            )

        return Scores.from_blocks(len(histories), self.data.list_count, score_rows)

    def explain_history(
        self, state: CustomTables, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        if self.functions.compute_score is None:
            return super().explain_history(state, history, lists)
        return collect_history_terms(self.explain(state, history, lists))

    def explain(self, state: CustomTables, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        """A custom score is linearized at the user's vector, and the remainder is attributed to the list."""
        if self.functions.compute_score is None:
            return super().explain(state, history, lists)
        terms = self.decompose_user_vector(state, history)
        user_vector = sum_vector_terms(terms)
        explanations = []
        for list_index in lists:
            score, gradient = jax.device_get(
                _linearize_score(state.functions, user_vector, state.list_vectors[list_index])
            )
            explanations.append([
                make_term("list", "the list itself", score),
                *(Contribution("user", term.kind, term.vectors @ gradient, term.indices) for term in terms),
                make_term("user", "the list itself", score - user_vector @ gradient),
            ])  # fmt: skip
        return explanations
