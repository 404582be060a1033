"""Divides a large ranking job into blocks of one shape, and runs `kernel` on this host's devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from listrec_jax._internal import arrays, parallel
from listrec_jax.retrieval import kernel
from listrec_jax.retrieval.kernel import Entries, ListInputs, ListLayout, UserInputs
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking, Scores

MAX_TILE_CELLS = 2**27
CPU_TILE_SIZE, CPU_BLOCK_SIZE = 32, 1024


class Block(NamedTuple):
    """Users of one group that are ranked together."""

    group: int
    rows: np.ndarray


class BlockShape(NamedTuple):
    """Numbers of users, which never change a result."""

    block_size: int  # for each device and dispatch
    tile_size: int  # whose scores are in memory at once; a divisor of `block_size`


def _choose_block_shape(user_count: int, group_count: int, list_count: int) -> BlockShape:
    max_tile_size = arrays.round_down_to_power_of_two(MAX_TILE_CELLS // list_count)
    if jax.default_backend() != "cpu":
        mean_size = user_count // (group_count * jax.local_device_count())
        block_size = min(max_tile_size, arrays.round_up_to_bucket(mean_size, 256, growth=4))
        return BlockShape(block_size, block_size)
    return BlockShape(CPU_BLOCK_SIZE, min(CPU_TILE_SIZE, max_tile_size))


def _group_rows(scores: Scores) -> list[Block]:
    """Returns one block for each group."""
    if scores.groups is None:
        return [Block(0, np.arange(len(scores.queries)))]
    rows = np.argsort(scores.groups, kind="stable")
    boundaries = np.flatnonzero(np.diff(scores.groups[rows])) + 1
    return [Block(int(scores.groups[members[0]]), members) for members in np.split(rows, boundaries)]


@functools.cache
def _compile_kernel(k: int) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """Returns `kernel.rank_tiles`, with the users divided among the devices."""
    sharding = parallel.get_row_sharding()
    return jax.jit(
        jax.shard_map(
            functools.partial(kernel.rank_tiles, k=k),
            mesh=sharding.mesh,
            in_specs=(PartitionSpec(), sharding.spec, sharding.spec),
            out_specs=sharding.spec,
            check_vma=False,
        )
    )


def rank_on_devices(scores: Scores, mask: Mask, order: np.ndarray, k: int, min_scores: np.ndarray) -> Ranking:
    """Returns each user's top `k`, for host `scores` without `local`, and a `mask` without `allowed`."""
    user_count, list_count = mask.excluded.shape
    layout, groups = ListLayout.from_order(order, mask.candidate_mask), _group_rows(scores)
    device_layout = parallel.replicate_tree(layout, local=True)
    block_size, tile_size = _choose_block_shape(user_count, len(groups), list_count)
    block_size *= jax.local_device_count()
    rank_tiles = _compile_kernel(min(arrays.round_up_to_bucket(k, 10), len(layout.lists)))
    ranking, depth = Ranking.make_empty(user_count, k), min(k, len(layout.lists))

    @functools.lru_cache(maxsize=parallel.MAX_THREAD_COUNT)
    def get_list_inputs(group: int) -> ListInputs:
        rows = layout.lists if scores.table_rows is None else scores.table_rows(group).take(layout.lists)
        return ListInputs(parallel.replicate_tree(scores.table.take(rows, axis=0), local=True), device_layout)

    def rank_block(block: Block) -> None:
        padded_rows = block.rows.take(np.arange(block_size), mode="clip")
        excluded = Entries.from_csr(mask.excluded[block.rows], block_size // tile_size, tile_size)
        users = UserInputs(scores.queries.take(padded_rows, axis=0), excluded, min_scores[padded_rows])
        is_active = np.arange(0, block_size, tile_size) < len(block.rows)
        with jax.transfer_guard_host_to_device("allow"):  # Much faster than `jax.device_put`.
            results = rank_tiles(get_list_inputs(block.group), users, is_active)
        top_scores, top_lists = (result[: len(block.rows), :depth] for result in jax.device_get(results))
        ranking.scores[block.rows, :depth] = top_scores
        ranking.lists[block.rows, :depth] = np.where(top_scores > -np.inf, top_lists, PADDING_INDEX)

    blocks = [
        Block(group, rows[start : start + block_size])
        for group, rows in groups
        for start in range(0, len(rows), block_size)
    ]
    parallel.map_in_threads(rank_block, blocks)
    return ranking
