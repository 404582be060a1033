"""The quality and the cost of events, duplicates, reasons and search.

python benchmarks/pages.py --data DATA [--parts search events reasons duplicates speed]
"""

import argparse
import collections
import concurrent.futures
import functools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import listrec_jax as listrec

QUIET = {"report.enabled": False, "refit": False, "eval.slices": False}
DISCOUNTS = 1 / np.log2(np.arange(2, 12))


def train_run(
    config: str, data: listrec.Dataset | Path, task: str = "recommend_lists"
) -> listrec.Recommender:
    return listrec.train(config, data, workdir=tempfile.mkdtemp(), settings=QUIET | {"task": task})


def measure_search(data: Path, fold: int) -> None:
    """Holds out the lists of an eighth of the owners. Fold 1 chose the constants, and fold 0 is the test."""
    tables = {
        name: pd.read_parquet(data / "lastfm" / f"{name}.parquet")
        for name in ("lists", "list_items", "items", "user_items")
    }
    lists, list_items = tables["lists"].astype({"list_id": str}), tables["list_items"].astype(str)
    owners = np.random.default_rng(0).permutation(lists.owner_id.unique())
    held_out = lists[lists.owner_id.isin(owners[fold::8])]
    hidden_titles = lists.assign(title=lists.title.mask(lists.list_id.isin(held_out.list_id), ""))
    run = train_run("glb", listrec.from_frames(**tables | {"lists": hidden_titles}))
    ndcgs = []
    for title, relevant in held_out.groupby("title").list_id:
        if len(relevant) >= 3:
            hits = run.search_lists(title, allow=held_out.list_id).list_id.isin(relevant).to_numpy()
            ndcgs.append(hits @ DISCOUNTS[: len(hits)] / DISCOUNTS[: len(relevant)].sum())
    print(f"search: NDCG@10 {np.mean(ndcgs):.3f} over {len(ndcgs)} titles")

    kept = {
        name: tables[name][~tables[name].list_id.astype(str).isin(held_out.list_id)]
        for name in ("lists", "list_items")
    }
    run = train_run("glb", listrec.from_frames(**kept, items=tables["items"]), "complete_lists")
    results = {title: set(run.recommend(text=title, k=20).item_id) for title in held_out.title.unique()}
    contents = list_items.groupby("list_id").item_id.agg(set)
    recalls = [
        len(results[title] & contents[key]) / len(contents[key])
        for key, title in zip(held_out.list_id, held_out.title, strict=True)
    ]
    print(f"completion from a title: Recall@20 {np.mean(recalls):.3f} over {len(recalls)} lists")


def measure_events(data: Path) -> None:
    """Every ranking hides the validation follows, so only what the model makes of them differs."""

    def read_pairs(name: str, *columns: str) -> pd.DataFrame:
        return pd.read_csv(data / "youshu" / f"{name}.txt", sep="\t", names=columns, dtype=str)

    tables = {
        "list_items": read_pairs("bundle_item", "list_id", "item_id"),
        "user_items": read_pairs("user_item", "user_id", "item_id"),
    }
    train, validation, test = (
        read_pairs(f"user_bundle_{name}", "user_id", "list_id") for name in ("train", "tune", "test")
    )
    expected, blocked = (pairs.groupby("user_id").list_id.agg(set) for pairs in (test, validation))

    def fit_run(follows: pd.DataFrame, seed: int) -> listrec.Recommender:
        settings = QUIET | {
            "seed": seed,
            "eval.protocol": "thesis",
            "train.rounds": 5,
        }  # It holds nothing out.
        return listrec.train(
            "lire_plus",
            listrec.from_frames(**tables, user_lists=follows),
            workdir=tempfile.mkdtemp(),
            settings=settings,
        )

    def compute_recall(run: listrec.Recommender) -> float:
        results = run.recommend(list(expected.index), k=20, block=blocked, distinct=False, fallback=True)
        return np.mean(
            [
                len(expected[user] & set(rows)) / len(expected[user])
                for user, rows in results.groupby("user_id").list_id
            ]
        )

    recalls = []
    for seed in range(3):
        before = compute_recall(run := fit_run(train, seed))
        run.record_events(validation.assign(kind="follow"))
        recalls.append(
            [before, compute_recall(run), compute_recall(fit_run(pd.concat([train, validation]), seed))]
        )
    before, replayed, retrained = np.mean(recalls, axis=0)
    print(f"events: Recall@20 {before:.4f}, replayed {replayed:.4f}, retrained {retrained:.4f}")
    print(f"fraction of the gain: {(replayed - before) / (retrained - before):.0%}")


