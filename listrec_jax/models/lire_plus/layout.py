"""The static shapes of a Lire+ training step, which follow the size of the data."""

import dataclasses
import math

import numpy as np

from listrec_jax._internal import arrays
from listrec_jax.models.lire_plus.config import LirePlusConfig

MIN_DERIVED_BATCH_SIZE = 256
MAX_DERIVED_STEPS_PER_EPOCH = 256
MIN_GROUP_SIZE, MAX_GROUP_SIZE = 16, 256
MAX_TARGET_FRACTION = 7 / 8  # Of a group's candidates. The others are sampled uniformly.
MIN_FULL_SOFTMAX_SIZE = 2048


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """A batch consists of groups of users. Each group has its own softmax candidates."""

    group_count: int
    group_size: int
    candidate_count: int
    target_capacity: int  # The maximum number of targets in one group.
    cold_count: int  # The first candidates of each group, which are scored as lists without followers.

    @property
    def batch_size(self) -> int:
        return self.group_count * self.group_size


def derive_batch_size(user_count: int) -> int:
    """Returns the default batch size for `user_count` users who follow a list.

    >>> derive_batch_size(3_000), derive_batch_size(100_000), derive_batch_size(1_000_000)
    (256, 512, 4096)
    """
    return arrays.round_up_to_bucket(user_count // MAX_DERIVED_STEPS_PER_EPOCH, MIN_DERIVED_BATCH_SIZE)


def derive_layout(config: LirePlusConfig, follow_counts: np.ndarray, list_count: int) -> BatchLayout:
    """Returns the layout for users with `follow_counts`, all of which are positive."""
    user_count = len(follow_counts)
    batch_size = min(
        config.batch_size or derive_batch_size(user_count), arrays.round_up_to_bucket(user_count)
    )
    candidate_count = min(config.candidates, list_count)
    # A full softmax has no limit on its targets, but their array needs a size.
    target_capacity = int(
        MAX_TARGET_FRACTION * min(config.candidates, max(list_count, MIN_FULL_SOFTMAX_SIZE))
    )

    # A group is as large as its expected targets allow. Clipping keeps outliers from deciding that.
    targets_per_user = np.clip(config.hide * follow_counts, 1, MAX_GROUP_SIZE).mean()
    group_size = MAX_GROUP_SIZE
    while group_size > MIN_GROUP_SIZE and group_size * targets_per_user > target_capacity:
        group_size //= 2
    group_count = math.ceil(batch_size / min(group_size, target_capacity))
    return BatchLayout(
        group_count=group_count,
        group_size=math.ceil(batch_size / group_count),
        candidate_count=candidate_count,
        target_capacity=target_capacity,
        cold_count=math.ceil(config.hide_lists * candidate_count),
    )
