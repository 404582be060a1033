"""Compares a candidate's data with the live model's. A run's own metrics cannot show a corrupt table."""

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.experiments.gate.check import Check
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.finished_run import FinishedRun, RatingHoldout

RANGE_MARGIN = 0.5  # How far a rating may lie outside the live model's range, as a fraction of that range.


def count_entities(artifact: ModelArtifact, is_ignored: np.ndarray) -> dict[str, int]:
    """Returns the sizes that a truncated table reduces. `is_ignored` [lists] are not counted."""
    catalog, data = artifact.catalog, artifact.data
    is_recommendable = catalog.recommendable & ~is_ignored & (data.list_lengths > 0)
    task = catalog.task
    counts = {
        f"recommendable {task.target}s": int(is_recommendable.sum()),
        f"{task.query}s": len(catalog.users),
        f"{task.pair_table} rows": data.follows.nnz + artifact.unseen_lists.nnz,
    }
    counts["friends rows"] = int(np.sum(catalog.profiles.count_values("friends")))
    counts["values of user attributes"] = int(np.sum(catalog.profiles.count_values("attributes")))
    if task.query == "list":
        return counts
    item_feature_count = len(catalog.lists) if task.target == "item" else 0  # Each item is its own feature.
    return counts | {
        f"{task.feature}s": len(catalog.items) - item_feature_count,
        "list_items rows": data.item_positions.nnz - item_feature_count,
        f"{task.feature_table} rows": data.consumed.nnz + artifact.unseen_items.nnz,
    }


def check_shrinkage(counts: dict[str, int], live_counts: dict[str, int], max_shrinkage: float) -> Check:
    """Fails if one of `counts` is below the live model's by more than the fraction `max_shrinkage`."""

    def describe_change(name: str) -> str:
        return f"{name} {live_counts[name]:,} -> {counts[name]:,}"

    shrunken_names = [name for name in counts if counts[name] < (1 - max_shrinkage) * live_counts[name]]
    if not shrunken_names:
        return Check("catalog size", "passed", describe_change(next(iter(counts))))
    changes = ", ".join(map(describe_change, shrunken_names))
    return Check(
        "catalog size", "failed", f"{changes}: a loss of more than max_shrinkage ({max_shrinkage:g})"
    )


def check_changes(candidate: ModelArtifact, live: MatchedRun, max_change: float) -> Check:
    """Fails if a table has lost or changed more than the fraction `max_change` of the live model's rows."""
    artifact, mapping, task = live.run.artifact, live.mapping, candidate.catalog.task
    live_follows, follows = (run.data.follows + run.unseen_lists for run in (artifact, candidate))
    kept_follows = mapping.map_follows(live_follows).multiply(follows)
    counts = {task.pair_table: (kept_follows.nnz - _count_changed_ratings(candidate, live), live_follows.nnz)}
    if task.query == "user":
        live_consumed, consumed = (run.data.consumed + run.unseen_items for run in (artifact, candidate))
        counts[task.feature_table] = (
            mapping.map_consumed(live_consumed).multiply(consumed).nnz,
            live_consumed.nnz,
        )
        live_items = artifact.data.list_items
        if task.target == "item":  # The first features are the items themselves.
            live_items = csr.filter_entries(live_items, live_items.indices >= artifact.data.list_count)
        counts["list_items"] = (
            mapping.map_list_items(live_items).multiply(candidate.data.list_items).nnz,
            live_items.nnz,
        )
    live_friends, friends = (run.catalog.profiles.friends for run in (artifact, candidate))
    if live_friends is not None and friends is not None:
        counts["friends"] = (
            live.people.map_columns(live.people.map_rows(live_friends)).multiply(friends).nnz,
            live_friends.nnz,
        )
    fractions = {table: 1 - kept_count / count for table, (kept_count, count) in counts.items() if count}
    details = "gone or changed: " + ", ".join(
        f"{fraction:.1%} of {table}" for table, fraction in fractions.items()
    )
    if max(fractions.values(), default=0) > max_change:
        return Check("live data", "failed", f"{details}; max_change is {max_change:g}")
    return Check("live data", "passed", details)


def _count_changed_ratings(candidate: ModelArtifact, live: MatchedRun) -> int:
    """Counts the pairs that both runs were trained on, with different ratings, or with a click reversed."""
    task = candidate.catalog.task
    if not task.prediction:
        return 0
    live_ratings, ratings = live.mapping.map_follows(_get_ratings(live.run.artifact)), _get_ratings(candidate)
    live_counts, counts = csr.to_binary(live_ratings), csr.to_binary(ratings)
    cells = live_counts.multiply(counts).nonzero()
    if not len(cells[0]):
        return 0
    changes = ratings[cells] - live_ratings[cells]  # Indexing adds up the entries of a repeated pair.
    if task.repeats_pairs:  # New or expired impressions explain a change of up to their number.
        return int(np.count_nonzero(abs(changes) > abs(counts[cells] - live_counts[cells])))
    return int(np.count_nonzero(~np.isclose(live_ratings[cells], ratings[cells])))


def check_rating_range(candidate: FinishedRun, live: FinishedRun) -> Check:
    (low, high), (live_low, live_high) = _get_rating_range(candidate), _get_rating_range(live)
    margin = RANGE_MARGIN * (live_high - live_low)
    is_inside = live_low - margin <= low and high <= live_high + margin
    details = f"from {low:g} to {high:g}, and {live_low:g} to {live_high:g} in the live model"
    return Check("rating range", "passed" if is_inside else "failed", details)


def _get_rating_range(run: FinishedRun) -> tuple[float, float]:
    ratings = _get_ratings(run.artifact).data
    if isinstance(run.record.holdout, RatingHoldout):
        ratings = np.concatenate([ratings, run.record.holdout.ratings])
    return float(ratings.min()), float(ratings.max())


def _get_ratings(artifact: ModelArtifact) -> csr_array:
    assert artifact.data.follow_values is not None
    return artifact.data.follow_values
