"""Times the coverage models: against a NumPy loop, at Ask Ubuntu's size, and with one very long list."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from timing import (
    parse_options,
    print_header,
    print_row,
    time_call,
    time_interleaved,
    track_peak_memory,
    train_one_round,
)

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.coverage.relevance import quantize_topics
from listrec_jax.data.interactions import compute_dcg_weights
from listrec_jax.models.coverage import CoverageParams

K = 10


def build_user_weights(rank_weights: csr_array, items: np.ndarray) -> np.ndarray:
    """Returns one user's weights [items, lists that contain any of them], directly from the CSR arrays."""
    starts = rank_weights.indptr[items]
    counts = rank_weights.indptr[items + 1] - starts
    entries = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    lists, columns = np.unique(rank_weights.indices[entries], return_inverse=True)
    weights = np.zeros((len(items), len(lists)), np.float32)
    weights[np.repeat(np.arange(len(items)), counts), columns] = rank_weights.data[entries]
    return weights


def run_numpy_loop(rank_weights: csr_array, consumed: csr_array) -> np.ndarray:
    """Returns each user's total MaxCredit gain. It has no mask, and stops when no list has a gain."""
    total_gains = np.zeros(consumed.shape[0])
    for user in range(consumed.shape[0]):
        credits = build_user_weights(rank_weights, csr.get_row(consumed, user)[0])
        for _ in range(K if credits.size else 0):
            gains = credits.sum(axis=0)
            best = gains.argmax()
            if gains[best] <= 0:
                break
            total_gains[user] += gains[best]
            covered = np.flatnonzero(credits[:, best])
            credits[covered] = np.maximum(credits[covered] - credits[covered, best, None], 0)
    return total_gains


def compare_with_numpy_loop(dataset: listrec.Dataset) -> None:
    artifact = train_one_round("max_credit", dataset)
    run = listrec.Recommender(artifact, Path())
    data = artifact.data
    positions = data.item_positions[data.tie_break_order]
    rank_weights = csr.with_values(positions, compute_dcg_weights(positions.data)).T.tocsr()
    recommend_all = functools.partial(run.recommend, all_users=True, k=K, include_seen=True)
    run_loop = functools.partial(run_numpy_loop, rank_weights, data.consumed)

    first_call_seconds = time_call(recommend_all)
    total_gains = recommend_all().query("source == 'model'").groupby("user_id").score.sum()
    expected_gains = pd.Series(run_loop(), run.users)[total_gains.index]
    equal_fraction = np.isclose(total_gains, expected_gains, atol=1e-3).mean()
    seconds, loop_seconds = time_interleaved(recommend_all, run_loop, repeats=3)
    print_header("users/s", "NumPy loop", "ratio", "first call, s", "same total gain")
    print_row(
        data.user_count / seconds,
        data.user_count / loop_seconds,
        loop_seconds / seconds,
        first_call_seconds,
        f"{equal_fraction:.1%}",
    )


def time_ask_ubuntu_size() -> None:
    """Each question has three tags. One tag and one user have 20,000 questions. Topic vectors are random."""
    rng = np.random.default_rng(0)
    question_count, tag_count, user_count, outlier_size = 167_765, 2408, 18_060, 20_000
    tag_weights = 1 / (np.arange(tag_count) + 6)
    tags = 1 + rng.choice(tag_count, 3 * question_count, p=tag_weights / tag_weights.sum())
    history_lengths = (8 * rng.pareto(1.6, user_count) + 3).astype(int).clip(max=5000)
    users = np.repeat(1 + np.arange(user_count), history_lengths)
    outlier_ids = np.zeros(outlier_size, int)
    outlier_items = np.arange(outlier_size)
    dataset = listrec.from_frames(
        list_items={
            "list_id": np.concatenate([tags, outlier_ids]),
            "item_id": np.concatenate([np.tile(np.arange(question_count), 3), outlier_items]),
        },
        user_items={
            "user_id": np.concatenate([users, outlier_ids]),
            "item_id": np.concatenate([rng.integers(question_count, size=len(users)), 5000 + outlier_items]),
        },
    )
    params = CoverageParams(quantize_topics(rng.dirichlet(np.full(80, 0.05), question_count)))
    print_header(str(dataset), "all users, s", "peak GiB")
    for name in ("ind_credit", "max_credit", "decay_credit"):
        run = listrec.Recommender(dataclasses.replace(train_one_round(name, dataset), state=params), Path())
        with track_peak_memory() as usage:
            run.recommend(all_users=True, k=K)
        print_row(name, usage["seconds"], usage["GiB"])


def time_long_list() -> None:
    """Without user_items, 2,000 users follow one list of 50,000 items and three of 1,000 lists of 20."""
    rng = np.random.default_rng(0)
    user_count, list_count, item_count = 2000, 1000, 50_000
    short_lists = np.repeat(1 + np.arange(list_count), 20)
    follows = rng.integers(1, list_count + 1, (user_count, 4))
    follows[:, 0] = 0
    dataset = listrec.from_frames(
        list_items={
            "list_id": np.concatenate([np.zeros(item_count, int), short_lists]),
            "item_id": np.concatenate(
                [np.arange(item_count), rng.integers(item_count, size=len(short_lists))]
            ),
        },
        user_lists={"user_id": np.repeat(np.arange(user_count), 4), "list_id": follows.ravel()},
    )
    run = listrec.Recommender(train_one_round("max_credit", dataset), Path())
    print_header("variety", "max_credit for the followers of a long list, s")
    for variety in (0.0, 0.5):
        print_row(variety, time_call(functools.partial(run.recommend, all_users=True, k=K, variety=variety)))


if __name__ == "__main__":
    options = parse_options(__doc__, parts=["peers", "size", "long_list"])
    if options.data and "peers" in options.parts:
        compare_with_numpy_loop(listrec.read(options.data / "youshu"))
    if "size" in options.parts:
        time_ask_ubuntu_size()
    if "long_list" in options.parts:
        time_long_list()
