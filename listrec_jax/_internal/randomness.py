"""Random numbers derived from a JAX key, without the compilation cost of JAX's default generator."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from listrec_jax.types import Key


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


def sample_random_bits(key: Key, shape: tuple[int, ...], stream: jax.Array | int = 0) -> jax.Array:
    """Returns uint32 values from XLA's own generator. The streams of one key are independent."""
    state = jnp.resize(get_key_data(key) + jnp.uint32(stream), (4,))
    # XLA's generator has one state, so JAX's own rule for `vmap` would use only the first key.
    sample_bits = sequential_vmap(
        lambda state: jax.random.bits(jax.random.wrap_key_data(state, impl="rbg"), shape, jnp.uint32)
    )
    return sample_bits(state)
