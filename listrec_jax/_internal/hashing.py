"""Counter-based random numbers: each value is a hash of a uint32 seed and a counter.

A value does not depend on the shape of its array or on the device that computes it, and these functions
compile many times faster than those of `jax.random`. Seeds and counters broadcast against each other.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from listrec_jax._internal.arrays import gather_rows
from listrec_jax.types import Array

_COMPOSITES = np.outer(np.arange(2, 46), np.arange(2, 1024))
_PRIME_STRIDES = np.setdiff1d(np.arange(2, 2048), _COMPOSITES).astype(np.int32)[-256:]


def derive_seeds(seed: Array, counter: Array | int) -> jax.Array:
    """Returns uint32 hashes, which can serve as further seeds. The mixer is Wellons's lowbias32."""
    bits = seed + (jnp.uint32(counter) + 1) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return jnp.bitwise_xor(bits, bits >> 16)


def sample_uniform(seed: Array, counter: Array | int) -> jax.Array:
    """Returns floats in [0, 1)."""
    return (derive_seeds(seed, counter) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def sample_below(seed: Array, counter: Array | int, bound: Array | int) -> jax.Array:
    """Returns integers in [0, `bound`), or 0 where `bound` is 0."""
    return lax.rem((derive_seeds(seed, counter) >> 1).astype(jnp.int32), jnp.maximum(bound, 1))


class Permutation(NamedTuple):
    """The bijection i → (stride · i + shift) mod size, which needs no sort and no table."""

    size: jax.Array
    stride: jax.Array
    shift: jax.Array

    @classmethod
    def from_seed(cls, seed: Array, size: Array | int) -> Self:
        """Returns one permutation of [0, `size`) for each seed. A size of 0 is treated as 1."""
        size = jnp.broadcast_to(jnp.maximum(size, 1), seed.shape)
        prime = gather_rows(jnp.asarray(_PRIME_STRIDES), sample_below(seed, 0, len(_PRIME_STRIDES)))
        stride = jnp.where(lax.rem(size, prime) == 0, 1, prime)
        return cls(size, stride, sample_below(seed, 1, size))

    def map_indices(self, indices: jax.Array) -> jax.Array:
        """Returns the images of `indices`, which are taken modulo `size`."""
        # `stride · indices` may overflow int32. Subtracting a nearby multiple of `size` cancels the overflow.
        quotient = (indices.astype(jnp.float32) * self.stride / self.size).astype(jnp.int32)
        return lax.rem(self.stride * indices - (quotient - 1) * self.size + self.shift, self.size)
