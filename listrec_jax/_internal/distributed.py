"""Coordination between the processes of a multi-host run, and the limits of a forked process."""

import os
import signal
import sys
import threading

import jax
import numpy as np
from jax._src import xla_bridge
from jax.experimental import multihost_utils

from listrec_jax.errors import ListrecError

# The ids of the processes that forked after JAX, or Orbax's TensorStore, had started its threads.
_forks_with_running_backend: set[int] = set()


def _record_fork() -> None:
    if xla_bridge.backends_are_initialized() or "tensorstore" in sys.modules:
        _forks_with_running_backend.add(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_fork)


def check_jax_usable() -> None:
    """Raises `ListrecError` in a process forked after JAX or TensorStore started, which cannot use them."""
    if _forks_with_running_backend - {os.getpid()}:
        raise ListrecError(
            "cannot train in a process that was forked after JAX or Orbax had started; "
            'start the process with multiprocessing.get_context("spawn")'
        )


def connect_hosts(coordinator: str, count: int, index: int, *, timeout: int) -> None:
    """Joins process `index` of `count`. Without `coordinator`, JAX queries Slurm or the TPU runtime."""
    if jax.distributed.is_initialized():
        return
    if xla_bridge.backends_are_initialized():
        raise ListrecError("hosts.enabled requires a process that has not run any JAX computation yet")
    # SIGTERM must end the process at once. JAX's preemption service would consume the signal, and a Python
    # handler cannot run while a collective operation waits for another host.
    jax.config.update("jax_enable_preemption_service", False)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not coordinator:
        jax.distributed.initialize(heartbeat_timeout_seconds=timeout, shutdown_timeout_seconds=timeout)
        return
    jax.distributed.initialize(
        coordinator_address=coordinator,
        coordinator_bind_address=coordinator,  # The default listens on every interface.
        num_processes=count,
        process_id=index,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
    )


def get_process_index() -> int:
    return jax.process_index()


def is_leader() -> bool:
    """Returns whether this process writes the results."""
    return get_process_index() == 0


def broadcast_from_leader(value: float) -> float:
    """Returns the leader's `value` on every host, so that all take the same branch."""
    if jax.process_count() == 1:
        return value
    return float(multihost_utils.broadcast_one_to_all(np.float32(value)))


def wait_for_hosts() -> None:
    """Blocks until every host has called this function."""
    broadcast_from_leader(0)
