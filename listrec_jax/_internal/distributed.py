"""Coordination between the processes of a multi-host run."""

import signal
import threading

import jax
import numpy as np
from jax.experimental import multihost_utils

from listrec_jax._internal import forking
from listrec_jax.errors import ListrecError


def connect_hosts(coordinator: str, count: int, index: int, *, timeout: int) -> None:
    """Joins process `index` of `count`. Without `coordinator`, JAX queries Slurm or the TPU runtime."""
    if jax.distributed.is_initialized():
        return
    if forking.has_jax_started():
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
