"""Random numbers derived from a JAX key, without the compilation cost of JAX's default generator."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from listrec_jax._internal.hashing import derive_seeds
from listrec_jax.types import Key

_SECOND_SEED_COUNTER = 2**31 - 1


def get_key_data(key: Key) -> jax.Array:
    """Returns the uint32 words of a typed or raw `key`."""
    return jax.random.key_data(key) if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else key


def make_host_rng(key: Key) -> np.random.Generator:
    """Returns a NumPy generator seeded with `key`. Its output does not depend on the device."""
    return np.random.default_rng(jax.device_get(get_key_data(key)))


def derive_seed(key: Key) -> int:
    """Returns a non-negative 31-bit seed, for libraries that take an integer."""
    return int(jax.device_get(get_key_data(key))[-1]) % 2**31


def split_key(key: Key, count: int) -> list[jax.Array]:
    """Returns `count` raw keys. Unlike `jax.random.split`, it runs on the host and compiles nothing."""
    return list(make_host_rng(key).integers(2**32, size=(count, 2), dtype=np.uint32))


def derive_device_seed(key: Key) -> jax.Array:
    """Returns a uint32 seed for the functions of `hashing`."""
    return functools.reduce(derive_seeds, get_key_data(key), jnp.uint32(0))


def sample_random_bits(key: Key, shape: tuple[int, ...], stream: jax.Array | int = 0) -> jax.Array:
    """Returns uint32 values. The streams of one key are independent."""
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    first_seed = derive_seeds(derive_device_seed(key), stream)
    # With one round of hashing, every stream would be a window of the same sequence.
    return derive_seeds(derive_seeds(first_seed, counters), derive_seeds(first_seed, _SECOND_SEED_COUNTER))
