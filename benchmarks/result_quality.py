"""Measures what a site sees: `popularity_weight`, added lists, similar lists and reasons.

Each config is trained on each data set, in `--runs` if given, where a finished run is reused.
"""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from timing import parse_options, print_header, print_row, time_call

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.evaluation.metrics import compute_metrics_at_k
from listrec_jax.storage.run_directory import RunDirectory

K = 20
COPY_COUNT = 300
HISTORY_ITEM_COUNT = 5
REASON_USER_COUNT = 300


class Benchmark:
    """One run, which knows only its training pairs."""

    def __init__(self, dataset: listrec.Dataset, workdir: Path) -> None:
        artifact = RunDirectory(workdir).load_artifact()
        self.artifact = dataclasses.replace(
            artifact, unseen_lists=csr.make_empty(*artifact.unseen_lists.shape)
        )
        self.dataset, self.workdir = dataset, workdir
        self.rng = np.random.default_rng(0)

    def load_run(self) -> listrec.Recommender:
        return listrec.Recommender(self.artifact, self.workdir)

    def sample_lists(self, min_length: int) -> dict[str, list[str]]:
        """Returns the items, in order, of random lists."""
        catalog, data = self.artifact.catalog, self.artifact.data
        candidates = np.flatnonzero(data.list_lengths >= min_length)
        contents = {}
        for index in self.rng.permutation(candidates)[:COPY_COUNT]:
            items, positions = csr.get_row(data.item_positions, index)
            contents[catalog.lists.ids[index].as_py()] = catalog.items.ids.take(
                items[positions.argsort()]
            ).to_pylist()
        return contents

    def measure_popularity(self) -> Iterable[tuple[object, ...]]:
        split, catalog = splits.split_dataset(self.dataset, seed=0), self.dataset.catalog
        if split.train.follows.nnz != self.artifact.data.follows.nnz:
            raise SystemExit("the run was refitted on its validation pairs; use data with a predefined split")
        ground_truth = split.ground_truth["validation"]
        users = np.flatnonzero(csr.count_per_row(ground_truth))
        run, user_ids = self.load_run(), catalog.users.ids.take(users).to_pylist()
        for weight in (2, 1, 0.75, 0.5, 0.25, 0):
            results = run.recommend(user_ids, k=K, popularity_weight=weight, distinct=False)
            ranked = results.list_id.map(catalog.lists.index).to_numpy(int).reshape(-1, K)
            recall = compute_metrics_at_k(ranked, ground_truth[users], K)["recall"].mean()
            coverage = len(np.unique(ranked)) / len(split.train.nonempty_lists)
            yield weight, recall, coverage, np.median(split.train.popularity[ranked])

    def measure_added(self) -> Iterable[tuple[object, ...]]:
        run, contents = self.load_run(), self.sample_lists(HISTORY_ITEM_COUNT)
        histories = {
            f"reader of {list_id}": self.rng.choice(items, HISTORY_ITEM_COUNT, replace=False)
            for list_id, items in contents.items()
        }

        def compute_hit_rate(prefix: str) -> float:
            results = run.recommend(items=histories, k=K, distinct=False)
            original_ids = results.user_id.str.removeprefix("reader of ")
            return (results.list_id == prefix + original_ids).sum() / len(contents)

        original_rate = compute_hit_rate("")
        add_copies(run, contents)
        copy_rate = compute_hit_rate("copy of ")
        # Copies should not take more of the ordinary users' results than their originals do.
        list_ids = run.recommend(run.users[::10], k=K, distinct=False).list_id
        fractions = list_ids.isin(list(contents)).mean(), list_ids.str.startswith("copy of ").mean()
        yield original_rate, copy_rate, copy_rate / original_rate, *fractions

    def measure_similar(self) -> Iterable[tuple[object, ...]]:
        run, contents = self.load_run(), self.sample_lists(min_length=1)
        seconds = time_call(lambda: run.similar_lists(all_lists=True))
        results = run.similar_lists(all_lists=True)
        commonest_fraction = results.list_id.value_counts().iloc[0] / run.lists.recommendable.sum()
        add_copies(run, contents)
        results = run.similar_lists(list(contents), k=3, distinct=False)
        copy_fraction = (results.list_id == "copy of " + results.query_list_id).sum() / len(contents)
        yield commonest_fraction, copy_fraction, seconds

    def measure_reasons(self) -> Iterable[tuple[object, ...]]:
        run, data = self.load_run(), self.artifact.data
        users = self.rng.permutation(np.flatnonzero(csr.count_per_row(data.follows)))[:REASON_USER_COUNT]
        user_ids = self.artifact.catalog.users.ids.take(users).to_pylist()
        results = run.recommend(user_ids, explain=True)
        seconds = time_call(lambda: run.recommend(user_ids, explain=True))
        fractions = results.reason_type.value_counts(normalize=True)
        histories = {
            user_id: {
                "items": self.artifact.catalog.items.ids.take(
                    csr.get_row(data.consumed, user)[0]
                ).to_pylist(),
                "lists": self.artifact.catalog.lists.ids.take(csr.get_row(data.follows, user)[0]).to_pylist(),
            }
            for user, user_id in zip(users, user_ids, strict=True)
        }
        named = results[results.reason_type.str.contains("liked_items|^shares|to_lists")]
        sample = named.sample(min(len(named), REASON_USER_COUNT), random_state=0)
        passes = pd.Series(
            [self.run_removal_test(run, row, histories[row.user_id]) for row in sample.itertuples()],
            dtype=float,
        )
        types = ", ".join(f"{name} {fraction:.0%}" for name, fraction in fractions.items())
        yield types, passes.mean(), passes.count(), 1000 * seconds / len(users)

    def run_removal_test(self, run: listrec.Recommender, row: tuple, history: dict[str, list[str]]) -> float:
        """Returns whether removing the named history lowers the score more than removing random others."""
        argument = "items" if row.reason_type.endswith("liked_items") else "lists"
        other_ids = [key for key in history[argument] if key not in row.reason_ids]
        if len(other_ids) < len(row.reason_ids):
            return np.nan

        def score_without(removed_ids: Iterable[str]) -> float:
            remaining = history | {argument: list(set(history[argument]).difference(removed_ids))}
            return run.recommend(**remaining, allow=row.list_id).score[0]

        control_ids = self.rng.choice(other_ids, len(row.reason_ids), replace=False)
        return float(score_without(row.reason_ids) < score_without(control_ids))


