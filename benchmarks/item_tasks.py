"""The tasks on items, beside `implicit` and Surprise.

python benchmarks/item_tasks.py --data DIR [--parts completion items ratings] [--seeds 0]

DIR has aotm, youshu, citeulike and movielens-100k. Settings are chosen on validation; figures are on test.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import threadpoolctl
from scipy.sparse import csr_matrix
from scipy.stats import hypergeom
from timing import parse_options, print_header, print_row, time_call

import listrec_jax as listrec
from listrec_jax.evaluation.evaluator import Evaluator, Ranker
from listrec_jax.experiments import fitting, inputs
from listrec_jax.experiments.members import MemberTrainer
from listrec_jax.models import registry
from listrec_jax.retrieval.top_k import rank_top_k

NEGATIVE_COUNT, HIT_RANK = 100, 10
ALS_GRID = {"factors": (32, 256), "regularization": (10, 100, 1000), "alpha": (20, 100, 500)}


def make_evaluator(name: str, task: str, path: Path, seed: int = 0) -> Evaluator:
    config = listrec.load_config(name, {"task": task, "seed": seed})
    dataset = inputs.load_dataset(config, path)
    return fitting.make_evaluator(inputs.make_split(config, dataset), dataset.catalog, config)


def train_ranker(evaluator: Evaluator) -> Ranker:
    model = registry.build_model(evaluator.config.model, evaluator.split.train)
    trainer = MemberTrainer(evaluator.config, {model.name: evaluator.config}, model.data, evaluator)
    return fitting.make_ranker(model, trainer.fit_members().train_states[model.name].best_state)


def compute_sampled_hit_rate(evaluator: Evaluator, ranker: Ranker) -> float:
    """Returns the exact expectation of HR@10 against 100 uniform negatives. A tie counts against."""
    histories, mask, ground_truth, _ = evaluator.select_users("test")
    probabilities = np.zeros(len(histories))

    def add_block(rows: np.ndarray, block: np.ndarray) -> None:
        scores = np.asarray(block)
        held_out_scores = scores[np.arange(len(rows)), ground_truth[rows].indices, None]
        higher_counts, counts = (scores >= held_out_scores).sum(axis=1), np.isfinite(scores).sum(axis=1)
        probabilities[rows] = hypergeom.cdf(HIT_RANK - 1, counts - 1, higher_counts - 1, NEGATIVE_COUNT)

    ranker.rank_lists(histories, mask, 1, add_block)
    return float(probabilities.mean())


def measure_completion(data: Path, configs: Sequence[str], seeds: Sequence[int]) -> None:
    print_header("aotm", "seed", "Recall@20", "HR@10 against 100")
    for name, seed in itertools.product(configs, seeds):
        evaluator = make_evaluator(name, "complete_lists", data / "aotm", seed)
        ranker = train_ranker(evaluator)
        recall = fitting.evaluate_split(evaluator, ranker, "test").means["recall@20"]
        print_row(name, seed, f"{recall:.4f}", f"{compute_sampled_hit_rate(evaluator, ranker):.4f}")


def make_factor_ranker(users: np.ndarray, items: np.ndarray, order: np.ndarray) -> Ranker:
    return Ranker(
        lambda histories, mask, k, _: rank_top_k(
            listrec.Scores(users[histories.users], items), mask, order, k
        )
    )


def tune_implicit(evaluator: Evaluator) -> tuple[Ranker, dict[str, int]]:
    from implicit.als import AlternatingLeastSquares

    train, results = evaluator.split.train, []
    for values in itertools.product(*ALS_GRID.values()):
        settings = dict(zip(ALS_GRID, values, strict=True))
        with threadpoolctl.threadpool_limits(1, "blas"):
            peer = AlternatingLeastSquares(**settings, random_state=0)
            peer.fit(csr_matrix(train.follows), show_progress=False)
        ranker = make_factor_ranker(peer.user_factors, peer.item_factors, train.tie_break_order)
        results.append(
            (fitting.evaluate_split(evaluator, ranker, "validation").means["ndcg@20"], ranker, settings)
        )
    return max(results, key=lambda result: result[0])[1:]


def measure_items(data: Path, configs: Sequence[str], seeds: Sequence[int]) -> None:
    print_header("data", "model", "Recall@20", "NDCG@20")
    for dataset in ("youshu", "citeulike"):
        rankers = {}
        for name, seed in itertools.product(configs, seeds):
            evaluator = make_evaluator(name, "recommend_items", data / dataset, seed)
            rankers[f"{name}, seed {seed}"] = train_ranker(evaluator)
        peer, settings = tune_implicit(evaluator)
        for label, ranker in (rankers | {f"implicit's ALS, {settings}": peer}).items():
            means = fitting.evaluate_split(evaluator, ranker, "test").means
            print_row(dataset, label, f"{means['recall@20']:.4f}", f"{means['ndcg@20']:.4f}")


def measure_ratings(data: Path) -> None:
    """Times fitting and predicting the test split. Ours fits on train, and stops by validation.

    Surprise fits on train and validation, with fixed settings. Both are the median of three alternating runs.
    """
    import surprise

    table = pd.read_csv(data / "movielens-100k" / "user_items.csv.gz")
    columns, is_test = table[["user_id", "item_id", "rating"]], table.split == "test"
    train_set = surprise.Dataset.load_from_df(columns[~is_test], surprise.Reader()).build_full_trainset()
    test_set = list(columns[is_test].itertuples(index=False))
    svd = functools.partial(surprise.SVD, n_epochs=100, reg_all=0.1, random_state=0)
    peers = {
        "user_knn": functools.partial(surprise.KNNWithMeans, sim_options={"name": "pearson"}, verbose=False),
        "list_knn": functools.partial(
            surprise.KNNBaseline, sim_options={"name": "pearson_baseline", "user_based": False}, verbose=False
        ),
        **dict.fromkeys(("als", "fm", "topic_mf"), svd),
    }
    print_header("model", "RMSE", "MAE", "seconds", "Surprise: RMSE", "seconds", "ratio")
    for name, make_peer in peers.items():
        evaluators = [make_evaluator(name, "predict_ratings", data / "movielens-100k") for _ in range(3)]
        results, seconds = {}, []

        def run_ours(evaluator: Evaluator, results: dict = results) -> None:
            results.update(fitting.evaluate_split(evaluator, train_ranker(evaluator), "test").means)

        def run_peer(make_peer: Callable = make_peer, results: dict = results) -> None:
            results["peer"] = surprise.accuracy.rmse(make_peer().fit(train_set).test(test_set), verbose=False)

        for evaluator in evaluators:
            seconds.append((time_call(functools.partial(run_ours, evaluator)), time_call(run_peer)))
        own_seconds, peer_seconds = np.median(seconds, axis=0)
        rmse, mae, peer_rmse = (f"{results[key]:.4f}" for key in ("rmse", "mae", "peer"))
        print_row(name, rmse, mae, own_seconds, peer_rmse, peer_seconds, peer_seconds / own_seconds)


if __name__ == "__main__":
    options = parse_options(
        __doc__, parts=["completion", "items", "ratings"], configs=["lire_plus"], seeds=[0]
    )
    if options.data is None:
        raise SystemExit("--data is required")
    if "completion" in options.parts:
        measure_completion(options.data, options.configs, options.seeds)
    if "items" in options.parts:
        measure_items(options.data, options.configs, options.seeds)
    if "ratings" in options.parts:
        measure_ratings(options.data)
