"""Type aliases that several subpackages use."""

from typing import Any

import jax
import numpy as np

type Array = np.ndarray | jax.Array
"""A host or device array. Kernels that run in both NumPy and JAX take this type."""

type Key = jax.Array
"""A JAX random key, typed (`jax.random.key`) or raw (`jax.random.PRNGKey`)."""

type PyTree = Any
"""Arrays nested in containers that JAX can flatten. Python's type system cannot express this."""

type Scalar = float | Array
"""A Python number or an array of shape ()."""