def add_copies(run: listrec.Recommender, contents: dict[str, list[str]]) -> None:
    run.add_lists({f"copy of {list_id}": items for list_id, items in contents.items()}, persist=False)


PARTS = {
    "popularity": (
        Benchmark.measure_popularity,
        ["popularity_weight", "validation Recall@20", "catalog coverage", "median followers"],
    ),
    "added": (
        Benchmark.measure_added,
        [
            "original in top 20",
            "copy in top 20",
            "ratio",
            "originals in other users' results",
            "copies in them",
        ],
    ),
    "similar": (
        Benchmark.measure_similar,
        ["queries with the commonest list", "copy in top 3", "all lists, s"],
    ),
    "reasons": (
        Benchmark.measure_reasons,
        ["reason types", "removal test passed", "results tested", "ms per user"],
    ),
}


def train_benchmarks(
    data: Path, names: list[str], configs: list[str], runs: Path
) -> dict[tuple[str, str], Benchmark]:
    benchmarks = {}
    for name, config in itertools.product(names, configs):
        dataset, workdir = listrec.read(data / name), runs / f"{name}-{config.replace(':', '-')}"
        if not (workdir / "metrics.json").exists():
            listrec.train(config, dataset, workdir=workdir, settings={"report.enabled": False})
        benchmarks[name, config] = Benchmark(dataset, workdir)
    return benchmarks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        options = parse_options(
            __doc__,
            parts=list(PARTS),
            datasets=["youshu", "spotify"],
            configs=["lire_plus"],
            runs=[directory],
        )
        if options.data is None:
            raise SystemExit("--data is required")
        benchmarks = train_benchmarks(options.data, options.datasets, options.configs, Path(options.runs[0]))
        for part in options.parts:
            measure_part, column_names = PARTS[part]
            print_header("data", "config", *column_names)
            for key, benchmark in benchmarks.items():
                benchmark.rng = np.random.default_rng(0)
                for cells in measure_part(benchmark):
                    print_row(*key, *cells)
