"""Stochastic gradient descent on a pairwise loss: the public function, its defaults and its checks."""

from collections.abc import Mapping

import jax
import numpy as np
import optax
from jax.tree_util import Partial

from listrec_jax._internal.arrays import round_up_to_bucket
from listrec_jax.errors import ListrecError
from listrec_jax.training import row_updates
from listrec_jax.training.pairwise_loop import (
    POSITIVES_PER_GROUP,
    Carry,
    PairwiseLoss,
    PairwiseResult,
    PairwiseTrainer,
    RowSelector,
    run_training,
)
from listrec_jax.training.sampling import TripleSampler
from listrec_jax.types import Array, Key, PyTree, Scalar

# A small batch fits in the cache of a CPU core, and a large one fills a GPU. Sizes between suit neither.
SMALL_BATCH_SIZE, MAX_BATCH_SIZE = 2**10, 2**17
MIN_LARGE_EPOCH_SIZE = 2**22
MIN_LARGE_EPOCH_STEPS = 256


def select_embedding_rows(
    params: PyTree, features: PyTree, users: PyTree, lists: PyTree
) -> tuple[PyTree, ...]:
    """The default `RowSelector`: the rows of `user_embeddings` and of `list_embeddings`.

    They are keys or attributes of `params`. Each is a table, or a pytree of tables. The optional `shared`
    is any pytree of arrays.
    """
    tables = params if isinstance(params, Mapping) else vars(params)
    if not tables.keys() >= {"user_embeddings", "list_embeddings"}:
        raise ListrecError(
            f"without `select_rows`, `params` needs user_embeddings and list_embeddings, got {list(tables)}"
        )
    return (
        jax.tree.map(lambda table: table[users], tables["user_embeddings"]),
        jax.tree.map(lambda table: table[lists], tables["list_embeddings"]),
        *([tables["shared"]] if "shared" in tables else []),
    )


