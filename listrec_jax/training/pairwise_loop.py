"""The compiled loop of `train_pairwise`. A step reads and writes only the rows of its triples."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import Partial

from listrec_jax._internal.arrays import fuse_on_cpu, gather_rows
from listrec_jax.errors import ListrecError
from listrec_jax.training import row_updates
from listrec_jax.training.sampling import Triples, TripleSampler, sample_triples
from listrec_jax.types import Key, PyTree, Scalar

# A group is one user with several positives that share a few negatives. Each positive counts as one triple,
# averaged over the negatives, and reads under half of the rows that an independent triple would.
POSITIVES_PER_GROUP = 8
NEGATIVES_PER_GROUP = 2
MIN_PROBE_GROUP_COUNT = 2048  # The probe is a fixed sample, on which the loss is reported.
MAX_STEPS_PER_DRAW, MAX_GROUPS_PER_DRAW = 64, 2**17
PROBE_STREAM = 2**31 - 1
MAX_UPDATES_PER_ROW = 16  # A row that is expected more often in a batch has its SGD step scaled down.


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


class Carry(NamedTuple):
    params: PyTree
    optimizer_state: optax.OptState | None


class PairwiseTrainer(flax.struct.PyTreeNode):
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

    def run_step(self, carry: Carry, triples: Triples, step: jax.Array, damping: list[jax.Array]) -> Carry:
        if self.negative_pool > 1:
            triples = self.choose_hard_negatives(carry.params, triples)
        gradients = self.compute_gradients(carry.params, triples)
        selections = row_updates.list_selections(self.select_batch(carry.params, triples))
        if self.optimizer is not None:
            return Carry(*row_updates.apply_row_optimizer(self.optimizer, *carry, selections, gradients))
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
        return Carry(jax.tree.unflatten(structure, tables), None)

    def run_steps(
        self, key: Key, carry: Carry, start: jax.Array, stop: jax.Array, damping: list[jax.Array]
    ) -> Carry:
        """Runs the steps from `start` to `stop`. Triples are sampled for several steps at once."""
        steps_per_draw = min(max(MAX_GROUPS_PER_DRAW // self.group_count, 1), MAX_STEPS_PER_DRAW)

        def run_draw(draw_index: jax.Array, state: tuple[Carry, Triples]) -> tuple[Carry, Triples]:
            carry, triples = state
            first_step = start + draw_index * steps_per_draw
            step_count = jnp.where(draw_index < 0, 0, jnp.minimum(steps_per_draw, stop - first_step))
            batches = jax.tree.map(lambda array: array.reshape(steps_per_draw, -1, *array.shape[1:]), triples)

            def run_batch(offset: jax.Array, carry: Carry) -> Carry:
                batch = jax.tree.map(
                    lambda array: lax.dynamic_index_in_dim(
                        array, offset, keepdims=False, allow_negative_indices=False
                    ),
                    batches,
                )
                return fuse_on_cpu(PairwiseTrainer.run_step)(self, carry, batch, first_step + offset, damping)

            # The next draw does not depend on these steps, so XLA runs the two concurrently.
            return lax.fori_loop(0, step_count, run_batch, carry), sample_draw(first_step + steps_per_draw)

        def sample_draw(stream: jax.Array) -> Triples:
            return self.sample_groups(key, steps_per_draw * self.group_count, stream, self.negative_pool)

        placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample_draw, start))
        draw_count = -((start - stop) // steps_per_draw)
        return lax.fori_loop(-1, draw_count, run_draw, (carry, placeholder))[0]


class _EpochCarry(NamedTuple):
    epoch: jax.Array
    carry: Carry
    loss: jax.Array
    previous_loss: jax.Array


@jax.jit
def run_training(
    trainer: PairwiseTrainer, key: Key, carry: Carry, epochs: jax.Array, tolerance: jax.Array | None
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
