"""The exhaustive search for each user's browsing depth η (equation 2.10)."""

import functools
import math
from typing import NamedTuple

import chex
import flax.struct
import jax
import jax.numpy as jnp
from jax import lax

from listrec_jax._internal.arrays import gather_rows, get_full_precision, get_namespace, is_cpu_backend
from listrec_jax._internal.randomness import sample_random_bits
from listrec_jax.errors import ListrecError
from listrec_jax.training.sampling import TripleSampler, reduce_to_range
from listrec_jax.types import Array, Key, PyTree

NEGATIVES_PER_CHUNK = 16
USERS_PER_GROUP = 32  # A group shares its negatives, so that scoring them is one matrix product.
DEPTHS_PER_TILE = 8
CPU_GROUPS_PER_BLOCK, ACCELERATOR_GROUPS_PER_BLOCK = 4, 1024  # The block size does not change the result.


def get_depth_rows(depth_starts: Array, lists: Array, depths: Array) -> Array:
    """Returns the row of each of `lists` at `depths`, or its last row if the list has fewer depths."""
    return clip_depth_rows(gather_rows(depth_starts, lists), gather_rows(depth_starts, lists + 1), depths)


def clip_depth_rows(first_rows: Array, stop_rows: Array, depths: Array | int) -> Array:
    """Returns the row at `depths` in each range of rows, or the last row of a shorter range."""
    return get_namespace(first_rows).minimum(first_rows + depths, stop_rows) - 1


class DepthTriples(NamedTuple):
    """The triples on which depths are compared. Users are in groups of similar cost, padded with repeats."""

    users: jax.Array  # [groups, users per group]
    first_positives: jax.Array  # Likewise, the offset in the user's row of their first positive
    negative_indices: jax.Array | None  # [groups, negatives] into the sampler's candidates; None for all


