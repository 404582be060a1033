"""Tracks which libraries had started their threads before this process was forked. It cannot use those."""

import os
import sys

from jax._src import xla_bridge  # No public function reports this without starting the backends.

from listrec_jax.errors import ListrecError

JAX, TENSORSTORE, OBSTORE = "JAX", "Orbax's TensorStore", "the client of buckets"
_started_libraries: set[str] = set()  # As of the latest fork.
_unusable_libraries: set[str] = set()


def has_jax_started() -> bool:
    return xla_bridge.backends_are_initialized()


def is_usable(library: str) -> bool:
    """Returns False if a call of `library` would hang or abort."""
    return library not in _unusable_libraries


def check_usable(action: str, *libraries: str) -> None:
    """Raises `ListrecError` if one of `libraries`, which `action` needs, is not usable."""
    for library in libraries:
        if not is_usable(library):
            raise ListrecError(
                f"cannot {action} in a process that was forked after {library} had started; fork "
                f"{'before' if library == OBSTORE else 'directly after'} `load`, "
                'or start the process with multiprocessing.get_context("spawn")'
            )


def _record_started_libraries() -> None:
    has_started = {
        JAX: has_jax_started(),
        TENSORSTORE: "tensorstore" in sys.modules,
        OBSTORE: "obstore" in sys.modules,
    }
    _started_libraries.update(library for library in has_started if has_started[library])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_record_started_libraries,
        after_in_child=lambda: _unusable_libraries.update(_started_libraries),
    )
