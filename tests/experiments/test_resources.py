"""The memory limit and CPU quota of a container, and the size limits of models."""

import math

import psutil
import pytest
import support

import listrec_jax as listrec
from listrec_jax._internal import resources
from listrec_jax.errors import UnsupportedError

CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/memory.max": "1048576\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/job/cpu.max": "150000 100000\n",
}
# Docker mounts the container's own group at the root of each hierarchy.
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1048576\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
UNLIMITED_CGROUP_V1 = CGROUP_V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
}
NO_LIMITS = psutil.virtual_memory().total, math.inf


@pytest.mark.parametrize(
    ("contents", "expected"),
    [(CGROUP_V2, (2**20, 1.5)), (CGROUP_V1, (2**20, 1.5)), (UNLIMITED_CGROUP_V1, NO_LIMITS), ({}, NO_LIMITS)],
)
def test_control_group_limits_are_read(tmp_path, contents, expected):
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (resources.read_memory_limit(tmp_path), resources.read_cpu_quota(tmp_path)) == expected


def test_cpu_count_respects_the_quota(monkeypatch):
    monkeypatch.setattr(resources, "read_cpu_quota", lambda: 0.5)
    assert resources.get_cpu_count() == 1


@pytest.mark.parametrize(
    ("config_name", "limit", "message"),
    [
        ("lme", "lme.MAX_LISTED_ITEM_COUNT", "limited to 10 distinct items in lists"),
        ("multicbr", "baselines.multicbr.model.MAX_EPOCH_EDGE_COUNT", "increase model.batch_size"),
        ("user_knn", "baselines.neighbors.MAX_COMPARISON_COUNT", "request fewer users"),
        ("list_knn", "baselines.neighbors.MAX_COMPARISON_COUNT", "limited to 10 comparisons"),
    ],
)
def test_superlinear_model_refuses_data_beyond_its_limit(monkeypatch, tmp_path, config_name, limit, message):
    monkeypatch.setattr(f"listrec_jax.models.{limit}", 10)
    with pytest.raises(UnsupportedError, match=message):
        listrec.train(config_name, support.make_small_dataset(), workdir=tmp_path)
