"""Detects diverged training."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import issparse

from listrec_jax._internal.arrays import is_cpu_backend
from listrec_jax.errors import ListrecError
from listrec_jax.types import PyTree

MAX_PARAMETER_MAGNITUDE = 1e3


@jax.jit
def _compute_device_magnitude(array: jax.Array) -> jax.Array:
    # XLA's maximum does not propagate NaN on every backend.
    return jnp.where(jnp.isnan(array), jnp.inf, jnp.abs(array)).max(initial=0)


def _compute_magnitude(leaf: PyTree) -> float:
    """Returns the largest absolute value of a floating-point leaf, and 0 for any other leaf."""
    if not isinstance(leaf, jax.Array):
        leaf = leaf.data if issparse(leaf) else np.asarray(leaf)
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return 0.0
    if isinstance(leaf, jax.Array):
        # NumPy reads a CPU device's buffer in place, which saves a compilation.
        replica = leaf.addressable_data(0)
        leaf = jax.device_get(replica if is_cpu_backend() else _compute_device_magnitude(replica))
    return float(np.maximum(leaf.max(initial=0), -leaf.min(initial=0)))


def check_parameter_bounds(params: PyTree, *, limit: float = MAX_PARAMETER_MAGNITUDE) -> None:
    """Raises `ListrecError` if a floating-point leaf of `params` is not finite or reaches ±`limit`.

    Parameters can grow without bound while the loss stays finite, so the loss is no test of divergence.
    """
    for path, leaf in jax.tree.leaves_with_path(params):
        if (magnitude := _compute_magnitude(leaf)) < limit:
            continue
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "params"
        cause = f"exceeds {limit:g}" if np.isfinite(magnitude) else "is not finite"
        raise ListrecError(
            f"training diverged: max(abs({name})) = {magnitude:.2g} {cause}; reduce model.step_size"
        )
