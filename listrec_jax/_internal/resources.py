"""Memory, CPU and index limits, checked before a job starts."""

import functools
import math
import os
from pathlib import Path

import psutil

from listrec_jax.errors import UnsupportedError

MAX_INDEX = 2**31 - 1


def read_memory_limit(root: Path = Path("/")) -> int:
    """Returns the physical memory in bytes, or the limit of this process's control group if that is lower."""
    limits = [psutil.virtual_memory().total]
    for directory in _list_cgroup_directories(root, "memory"):
        limits += _read_limits(directory / "memory.max") or _read_limits(directory / "memory.limit_in_bytes")
    return min(limits)


@functools.cache
def read_cpu_quota(root: Path = Path("/")) -> float:
    """Returns the CPU quota of this process's control group, in cores, or infinity if it has none."""
    quotas = [math.inf]
    for directory in _list_cgroup_directories(root, "cpu"):
        match _read_limits(
            directory / "cpu.max", directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us"
        ):
            case [quota, period]:
                quotas.append(quota / period)
    return min(quotas)


def _list_cgroup_directories(root: Path, controller: str) -> list[Path]:
    """Returns this process's version 1 and 2 control groups and their ancestors, whose limits all apply."""
    directories = []
    for line in _read_optional_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = root / "sys/fs/cgroup" / (controller if controllers else "")
            group_path = Path(group.lstrip("/"))
            directories += [mount_point / ancestor for ancestor in (group_path, *group_path.parents)]
    return directories


def _read_limits(*paths: Path) -> list[int]:
    """Returns the numbers in the files. It skips "max" and -1, which mean that there is no limit."""
    return [int(word) for path in paths for word in _read_optional_text(path).split() if word.isdecimal()]


def _read_optional_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


MEMORY_LIMIT = read_memory_limit()


def get_cpu_count() -> int:
    """Returns the number of cores that this process may use, given its affinity and its CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(core_count, read_cpu_quota()))


def check_memory(byte_count: float, job: str) -> None:
    """Raises `UnsupportedError` if `job` needs more than the memory limit."""
    if byte_count > MEMORY_LIMIT:
        raise UnsupportedError(
            f"{job} needs about {byte_count / 2**30:,.1f} GiB; the limit is {MEMORY_LIMIT / 2**30:,.1f} GiB"
        )


def check_size_limit(size: int, limit: int, model_name: str, unit: str, remedy: str = "") -> None:
    """Raises `UnsupportedError` if `size`, in which a model's time is more than linear, exceeds `limit`."""
    if size > limit:
        raise UnsupportedError(
            f"{model_name} is limited to {limit:,} {unit}, but this data has {size:,}; "
            + (remedy or "use a model whose time is linear in the data, such as lire_plus")
        )


def check_index_range(count: int, description: str) -> None:
    """Raises `UnsupportedError` if `count` exceeds int32, to which JAX silently truncates indices."""
    if count > MAX_INDEX:
        raise UnsupportedError(
            f"{count:,} {description} do not fit in 32-bit indices; the limit is {MAX_INDEX:,}"
        )
