"""Measures whether people consume a list's items after they follow it (chapter 6 of the thesis)."""

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.data import time_cut
from listrec_jax.data.dataset import Dataset, Pairs
from listrec_jax.data.timestamps import MIN_EPOCH_SECONDS
from listrec_jax.evaluation.significance import CONFIDENCE_LEVEL, estimate_mean
from listrec_jax.reporting.tables import CaptionedTable, format_interval

SECONDS_PER_DAY = 86_400
MAX_PERIOD = 30 * SECONDS_PER_DAY
PERIOD_FRACTION = 0.1  # Of the time that user_items spans, if that is shorter.
MAX_FOLLOW_COUNT = 20_000
MIN_USER_COUNT = 20
_BLOCK_SIZE = 1024


def summarize_after_follow(dataset: Dataset) -> CaptionedTable | None:
    """Returns the section of the report, or None without enough timestamps in user_lists and user_items.

    The control of a follow is the user of another random follow, who does not follow that list.
    """
    follows, consumed, owners = dataset.follows, dataset.consumed, dataset.catalog.owners
    if follows.times is None or consumed.times is None or not time_cut.has_time_order(consumed):
        return None
    first, last = consumed.times.min(), consumed.times.max()
    period = min(MAX_PERIOD, PERIOD_FRACTION * (last - first))
    is_observed = (follows.times >= first + period) & (follows.times <= last - period)
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(is_observed & (owners[follows.targets] != follows.users)))
    if not len(rows):
        return None
    followers = follows.select_rows(rows[:MAX_FOLLOW_COUNT])
    controls = followers._replace(users=rng.choice(follows.users, len(followers.users)))
    is_usable = follows.to_csr(dataset.catalog.owned.shape)[controls.users, controls.targets] == 0
    is_usable &= owners[controls.targets] != controls.users
    followers, controls = followers.select_rows(is_usable), controls.select_rows(is_usable)
    _, user_rows, follow_counts = np.unique(followers.users, return_inverse=True, return_counts=True)
    if len(follow_counts) < MIN_USER_COUNT:
        return None

    counts = np.stack([_count_consumed(dataset, pairs, period) for pairs in (followers, controls)])
    changes = counts[:, 1] - counts[:, 0]
    differences = changes[0] - changes[1]
    # One user's follows are not independent, so the variance is that of each user's sum.
    residuals = np.bincount(user_rows, differences - differences.mean()) / follow_counts.mean()
    effect = estimate_mean(differences.mean() + residuals)
    answer = (
        "Yes"
        if effect.low > 0
        else "No, less than before"
        if effect.high < 0
        else "There is no evidence of it"
    )
    length = (
        f"{period / SECONDS_PER_DAY:.3g} days" if first >= MIN_EPOCH_SECONDS else f"{period:.3g} time units"
    )
    caption = (
        f"{answer}. The table has the mean number of a list's items that were consumed in the {length} "
        f"before and after {len(differences):,} follows. The change for followers, less that for others, is "
        f"{effect.mean:+.4f}, with a {CONFIDENCE_LEVEL:.0%} confidence interval of "
        f"{format_interval(effect.low, effect.high)}. A new interest can cause both a follow and "
        "consumption, so this is not proof of a cause."
    )
    table = pd.DataFrame(counts.mean(axis=2), columns=["before", "after"])
    table.insert(0, "users", ["who followed the list", "who did not"])
    return CaptionedTable("Do people consume a list's items after following it?", caption, table)


def _count_consumed(dataset: Dataset, events: Pairs, period: float) -> np.ndarray:
    """Returns [2, events]: the list's items that the user consumed in the period before, and after."""
    consumed, list_items = dataset.consumed, csr.to_binary(dataset.item_positions)
    assert consumed.times is not None and events.times is not None
    shape = len(dataset.catalog.users), list_items.shape[1]
    row_numbers = consumed.to_csr(shape, np.arange(1.0, len(consumed.users) + 1))
    counts = np.zeros((2, len(events.users)))
    for start in range(0, len(events.users), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        shared = row_numbers[events.users[block]].multiply(list_items[events.targets[block]])
        event_rows = start + csr.get_entry_rows(shared)
        delays = consumed.times[shared.data.astype(int) - 1] - events.times[event_rows]
        is_counted = (delays != 0) & (np.abs(delays) <= period)
        np.add.at(counts, ((delays > 0).astype(int), event_rows), is_counted)
    return counts
