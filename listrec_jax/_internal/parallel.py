"""Parallel maps: data-parallel steps over all hosts, row maps over local devices, and thread pools."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from listrec_jax._internal import forking
from listrec_jax._internal.resources import get_cpu_count
from listrec_jax.types import Array, PyTree

AXIS_NAME = "devices"
MIN_DEVICE_CELLS = 2**18  # NumPy finishes a smaller job in less time than a device dispatch takes.
MAX_THREAD_COUNT = 4
ROW_BLOCK_SIZE = 2048  # Fixed, so that results do not depend on the number of cores.


@functools.cache
def _get_mesh(local: bool) -> Mesh:
    return Mesh(np.array(jax.local_devices() if local else jax.devices()), (AXIS_NAME,))


@functools.cache
def get_row_sharding() -> NamedSharding:
    """Returns the sharding that divides the first axis among this host's devices."""
    return NamedSharding(_get_mesh(True), PartitionSpec(AXIS_NAME))


def shard_rows[T](tree: T) -> T:
    """Returns `tree` with the first axis of each array divided among this host's devices."""
    return jax.device_put(tree, get_row_sharding())


def replicate_tree[T](tree: T, *, local: bool = False) -> T:
    """Returns `tree` replicated on every device, or with `local` on every device of this host."""
    mesh = _get_mesh(local)
    sharding = NamedSharding(mesh, PartitionSpec())

    def replicate_array(array: Array) -> jax.Array:
        if isinstance(array, jax.Array) and array.sharding == sharding:
            return array
        source = array.addressable_data(0) if isinstance(array, jax.Array) else np.asarray(array)
        replicas = [jax.device_put(source, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(source.shape, sharding, replicas)

    return jax.tree.map(replicate_array, tree)


def copy_to_host[T](tree: T) -> T:
    """Returns `tree` with a NumPy copy in place of each device array. NumPy cannot hold a typed key."""

    def copy_array(leaf: object) -> object:
        if not isinstance(leaf, jax.Array) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return np.array(jax.device_get(leaf.addressable_data(0)))

    return jax.tree.map(copy_array, tree)


def make_data_parallel_step[T](step: Callable[..., T]) -> Callable[..., T]:
    """Returns a function that runs `step(state, shared, sharded)` on every device of every host.

    `state` and `shared` are replicated, and the rows of the host arrays in `sharded` are divided
    among the devices. Every device must return the same value. All transfers are explicit.
    """
    mapped_step = jax.pmap(
        lambda state, shared, sharded, _: step(state, shared, sharded),
        AXIS_NAME,
        in_axes=(None, None, 0, 0),
        out_axes=None,
    )

    def select_host_rows(array: np.ndarray) -> np.ndarray:
        shape = jax.process_count(), jax.local_device_count(), -1, *array.shape[1:]
        return array.reshape(shape)[jax.process_index()]

    def run_step(state: PyTree, shared: PyTree, sharded: PyTree = ()) -> T:
        placeholder = np.zeros(jax.device_count(), np.int32)  # pmap requires one mapped argument.
        # Under JAX_ENABLE_X64, a 32-bit state still gets 32-bit steps. Their hashes rely on that width.
        has_doubles = any(np.ndim(leaf) and leaf.dtype == np.float64 for leaf in jax.tree.leaves(state))
        with jax.enable_x64(jax.config.jax_enable_x64 and has_doubles):
            return mapped_step(
                *replicate_tree((state, shared)),
                *shard_rows(jax.tree.map(select_host_rows, (sharded, placeholder))),
            )

    return run_step


def get_local_shard(batch: jax.Array) -> jax.Array:
    """Inside a data-parallel step, returns this device's rows of a replicated `batch`."""
    if jax.device_count() == 1:
        return batch
    shard_size = len(batch) // jax.device_count()
    return lax.dynamic_slice_in_dim(batch, lax.axis_index(AXIS_NAME) * shard_size, shard_size)


def gather_across_devices[T](tree: T) -> T:
    """Inside a data-parallel step, returns the rows of every device in batch order."""
    return tree if jax.device_count() == 1 else lax.all_gather(tree, AXIS_NAME, tiled=True)


def sum_across_devices[T](tree: T) -> T:
    """Inside a data-parallel step, returns the sum over devices."""
    return tree if jax.device_count() == 1 else lax.psum(tree, AXIS_NAME)


def should_use_device(cell_count: int) -> bool:
    """Returns whether a job over `cell_count` array elements should run in JAX instead of NumPy."""
    return cell_count > MIN_DEVICE_CELLS and forking.is_usable(forking.JAX)


@functools.cache
def _make_row_map[T](kernel: Callable[..., T], options: tuple[tuple[str, Hashable], ...]) -> Callable[..., T]:
    bound_kernel = functools.partial(kernel, **dict(options))
    return jax.pmap(bound_kernel, AXIS_NAME, in_axes=(None, 0), devices=jax.local_devices())


def map_rows[T](
    kernel: Callable[..., T], shared: PyTree, rows: PyTree, *, block_size: int, **options: Hashable
) -> T:
    """Runs `kernel(shared, rows, **options)` on this host's devices, `block_size` rows per device and call.

    The rows must be independent. Every call has the same shape, so `kernel` compiles once. Returns NumPy
    arrays.
    """
    mapped_kernel = _make_row_map(kernel, tuple(options.items()))
    device_count = jax.local_device_count()
    row_count = len(jax.tree.leaves(rows)[0])
    stride = block_size * device_count

    def slice_block(array: np.ndarray, start: int) -> np.ndarray:
        block = array[start : start + stride]
        if len(block) < stride:
            padding = np.zeros((stride - len(block), *block.shape[1:]), block.dtype)
            block = np.concatenate([block, padding])
        return block.reshape(device_count, block_size, *block.shape[1:])

    def concatenate_blocks(*blocks: jax.Array) -> np.ndarray:
        host_blocks = [jax.device_get(block).reshape(stride, *block.shape[2:]) for block in blocks]
        return (host_blocks[0] if len(blocks) == 1 else np.concatenate(host_blocks))[:row_count]

    results = [
        mapped_kernel(shared, shard_rows(jax.tree.map(functools.partial(slice_block, start=start), rows)))
        for start in range(0, row_count, stride)
    ]
    return jax.tree.map(concatenate_blocks, *results)


def map_padded_blocks(function: Callable[[PyTree], Array], rows: PyTree, block_size: int) -> np.ndarray:
    """Maps a jitted `function` over blocks of the host arrays `rows`, with two shapes: 1 and `block_size`."""
    row_count = len(jax.tree.leaves(rows)[0])
    block_size = 1 if row_count == 1 else block_size
    results = []
    with jax.transfer_guard("allow"):
        for start in range(0, row_count, block_size):
            indices = np.arange(start, start + block_size).clip(max=row_count - 1)
            results.append(np.asarray(function(jax.tree.map(operator.itemgetter(indices), rows))))
    return np.concatenate(results)[:row_count]


def map_in_threads[Job, Result](function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Maps `function` over `jobs` in a thread pool, which overlaps host work with device work."""
    jobs = list(jobs)
    if len(jobs) < 2:
        return [function(job) for job in jobs]
    with ThreadPoolExecutor(min(get_cpu_count(), MAX_THREAD_COUNT)) as pool:
        return list(pool.map(function, jobs))


def map_row_blocks[Result](function: Callable[[slice], Result], row_count: int) -> list[Result]:
    """Returns `function(block)` for consecutive blocks of rows, computed on every core."""
    blocks = [slice(start, start + ROW_BLOCK_SIZE) for start in range(0, row_count, ROW_BLOCK_SIZE)]
    if len(blocks) == 1:
        return [function(blocks[0])]
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(function, blocks))


def compute_row_blocks(
    function: Callable[[slice], np.ndarray], shape: tuple[int, int], dtype: type = np.float32
) -> np.ndarray:
    """Returns the array whose rows `block` are `function(block)`, computed on every core."""
    result: np.ndarray = np.empty(shape, dtype)
    map_row_blocks(lambda block: result.__setitem__(block, function(block)), shape[0])
    return result