def choose_batch_size(epoch_size: int, requested_size: int = 0) -> int:
    """Returns the triples per step: `requested_size`, or if that is 0, a size that grows with the data.

    On tiny data the batch shrinks, so that an epoch still has several steps.

    >>> choose_batch_size(100), choose_batch_size(100_000), choose_batch_size(10_000_000)
    (64, 1024, 32768)
    """
    default_size = SMALL_BATCH_SIZE
    if epoch_size >= MIN_LARGE_EPOCH_SIZE:
        default_size = min(round_up_to_bucket(epoch_size // (2 * MIN_LARGE_EPOCH_STEPS) + 1), MAX_BATCH_SIZE)
    largest_size = round_up_to_bucket(epoch_size // 8, 8 * POSITIVES_PER_GROUP)
    return min(requested_size or default_size, largest_size)


def train_pairwise(
    key: Key,
    params: PyTree,
    sampler: TripleSampler,
    compute_loss: PairwiseLoss,
    *,
    epochs: int | Array = 1,
    batch_size: int = SMALL_BATCH_SIZE,
    step_size: Scalar | optax.Schedule = 0.05,
    optimizer: optax.GradientTransformation | None = None,
    optimizer_state: optax.OptState | None = None,
    select_rows: RowSelector = select_embedding_rows,
    features: PyTree = None,
    negative_pool: int = 1,
    tolerance: Scalar | None = None,
    axis_name: str | None = None,
) -> PairwiseResult:
    """Minimizes a pairwise loss over sampled triples, with row-sparse updates.

    The objective is Σ_{(u, i)} E_j[compute_loss(u, i, j)], over the positive pairs (u, i) and a uniform
    negative j. A step uses the gradient of the sum over its batch, not of the mean. The function is pure and
    compiles as a whole. To change a number without compiling again, bind it with `jax.tree_util.Partial`.

    Args:
        key: a random key.
        params: a pytree of tables, each [rows, ...], and of any shared parameters. See `select_rows`.
        sampler: the training pairs.
        compute_loss: `(user, positive, negative) -> scalar`, on the rows of one triple. Shared
            parameters are a fourth argument.
        epochs: passes over the pairs.
        batch_size: triples per step, rounded up to a multiple of 8.
        step_size: the SGD learning rate, or an Optax schedule over the steps of this call. A row that is
            expected more than 16 times in a batch has its step scaled down in proportion.
        optimizer: an elementwise Optax optimizer, such as `optax.adam`, to use instead of SGD and
            `step_size`. Rows that are not in a batch keep their values and their state.
        optimizer_state: continues from the `optimizer_state` of an earlier result.
        select_rows: `(params, features, users, lists) -> (user rows, list rows[, shared])`. The default
            indexes `user_embeddings` and `list_embeddings` of `params`, and adds any `shared`.
        features: constant arrays for `select_rows`, such as side features.
        negative_pool: half of the negatives are the one of highest loss among this many uniform draws. Above
            1, training concentrates on the top of the ranking.
        tolerance: stops after an epoch that lowers the reported loss by less than this.
        axis_name: inside `jax.pmap` with replicated arguments, its axis. Each device then differentiates a
            part of each batch, and the devices exchange the gradients of those rows.

    Returns:
        The trained `params`, the final `loss` per triple on a fixed sample, and the `optimizer_state`.

    >>> import jax.numpy as jnp
    >>> from scipy.sparse import csr_array
    >>> from listrec_jax.losses import compute_bpr_log_posterior
    >>> params = {"user_embeddings": jnp.eye(2), "list_embeddings": jnp.zeros((2, 2))}
    >>> sampler = TripleSampler.from_csr(csr_array([[0, 1], [1, 0]]))
    >>> def compute_loss(user, positive, negative):
    ...     return -compute_bpr_log_posterior(user, positive, negative, l2=0.01)
    >>> trained = train_pairwise(jax.random.key(0), params, sampler, compute_loss, epochs=20).params
    >>> (trained["user_embeddings"] @ trained["list_embeddings"].T).argmax(axis=1).tolist()
    [1, 0]
    """
    for name, value in (("batch_size", batch_size), ("negative_pool", negative_pool)):
        if value < 1:
            raise ListrecError(f"`{name}` must be at least 1, got {value}")
    _check_table_sizes(params, sampler, select_rows, features)
    if optimizer is not None and optimizer_state is None:
        optimizer_state = optimizer.init(params)
    schedule = _to_partial(step_size) if callable(step_size) else Partial(_get_constant, step_size)
    trainer = PairwiseTrainer(
        sampler,
        features,
        _to_partial(compute_loss),
        schedule,
        select_rows,
        optimizer,
        batch_size,
        negative_pool,
        axis_name,
    )
    return run_training(trainer, key, Carry(params, optimizer_state), epochs, tolerance)


def _check_table_sizes(
    params: PyTree, sampler: TripleSampler, select_rows: RowSelector, features: PyTree
) -> None:
    """Raises if a table that is indexed by user or by target is too short. A device would not notice."""
    users, targets = np.zeros(1, np.int32), np.zeros((1, 1), np.int32)
    paths, tables = zip(*jax.tree.leaves_with_path(params), strict=True)

    def check_selections(features: PyTree, users: jax.Array, targets: jax.Array) -> None:
        selected = select_rows(row_updates.make_table_handles(params), features, users, targets)
        for rows in row_updates.list_selections(selected):
            required = {id(users): sampler.user_count, id(targets): sampler.target_count}.get(
                id(rows.indices), 0
            )
            if (row_count := len(tables[rows.table_index])) < required:
                name = jax.tree_util.keystr(paths[rows.table_index], simple=True, separator=".")
                raise ListrecError(
                    f"the table {name} has {row_count:,} rows, but `sampler` needs {required:,}"
                )

    jax.eval_shape(check_selections, features, users, targets)


def _get_constant(value: Scalar, step: jax.Array) -> Scalar:
    return value


def _to_partial(function: PairwiseLoss | optax.Schedule) -> Partial:
    """Returns `function` as a pytree, so that it can be an argument of a jitted function."""
    return function if isinstance(function, Partial) else Partial(function)
