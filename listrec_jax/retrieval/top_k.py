"""Each user's top k lists, computed in blocks of bounded memory."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from listrec_jax._internal import arrays, forking, parallel
from listrec_jax.retrieval import kernel, norm_pruning
from listrec_jax.retrieval.kernel import BlockResult, ListInputs, ListLayout, UserInputs
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import (
    PADDING_INDEX,
    DeviceScores,
    Ranking,
    ScoreCallback,
    Scores,
    check_finite,
)
from listrec_jax.retrieval.sharding import Entries, make_sharded_kernel
from listrec_jax.types import Array

HOST_BLOCK_CELLS = 3_500_000  # Above 32 MiB for two such arrays, glibc maps fresh pages for every block.
MAX_TILE_CELLS = 2**27
ACCELERATOR_DENSE_CELLS = 2**25  # The host may have to build a dense input of this size in every thread.
CPU_TILE_SIZE = 32
CPU_BLOCK_SIZE = 1024
# A job with a callback runs once or a few times, so it must be this much larger to repay its compilation.
EVALUATION_SIZE_FACTOR = 32


class Block(NamedTuple):
    """Users of one group that are ranked together."""

    group: int
    rows: np.ndarray


class BlockShape(NamedTuple):
    """Numbers of users, which never change a result."""

    block_size: int  # for each device and dispatch
    tile_size: int  # whose scores are in memory at once; a divisor of `block_size`


def _round_down_to_power_of_two(size: int) -> int:
    return 1 << (max(size, 1).bit_length() - 1)


def get_host_block_size(list_count: int) -> int:
    """Returns the users in a block of dense scores. A model may cache by block, so every caller uses this."""
    return _round_down_to_power_of_two(HOST_BLOCK_CELLS // list_count)


def _choose_block_shape(user_count: int, group_count: int, list_count: int, *, is_dense: bool) -> BlockShape:
    """Returns the shape for the device. `is_dense` means that an input or output is [block_size, lists]."""
    max_tile_size = _round_down_to_power_of_two(MAX_TILE_CELLS // list_count)
    if jax.default_backend() != "cpu":
        if is_dense:
            max_tile_size = _round_down_to_power_of_two(ACCELERATOR_DENSE_CELLS // list_count)
        mean_size = user_count // (group_count * jax.local_device_count())
        block_size = min(max_tile_size, arrays.round_up_to_bucket(mean_size, 256, growth=4))
        return BlockShape(block_size, block_size)

    block_size = CPU_BLOCK_SIZE
    if is_dense:
        min_efficient_size = arrays.round_up_to_bucket(2**19 // list_count, 256)
        block_size = min(min_efficient_size, get_host_block_size(list_count))
        if group_count > 1:  # Most groups are small, and a dense block costs as much when it is padding.
            block_size = min(block_size, 2 * CPU_TILE_SIZE)
    tile_size = min(CPU_TILE_SIZE, max_tile_size, block_size)
    if user_count <= 4:
        block_size = tile_size = min(tile_size, 4)
    return BlockShape(block_size, tile_size)


def _group_rows(scores: Scores, user_count: int) -> list[Block]:
    """Returns one block for each group."""
    if scores.groups is None:
        return [Block(0, np.arange(user_count))]
    rows = np.argsort(scores.groups, kind="stable")
    boundaries = np.flatnonzero(np.diff(scores.groups[rows])) + 1
    return [Block(int(scores.groups[members[0]]), members) for members in np.split(rows, boundaries)]


def _split_blocks(groups: list[Block], size: int) -> list[Block]:
    return [
        Block(group, rows[start : start + size])
        for group, rows in groups
        for start in range(0, len(rows), size)
    ]


def _to_host(array: Array) -> np.ndarray:
    return (
        array
        if isinstance(array, np.ndarray)
        else jax.device_get(array.addressable_data(0) if array.is_fully_replicated else array)
    )


def _pad_rows(block: np.ndarray | None, row_count: int) -> np.ndarray | None:
    if block is None or len(block) == row_count:
        return block
    return np.pad(block, ((0, row_count - len(block)), (0, 0)))


@dataclasses.dataclass(frozen=True, eq=False)
class _RankingJob:
    """One call of `rank_top_k`. Blocks write disjoint rows of `ranking`, so threads need no lock."""

    scores: Scores
    mask: Mask
    layout: ListLayout
    callback: ScoreCallback | None
    min_scores: np.ndarray
    ranking: Ranking

    @property
    def k(self) -> int:
        return min(self.ranking.lists.shape[1], len(self.layout.lists))

    def gather_table(self, group: int) -> Array:
        """Returns the row of `scores.table` for each position."""
        lists = np.asarray(self.layout.lists)
        rows = lists if self.scores.table_rows is None else self.scores.table_rows(group)[lists]
        return self.scores.table.take(rows, axis=0)

    def compute_local(self, rows: np.ndarray) -> np.ndarray | None:
        if self.scores.local is None:
            return None
        return _to_host(self.scores.local(rows)).astype(np.float32, copy=False)

    def store_result(self, rows: np.ndarray, top_scores: Array, top_lists: Array) -> None:
        cells = np.s_[: len(rows), : self.k]
        self.ranking.scores[rows, : self.k] = top_scores[cells]
        self.ranking.lists[rows, : self.k] = np.where(
            top_scores[cells] > -np.inf, top_lists[cells], PADDING_INDEX
        )

    def run_on_host(self, groups: list[Block]) -> None:
        @functools.lru_cache(maxsize=parallel.MAX_THREAD_COUNT)
        def get_list_inputs(group: int) -> ListInputs:
            table = self.scores.table if self.scores.table_rows is None else self.gather_table(group)
            return ListInputs(table, self.layout)

        def rank_block(block: Block) -> None:
            mask = self.mask.take_rows(block.rows)
            users = UserInputs(
                queries=self.scores.queries[block.rows],
                local=self.compute_local(block.rows),
                is_eligible=None if mask.allowed is None else mask.to_dense(),
                excluded=Entries.from_csr(mask.excluded),
                min_scores=self.min_scores[block.rows],
            )
            result = kernel.rank_tile(
                get_list_inputs(block.group), users, k=self.k, keep_all_scores=self.callback is not None
            )
            self.store_result(block.rows, result.top_scores, result.top_lists)
            if self.callback is not None and isinstance(result.all_scores, np.ndarray):
                self.callback(block.rows, result.all_scores)

        block_size = get_host_block_size(len(self.layout.positions))
        parallel.map_in_threads(rank_block, _split_blocks(groups, block_size))

    def run_on_devices(self, groups: list[Block]) -> None:
        user_count, list_count = self.mask.excluded.shape
        keep_all_scores = self.callback is not None
        is_dense = keep_all_scores or self.scores.local is not None or self.mask.allowed is not None
        shape = _choose_block_shape(user_count, len(groups), list_count, is_dense=is_dense)
        padded_size = shape.block_size * jax.local_device_count()
        padded_k = min(arrays.round_up_to_bucket(self.k, 10), len(self.layout.lists))
        rank_tiles = make_sharded_kernel(kernel.rank_tiles, k=padded_k, keep_all_scores=keep_all_scores)

        layout = parallel.replicate_tree(self.layout, local=True)

        @functools.lru_cache(maxsize=parallel.MAX_THREAD_COUNT)
        def get_table(group: int) -> Array:
            return parallel.replicate_tree(self.gather_table(group), local=True)

        def rank_block(block: Block) -> None:
            lists = ListInputs(get_table(block.group), layout)
            users = self.make_padded_inputs(block.rows, padded_size, shape.tile_size)
            is_active = np.arange(0, padded_size, shape.tile_size) < len(block.rows)
            result: BlockResult = rank_tiles(lists, (users, is_active))
            if self.callback is not None and isinstance(result.all_scores, jax.Array):
                self.callback(block.rows, DeviceScores(result.all_scores, len(block.rows)))
            self.store_result(block.rows, *jax.device_get((result.top_scores, result.top_lists)))

        parallel.map_in_threads(rank_block, _split_blocks(groups, padded_size))

    def make_padded_inputs(self, rows: np.ndarray, padded_size: int, tile_size: int) -> UserInputs:
        """Returns the inputs of `rows`, padded to `padded_size` users."""
        scores = self.scores
        padded_rows = rows.take(np.arange(padded_size), mode="clip")
        local = _pad_rows(self.compute_local(rows), padded_size)
        if local is not None:
            check_finite(local)
        queries = scores.queries.take(padded_rows, axis=0)
        mask = self.mask.take_rows(rows)
        is_eligible = _pad_rows(None if mask.allowed is None else mask.to_dense(), padded_size)
        excluded = Entries.from_csr_padded(mask.excluded, padded_size // tile_size, tile_size)
        return UserInputs(queries, local, is_eligible, excluded, self.min_scores[padded_rows])


def _rank_all_lists(
    scores: Scores,
    mask: Mask,
    order: np.ndarray,
    k: int,
    min_scores: np.ndarray,
    callback: ScoreCallback | None = None,
) -> Ranking:
    user_count, list_count = mask.excluded.shape
    ranking = Ranking.make_empty(user_count, k)
    if not user_count:
        return ranking
    layout = ListLayout.from_order(order, mask.candidate_mask)
    job = _RankingJob(scores, mask, layout, callback, min_scores, ranking)
    groups = _group_rows(scores, user_count)
    cell_count = user_count * list_count // (1 if callback is None else EVALUATION_SIZE_FACTOR)
    if parallel.should_use_device(cell_count):
        job.run_on_devices(groups)
    else:
        job.run_on_host(groups)
    return ranking


def _rank_one_user(scores: Scores, mask: Mask, order: np.ndarray, k: int) -> Ranking:
    """Selects in list order. For one user, laying the lists out for the kernel costs more than ranking."""
    table = scores.table
    if scores.groups is not None and scores.table_rows is not None:
        table = table.take(scores.table_rows(int(scores.groups[0])), axis=0)
    values = np.asarray(arrays.compute_dot_products(scores.queries, table), np.float32)[0]
    if scores.local is not None:
        values += _to_host(scores.local(np.arange(1)))[0]
    check_finite(values)
    is_eligible = mask.to_dense()[0]
    values[~is_eligible] = -np.inf
    min_score = np.partition(values, -k)[-k] if k < len(values) else -np.inf
    is_finalist = (values >= min_score) & is_eligible
    finalists = order[is_finalist.take(order)]
    lists = finalists[np.argsort(-values[finalists], kind="stable")[:k]]
    ranking = Ranking.make_empty(1, k)
    ranking.lists[0, : len(lists)], ranking.scores[0, : len(lists)] = lists, values[lists]
    return ranking


def _should_prune(scores: Scores, mask: Mask, k: int) -> bool:
    """Returns whether to prune by norm. Pruning is host work, for which an accelerator would wait."""
    user_count, list_count = mask.excluded.shape
    if scores.local is not None or norm_pruning.count_bands(user_count, list_count, k) < 2:
        return False
    return not forking.is_usable(forking.JAX) or jax.default_backend() == "cpu"


def rank_top_k(
    scores: Scores, mask: Mask, order: np.ndarray, k: int, callback: ScoreCallback | None = None
) -> Ranking:
    """Returns each user's `k` highest-scoring lists among those that `mask` allows.

    A large job runs on this host's devices, unless the process was forked after JAX had started. The others
    run in NumPy.

    Args:
        scores: The scores of every user and list.
        mask: The eligible lists of every user.
        order: [lists] a permutation. An exact tie goes to the list that comes first in it.
        k: The number of results for each user.
        callback: Receives every block of masked scores.
    """
    scores = scores._replace(queries=_to_host(scores.queries), table=_to_host(scores.table))
    if len(scores.queries) == 1 and callback is None:
        return _rank_one_user(scores, mask, order, k)
    check_finite(scores.queries)  # The host kernel checks each score, but devices and pruning do not.
    check_finite(scores.table)
    if callback is None and _should_prune(scores, mask, k):
        return norm_pruning.rank_in_bands(_rank_all_lists, scores, mask, order, k)
    min_scores = np.full(mask.excluded.shape[0], -np.inf, np.float32)
    return _rank_all_lists(scores, mask, order, k, min_scores, callback)
