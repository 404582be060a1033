"""Stochastic gradient descent on a pairwise loss. A step reads and writes only the rows of its triples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import Partial

from listrec_jax._internal.arrays import fuse_on_cpu, gather_rows, round_up_to_bucket
from listrec_jax.errors import ListrecError
from listrec_jax.training import row_updates
from listrec_jax.training.sampling import Triples, TripleSampler, sample_triples
from listrec_jax.types import Array, Key, PyTree, Scalar

# A group is one user with several positives that share a few negatives. Each positive counts as one triple,
# averaged over the negatives, and reads under half of the rows that an independent triple would.
POSITIVES_PER_GROUP = 8
NEGATIVES_PER_GROUP = 2
MIN_PROBE_GROUP_COUNT = 2048  # The probe is a fixed sample, on which the loss is reported.
MAX_STEPS_PER_DRAW, MAX_GROUPS_PER_DRAW = 64, 2**17
PROBE_STREAM = 2**31 - 1
MAX_UPDATES_PER_ROW = 16  # A row that is expected more often in a batch has its SGD step scaled down.
# A small batch fits in the cache of a CPU core, and a large one fills a GPU. Sizes between suit neither.
SMALL_BATCH_SIZE, MAX_BATCH_SIZE = 2**10, 2**17
MIN_LARGE_EPOCH_SIZE = 2**22
MIN_LARGE_EPOCH_STEPS = 256


class PairwiseLoss(Protocol):
    def __call__(self, user: PyTree, positive: PyTree, negative: PyTree, /, *shared: PyTree) -> jax.Array:
        """Returns the scalar loss of one triple, from what a `RowSelector` selects for it."""


class RowSelector(Protocol):
    def __call__(
        self, params: PyTree, features: PyTree, users: PyTree, lists: PyTree, /
    ) -> tuple[PyTree, ...]:
        """Returns the rows of `users` [groups] and the rows of `lists` [groups, n], as two pytrees.

        Each leaf is `table[indices]` for a table in `params`, which is trained, or an array computed from
        `features`, which is constant. Arithmetic on the rows of `params` belongs in the loss.

        A third pytree may follow, of whole arrays of `params`. Every triple shares these, and the loss gets
        them as its fourth argument.
        """


class PairwiseResult(NamedTuple):
    params: PyTree
    loss: jax.Array  # The mean loss per triple on a fixed sample, after training.
    optimizer_state: optax.OptState | None  # None unless an `optimizer` is given.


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


def count_steps_per_epoch(sampler: TripleSampler, batch_size: int) -> jax.Array:
    """Returns the steps that `train_pairwise` takes in one epoch, for example to size a schedule."""
    triples_per_step = -(-batch_size // POSITIVES_PER_GROUP) * POSITIVES_PER_GROUP
    return -(-jnp.asarray(sampler.epoch_size) // triples_per_step)


def compute_triple_losses(
    compute_loss: PairwiseLoss, users: PyTree, positives: PyTree, negatives: PyTree, *shared: PyTree
) -> jax.Array:
    """Returns [groups, positives, negatives] losses.

    The leaves of `users` are [groups, ...], and those of `positives` and `negatives` [groups, n, ...].
    """
    over_negatives = jax.vmap(lambda *rows: compute_loss(*rows, *shared), (None, None, 0))
    over_positives = jax.vmap(over_negatives, (None, 0, None))
    losses = jax.vmap(over_positives)(users, positives, negatives)
    if losses.ndim != 3:
        raise ListrecError(
            f"`compute_loss` must return a scalar for one triple, got shape {losses.shape[3:]}"
        )
    return losses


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
    trainer = _Trainer(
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
    return _run_training(trainer, key, _Carry(params, optimizer_state), epochs, tolerance)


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


class _Carry(NamedTuple):
    params: PyTree
    optimizer_state: optax.OptState | None


class _Trainer(flax.struct.PyTreeNode):
    """What stays constant throughout `train_pairwise`."""

    sampler: TripleSampler
    features: PyTree
    compute_loss: Partial
    schedule: Partial
    select_rows: RowSelector = flax.struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation | None = flax.struct.field(pytree_node=False)
    batch_size: int = flax.struct.field(pytree_node=False)
    negative_pool: int = flax.struct.field(pytree_node=False)
    axis_name: str | None = flax.struct.field(pytree_node=False)

    @property
    def group_count(self) -> int:
        return -(-self.batch_size // POSITIVES_PER_GROUP)

    def sample_groups(
        self, key: Key, group_count: int, stream: jax.Array | int, negative_pool: int = 1
    ) -> Triples:
        return sample_triples(
            key,
            self.sampler,
            group_count,
            positives_per_group=POSITIVES_PER_GROUP,
            negatives_per_group=NEGATIVES_PER_GROUP - 1 + negative_pool,
            stream=stream,
        )

    def select_batch(self, params: PyTree, triples: Triples) -> tuple[PyTree, ...]:
        """Returns the selections of the users, the positives, the negatives and any shared parameters."""
        handles = row_updates.make_table_handles(params)
        users, positives, *shared = self.select_rows(handles, self.features, triples.users, triples.positives)
        negatives = self.select_rows(handles, self.features, triples.users, triples.negatives)[1]
        return users, positives, negatives, *row_updates.select_whole_tables(shared)

    def choose_hard_negatives(self, params: PyTree, triples: Triples) -> Triples:
        """Replaces each group's pool of negatives by the one of highest loss against its first positive."""
        uniform, pool = jnp.split(triples.negatives, [NEGATIVES_PER_GROUP - 1], axis=1)
        selected = self.select_batch(params, Triples(triples.users, triples.positives[:, :1], pool))
        rows = row_updates.gather_selections(jax.tree.leaves(params), selected)
        losses = compute_triple_losses(self.compute_loss, *row_updates.fill_selections(selected, rows))
        hardest = jnp.take_along_axis(pool, losses[:, 0].argmax(axis=1, keepdims=True), axis=1, mode="clip")
        return triples._replace(negatives=jnp.concatenate([uniform, hardest], axis=1))

    def compute_selected_loss(
        self, rows: Sequence[jax.Array], selected: PyTree, group_weights: Scalar = 1.0
    ) -> jax.Array:
        """Returns the loss summed over all positives, each averaged over its group's negatives."""
        losses = compute_triple_losses(self.compute_loss, *row_updates.fill_selections(selected, rows))
        return (losses.mean(axis=2).sum(axis=1) * group_weights).sum()

    def compute_mean_loss(self, params: PyTree, triples: Triples) -> jax.Array:
        selected = self.select_batch(params, triples)
        rows = row_updates.gather_selections(jax.tree.leaves(params), selected)
        return self.compute_selected_loss(rows, selected) / triples.positives.size

    def compute_damping(self, params: PyTree, probe: Triples) -> list[jax.Array]:
        """Returns each table's step multiplier per row, from how often the row occurs in `probe`.

        Updates to one row add up, so a list that fills a batch would otherwise overshoot.
        """
        update_counts = [jnp.zeros(table.shape[:1]) for table in jax.tree.leaves(params)]
        batch_fraction = self.group_count / len(probe.users)
        for side, triple_count in zip(
            self.select_batch(params, probe)[:3], (POSITIVES_PER_GROUP, 1, 1), strict=True
        ):
            for rows in row_updates.list_selections(side):
                counts = update_counts[rows.table_index]
                update_counts[rows.table_index] = counts.at[rows.indices].add(triple_count * batch_fraction)
        return [MAX_UPDATES_PER_ROW / jnp.maximum(counts, MAX_UPDATES_PER_ROW) for counts in update_counts]

    def compute_gradients(self, params: PyTree, triples: Triples) -> list[jax.Array]:
        """Returns the gradient of each row selection of the batch. The devices divide the work."""
        if self.axis_name is None or lax.axis_size(self.axis_name) == 1:
            return self._differentiate_rows(params, triples, 1.0)
        device_count = lax.axis_size(self.axis_name)
        shard_size = -(-self.group_count // device_count)
        groups = lax.axis_index(self.axis_name) * shard_size + jnp.arange(shard_size)
        shard = jax.tree.map(lambda indices: indices[groups % self.group_count], triples)
        gradients = self._differentiate_rows(params, shard, groups < self.group_count)
        return [
            lax.psum(gradient, self.axis_name)
            if rows.indices is None
            else lax.all_gather(gradient, self.axis_name, tiled=True)[: self.group_count]
            for rows, gradient in zip(
                row_updates.list_selections(self.select_batch(params, shard)), gradients, strict=True
            )
        ]

    def _differentiate_rows(self, params: PyTree, triples: Triples, group_weights: Scalar) -> list[jax.Array]:
        selected = self.select_batch(params, triples)
        rows = row_updates.gather_selections(jax.tree.leaves(params), selected)
        return jax.grad(self.compute_selected_loss)(rows, selected, group_weights)

    def run_step(self, carry: _Carry, triples: Triples, step: jax.Array, damping: list[jax.Array]) -> _Carry:
        if self.negative_pool > 1:
            triples = self.choose_hard_negatives(carry.params, triples)
        gradients = self.compute_gradients(carry.params, triples)
        selections = row_updates.list_selections(self.select_batch(carry.params, triples))
        if self.optimizer is not None:
            return _Carry(*row_updates.apply_row_optimizer(self.optimizer, *carry, selections, gradients))
        tables, structure = jax.tree.flatten(carry.params)
        for rows, gradient in zip(selections, gradients, strict=True):
            if rows.indices is None:  # Like a row that every triple of the batch has.
                tables[rows.table_index] -= (
                    self.schedule(step) * min(MAX_UPDATES_PER_ROW / self.batch_size, 1) * gradient
                )
                continue
            scale = -self.schedule(step) * gather_rows(damping[rows.table_index], rows.indices)
            update = gradient * lax.broadcast_in_dim(scale, gradient.shape, range(scale.ndim))
            tables[rows.table_index] = row_updates.add_to_rows(
                tables[rows.table_index], rows.indices, update.astype(gradient.dtype)
            )
        return _Carry(jax.tree.unflatten(structure, tables), None)

    def run_steps(
        self, key: Key, carry: _Carry, start: jax.Array, stop: jax.Array, damping: list[jax.Array]
    ) -> _Carry:
        """Runs the steps from `start` to `stop`. Triples are sampled for several steps at once."""
        steps_per_draw = min(max(MAX_GROUPS_PER_DRAW // self.group_count, 1), MAX_STEPS_PER_DRAW)

        def run_draw(draw_index: jax.Array, state: tuple[_Carry, Triples]) -> tuple[_Carry, Triples]:
            carry, triples = state
            first_step = start + draw_index * steps_per_draw
            step_count = jnp.where(draw_index < 0, 0, jnp.minimum(steps_per_draw, stop - first_step))
            batches = jax.tree.map(lambda array: array.reshape(steps_per_draw, -1, *array.shape[1:]), triples)

            def run_batch(offset: jax.Array, carry: _Carry) -> _Carry:
                batch = jax.tree.map(
                    lambda array: lax.dynamic_index_in_dim(
                        array, offset, keepdims=False, allow_negative_indices=False
                    ),
                    batches,
                )
                return fuse_on_cpu(_Trainer.run_step)(self, carry, batch, first_step + offset, damping)

            # The next draw does not depend on these steps, so XLA runs the two concurrently.
            return lax.fori_loop(0, step_count, run_batch, carry), sample_draw(first_step + steps_per_draw)

        def sample_draw(stream: jax.Array) -> Triples:
            return self.sample_groups(key, steps_per_draw * self.group_count, stream, self.negative_pool)

        placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample_draw, start))
        draw_count = -((start - stop) // steps_per_draw)
        return lax.fori_loop(-1, draw_count, run_draw, (carry, placeholder))[0]


class _EpochCarry(NamedTuple):
    epoch: jax.Array
    carry: _Carry
    loss: jax.Array
    previous_loss: jax.Array


@jax.jit
def _run_training(
    trainer: _Trainer, key: Key, carry: _Carry, epochs: jax.Array, tolerance: jax.Array | None
) -> PairwiseResult:
    probe = trainer.sample_groups(key, max(MIN_PROBE_GROUP_COUNT, 4 * trainer.group_count), PROBE_STREAM)
    damping = trainer.compute_damping(carry.params, probe)
    probe = jax.tree.map(lambda indices: indices[:MIN_PROBE_GROUP_COUNT], probe)
    steps_per_epoch = count_steps_per_epoch(trainer.sampler, trainer.batch_size)
    # Without a tolerance, all epochs run as one stretch of steps and the loss is evaluated once.
    stride = epochs if tolerance is None else 1

    def should_continue(state: _EpochCarry) -> jax.Array:
        has_converged = False if tolerance is None else state.previous_loss - state.loss < tolerance
        return (state.epoch < epochs) & (steps_per_epoch > 0) & ~jnp.asarray(has_converged)

    def run_epochs(state: _EpochCarry) -> _EpochCarry:
        start, stop = state.epoch * steps_per_epoch, (state.epoch + stride) * steps_per_epoch
        carry = trainer.run_steps(key, state.carry, start, stop, damping)
        loss = trainer.compute_mean_loss(carry.params, probe).astype(jnp.float32)
        return _EpochCarry(state.epoch + stride, carry, loss, state.loss)

    infinity = jnp.float32(jnp.inf)
    final = lax.while_loop(should_continue, run_epochs, _EpochCarry(jnp.int32(0), carry, infinity, infinity))
    loss = jnp.where(final.epoch > 0, final.loss, 0)
    return PairwiseResult(final.carry.params, loss, final.carry.optimizer_state)