def sample_depth_triples(
    key: Key,
    sampler: TripleSampler,
    max_depths: jax.Array,
    group_count: int,
    max_positive_count: int,
    negative_count: int | None,
) -> DepthTriples:
    """Groups the users by their numbers of depth tiles and positives, and samples what is compared."""
    user_count = len(max_depths)
    positive_counts = jnp.minimum(sampler.count_positives(jnp.arange(user_count)), max_positive_count)
    tile_counts = jnp.where(max_depths > 1, -(-max_depths // DEPTHS_PER_TILE), 0)
    order = jnp.argsort(tile_counts * (max_positive_count + 1) + positive_counts, descending=True)
    slots = jnp.minimum(jnp.arange(group_count * USERS_PER_GROUP), user_count - 1)
    users = order[slots].reshape(group_count, USERS_PER_GROUP)
    first_positives = (sample_random_bits(key, (user_count,))[users] >> 8).astype(jnp.int32)
    if negative_count is None:
        return DepthTriples(users, first_positives, None)
    # Padding groups reuse the last group's bits, so that the number of devices changes no result.
    group_bits = sample_random_bits(key, (-(-user_count // USERS_PER_GROUP), negative_count), 1)
    group_bits = group_bits[slots[::USERS_PER_GROUP] // USERS_PER_GROUP]
    return DepthTriples(users, first_positives, reduce_to_range(group_bits, len(sampler.candidates)))


def _sum_log_sigmoids(margins: list[jax.Array]) -> jax.Array:
    """Returns the sum of `log_sigmoid(margins)` with one `log` call.

    Each factor is in [1, 2], so 16 factors cannot overflow float32.
    """
    product = math.prod(1 + jnp.exp(-abs(margin)) for margin in margins)
    return sum(jnp.minimum(margin, 0) for margin in margins) - jnp.log(product)


class _BestDepths(NamedTuple):
    depths: jax.Array  # The lowest depth with the best log-likelihood so far.
    log_likelihood: jax.Array  # At `depths`.
    current_log_likelihood: jax.Array  # At the depth before the search.


class _DepthSearch(flax.struct.PyTreeNode):
    user_embeddings: jax.Array
    list_vectors: jax.Array
    depth_starts: jax.Array
    sampler: TripleSampler
    depths: jax.Array
    max_depths: jax.Array
    max_positive_count: int = flax.struct.field(pytree_node=False)

    def get_negatives(self, triples: DepthTriples, chunk: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """Returns a chunk of each group's negatives, and [chunk size, groups, users, 1] which count."""
        users, columns = triples.users, chunk * NEGATIVES_PER_CHUNK + jnp.arange(NEGATIVES_PER_CHUNK)
        is_padding = columns >= self.count_negatives(triples)
        columns = jnp.where(is_padding, 0, columns)
        if triples.negative_indices is None:
            indices = jnp.broadcast_to(columns, (len(users), NEGATIVES_PER_CHUNK))
        else:
            indices = triples.negative_indices[:, columns]
        is_excluded = self.sampler.is_excluded(users.ravel(), jnp.repeat(indices, USERS_PER_GROUP, axis=0))
        is_negative = ~(is_excluded | is_padding).T.reshape(-1, *users.shape, 1)
        return gather_rows(self.sampler.candidates, indices), is_negative

    def count_negatives(self, triples: DepthTriples) -> int:
        indices = triples.negative_indices
        return len(self.sampler.candidates) if indices is None else indices.shape[1]

    def search_block(self, triples: DepthTriples) -> jax.Array:
        """Returns the best depths [groups, users per group] of one block of groups."""
        users = triples.users
        depths, max_depths = gather_rows(self.depths, users), gather_rows(self.max_depths, users)
        embeddings = gather_rows(self.user_embeddings, users)
        first_negatives = self.get_negatives(triples, 0)  # By default the only ones, shared by all tiles.
        chunk_count = -(-self.count_negatives(triples) // NEGATIVES_PER_CHUNK)

        def search_tile(tile: jax.Array, best: _BestDepths) -> _BestDepths:
            tile_depths = tile * DEPTHS_PER_TILE + jnp.arange(1, DEPTHS_PER_TILE + 1)
            tile_depths = tile_depths.astype(depths.dtype)

            def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
                negatives = self.get_negatives(triples, chunk)
                return total + self.compute_log_likelihood(triples, embeddings, *negatives, tile_depths)

            log_likelihood = self.compute_log_likelihood(triples, embeddings, *first_negatives, tile_depths)
            if chunk_count > 1:
                log_likelihood = lax.fori_loop(1, chunk_count, add_chunk, log_likelihood)
            log_likelihood = jnp.where(tile_depths <= max_depths[..., None], log_likelihood, -jnp.inf)
            tile_maximum = log_likelihood.max(axis=-1)
            tile_best = jnp.where(
                log_likelihood == tile_maximum[..., None], tile_depths, tile_depths[-1]
            ).min(axis=-1)
            current = jnp.where(tile_depths == depths[..., None], log_likelihood, -jnp.inf).max(axis=-1)
            return _BestDepths(
                jnp.where(tile_maximum > best.log_likelihood, tile_best, best.depths),
                jnp.maximum(tile_maximum, best.log_likelihood),
                jnp.maximum(current, best.current_log_likelihood),
            )

        tile_count = jnp.where(max_depths.max() > 1, -(-max_depths.max() // DEPTHS_PER_TILE), 0)
        unseen = jnp.full(users.shape, -jnp.inf, jnp.result_type(embeddings, self.list_vectors))
        best = lax.fori_loop(0, tile_count, search_tile, _BestDepths(depths, unseen, unseen))
        return jnp.where(
            (best.log_likelihood > best.current_log_likelihood) & (max_depths > 1), best.depths, depths
        )

    def compute_log_likelihood(
        self,
        triples: DepthTriples,
        embeddings: jax.Array,
        negatives: jax.Array,
        is_negative: jax.Array,
        depths: jax.Array,
    ) -> jax.Array:
        """Returns [groups, users per group, depths], the log-likelihood of each user's triples."""
        users, precision = triples.users.ravel(), get_full_precision()
        negative_vectors = self.gather_list_vectors(negatives, depths)
        negative_scores = jnp.einsum("gud,gned->ngue", embeddings, negative_vectors, precision=precision)
        # An infinite margin has log-likelihood 0. Flat rows let XLA vectorize the exponentials.
        negative_rows = list(
            jnp.where(is_negative, negative_scores, -jnp.inf).reshape(NEGATIVES_PER_CHUNK, -1)
        )
        positive_counts = jnp.minimum(self.sampler.count_positives(users), self.max_positive_count)

        def score_positives(offset: jax.Array) -> jax.Array:
            positives = self.sampler.get_positive_window(
                users, triples.first_positives.reshape(-1, 1) + offset
            )
            vectors = self.gather_list_vectors(positives[:, 0], depths)
            scores = jnp.einsum(
                "ud,ued->ue", embeddings.reshape(len(users), -1), vectors, precision=precision
            )
            chex.assert_shape(scores, (len(users), len(depths)))
            return jnp.where(offset < positive_counts[:, None], scores, jnp.inf).ravel()

        def add_positives(
            offset: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            total, scores = carry
            return total + _sum_log_sigmoids([scores - row for row in negative_rows]), score_positives(offset)

        # Scores are carried to the next iteration, so that their computation is not fused into each margin.
        zeros = jnp.zeros(len(users) * len(depths), negative_scores.dtype)
        total, _ = lax.fori_loop(0, positive_counts.max() + 1, add_positives, (zeros, zeros + jnp.inf))
        return total.reshape(*triples.users.shape, len(depths))

    def gather_list_vectors(self, lists: jax.Array, depths: jax.Array) -> jax.Array:
        """Returns [*lists.shape, depths, dim]."""
        return gather_rows(self.list_vectors, get_depth_rows(self.depth_starts, lists[..., None], depths))


@functools.partial(jax.jit, static_argnames=("positive_count", "negative_count", "axis_name"))
def search_depths(
    key: Key,
    user_embeddings: Array,
    list_vectors: Array,
    depth_starts: Array,
    sampler: TripleSampler,
    depths: Array,
    max_depths: Array,
    *,
    positive_count: int | None = 24,
    negative_count: int | None = 16,
    axis_name: str | None = None,
) -> jax.Array:
    """Returns each user's best depth η, by enumerating all of them (equation 2.10).

        η_u = argmax over η in 1 … max_depths[u] of Σ_{i, j} ln σ(w_u·v(i, η) − w_u·v(j, η))

    Every η of a user is evaluated on the same triples: a sample of their lists i, each against the lists j of
    a uniform sample that they do not follow. With both counts None, the sum has every triple and the result
    is exact, at a cost of follows × lists. The threshold of the thesis is τ = β·η.

    Args:
        key: a random key.
        user_embeddings: w, [users, dim].
        list_vectors: v, [rows, dim]. List l at depth η is row `depth_starts[l] + η − 1`. Beyond its last
            depth, it keeps its last row.
        depth_starts: [lists + 1], increasing. Every list has at least one row.
        sampler: the lists that each user follows.
        depths: [users], the current η, which a tie keeps.
        max_depths: [users]. A user with fewer than two depths keeps the current one.
        positive_count: the most lists i of one user, or None for all.
        negative_count: the number of sampled lists j, or None for all.
        axis_name: inside `jax.pmap` with replicated arguments, its axis. The devices then divide the users.

    Returns:
        [users] int32.

    >>> from scipy.sparse import csr_array
    >>> sampler = TripleSampler.from_csr(csr_array([[1, 0]]))
    >>> vectors = jnp.array([[0.0], [2.0], [1.0], [0.0]])  # List 0 at three depths, then list 1.
    >>> starts, depths = jnp.array([0, 3, 4]), jnp.array([3])
    >>> search_depths(jax.random.key(0), jnp.ones((1, 1)), vectors, starts, sampler, depths, depths).tolist()
    [2]
    """
    for name, count in (("positive_count", positive_count), ("negative_count", negative_count)):
        if count is not None and count < 1:
            raise ListrecError(f"`{name}` must be at least 1, or None for all, got {count}")
    max_positive_count = positive_count or sampler.target_count
    operands: PyTree = jax.tree.map(
        jnp.asarray, (user_embeddings, list_vectors, depth_starts, sampler, depths, max_depths)
    )
    search = _DepthSearch(*operands, max_positive_count=max_positive_count)  # type: ignore[misc]
    device_count = 1 if axis_name is None else lax.axis_size(axis_name)
    group_count = -(-len(depths) // USERS_PER_GROUP)
    groups_per_block = min(
        group_count, CPU_GROUPS_PER_BLOCK if is_cpu_backend() else ACCELERATOR_GROUPS_PER_BLOCK
    )
    blocks_per_device = -(-group_count // (groups_per_block * device_count))
    triples = sample_depth_triples(
        key,
        search.sampler,
        search.max_depths,
        blocks_per_device * device_count * groups_per_block,
        max_positive_count,
        negative_count,
    )
    # Blocks are in order of cost, so the devices take them in turn.
    blocks = jax.tree.map(
        lambda array: array.reshape(-1, device_count, groups_per_block, array.shape[1]), triples
    )
    device_index = 0 if axis_name is None else lax.axis_index(axis_name)
    best_depths = lax.map(search.search_block, jax.tree.map(lambda array: array[:, device_index], blocks))
    if axis_name is not None:
        best_depths = lax.all_gather(best_depths, axis_name, axis=1)
    return search.depths.at[triples.users.ravel()].set(best_depths.ravel())