def measure_reasons(data: Path) -> None:
    for name in ("youshu", "spotify", "steam"):
        run = train_run("lire_plus", data / name)
        results = run.recommend(np.random.default_rng(0).choice(run.users, 1000, replace=False), explain=True)
        print(name, results.reason_type.value_counts(normalize=True).round(3).to_dict())


def measure_duplicates(data: Path) -> None:
    run = train_run("lire_plus", data / "steam")
    contents = (
        pd.read_csv(data / "steam" / "list_items.csv.gz")
        .astype(str)
        .groupby("list_id")
        .item_id.agg(frozenset)
    )
    for distinct in (False, True):
        pages = run.recommend(run.users[:2000], distinct=distinct).groupby("user_id").list_id
        count = sum(max(collections.Counter(contents[page]).values()) > 1 for _, page in pages)
        print(f"distinct={distinct}: {count} of 2,000 Steam users get identical lists")


def time_interleaved(calls: dict[str, Callable[[int], object]], count: int = 300) -> None:
    durations = collections.defaultdict(list)
    for index in range(count):
        for label, call in calls.items():
            start_time = time.perf_counter()
            call(index)
            durations[label].append(time.perf_counter() - start_time)
    for label, values in durations.items():
        print(f"{label}: median {1000 * statistics.median(values):.2f} ms, first {1000 * values[0]:.0f} ms")


def measure_speed(_: Path) -> None:
    data = listrec.generate(users=100_000, lists=100_000, items=100_000, list_length=30).dataset()
    settings = QUIET | {"train.rounds": 1, "eval.max_users": 200}
    run = listrec.train("lire_plus", data, workdir=tempfile.mkdtemp(), settings=settings)
    plain, users, lists, rng = (
        listrec.load(shutil.copytree(run.workdir, tempfile.mkdtemp(), dirs_exist_ok=True)),
        run.users,
        run.lists,
        np.random.default_rng(0),
    )

    def make_events(count: int) -> pd.DataFrame:
        user_ids = [users[index] for index in rng.integers(len(users), size=count)]
        return pd.DataFrame(
            {
                "user_id": user_ids,
                "kind": "follow",
                "list_id": lists.list_id.take(rng.integers(len(lists), size=count)).tolist(),
            }
        )

    for _ in range(10):
        run.record_events(make_events(100_000))
    run.warm_up()
    time.sleep(0.1)
    time_interleaved(
        {
            "recommend": lambda index: plain.recommend(users[index]),
            "recommend, with a million events": lambda index: run.recommend(users[index]),
            "recommend with reasons": lambda index: plain.recommend(users[index], explain=True),
            "search": lambda index: plain.search_lists(lists.title[index]),
            "search for a user": lambda index: plain.search_lists(lists.title[index], user=users[index]),
        }
    )
    batches, reader = [make_events(100).to_dict("records") for _ in range(100)], listrec.load(run.workdir)
    with concurrent.futures.ThreadPoolExecutor() as executor:
        start_time, read_count = time.perf_counter(), 0
        writes = executor.submit(lambda: list(map(run.record_events, batches)))
        while not writes.done():
            reader.recommend(users[read_count := read_count + 1])
        seconds = time.perf_counter() - start_time
        print(f"{100 * len(writes.result()) / seconds:,.0f} events/s, {read_count / seconds:,.0f} reads/s")
    time_interleaved(
        {
            "load, with a million events": lambda _: listrec.load(run.workdir),
            "erase a user": lambda index: run.erase_users(users[index]),
        },
        2,
    )


if __name__ == "__main__":
    parts = {
        "search": functools.partial(measure_search, fold=0),
        "events": measure_events,
        "reasons": measure_reasons,
        "duplicates": measure_duplicates,
        "speed": measure_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="a directory with lastfm, spotify, steam and youshu"
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.data)
