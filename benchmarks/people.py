"""The gains from friends and user attributes, and the accuracy of predicted clicks.

python benchmarks/people.py --data DATA [--parts friends attributes clicks] [--fold 0]

A fifth of the users have their whole history hidden. Fold 0 is the test; the others chose the defaults.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import listrec_jax as listrec

USER_ATTRIBUTES = ["age", "gender", "occupation"]


def train_run(config: str, data: listrec.Dataset, task: str, **settings: object) -> listrec.Recommender:
    settings |= {"task": task, "report.enabled": False, "eval.slices": False}
    return listrec.train(config, data, workdir=tempfile.mkdtemp(), settings=settings)


def hide_users(user_items: pd.DataFrame, fold: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the rows of the other users, and those of a fifth."""
    users = np.random.default_rng(0).permutation(user_items.user_id.unique())
    is_hidden = user_items.user_id.isin(users[fold::5])
    return user_items[~is_hidden], user_items[is_hidden]


def compute_recall(run: listrec.Recommender, hidden: pd.DataFrame) -> float:
    expected = hidden.astype(str).groupby("user_id").item_id.agg(set)
    results = run.recommend(list(expected.index), k=20, fallback=True).groupby("user_id").item_id
    return np.mean([len(expected[user] & set(items)) / len(expected[user]) for user, items in results])


def compare_tables(
    config: str, datasets: dict[str, listrec.Dataset], hidden: pd.DataFrame, split_name: str
) -> None:
    """A run without the new table gives the hidden users the most popular items."""
    for label, data in datasets.items():
        run = train_run(config, data, "recommend_items")
        print(
            f"{config}, {label}: Recall@20 {compute_recall(run, hidden):.4f} without a history, "
            f"{run.metrics[split_name]['recall@20']:.4f} with one"
        )


def measure_friends(data: Path, fold: int, split_name: str) -> None:
    tables = {path.stem: pd.read_parquet(path) for path in (data / "lastfm").glob("*.parquet")}
    tables["user_items"], hidden = hide_users(tables["user_items"], fold)
    lists = tables["lists"] = tables["lists"][~tables["lists"].owner_id.isin(hidden.user_id)]
    tables["list_items"] = tables["list_items"][tables["list_items"].list_id.isin(lists.list_id)]
    datasets = {
        "no friends": listrec.from_frames(**tables | {"friends": None}),
        "friends": listrec.from_frames(**tables),
    }
    compare_tables("lire_plus", datasets, hidden, split_name)


def read_movielens(data: Path) -> dict[str, pd.DataFrame]:
    return {
        name: pd.read_csv(data / "movielens-100k" / f"{name}.csv.gz")
        for name in ("user_items", "items", "users")
    }


def measure_attributes(data: Path, fold: int, split_name: str) -> None:
    tables = read_movielens(data)
    tables["user_items"], hidden = hide_users(tables["user_items"], fold)
    datasets = {
        "no attributes": listrec.from_frames(**tables),
        "attributes": listrec.from_frames(**tables, user_attributes=USER_ATTRIBUTES),
    }
    for config in ("lire_plus", "fm"):
        compare_tables(config, datasets, hidden, split_name)
    for label, dataset in datasets.items():
        run = train_run("fm", dataset, "predict_ratings")
        errors = run.predict(hidden[["user_id", "item_id"]]).rating - hidden.rating.to_numpy()
        print(
            f"fm on ratings, {label}: RMSE {np.sqrt(np.mean(errors**2)):.4f} without a history, "
            f"{run.metrics[split_name]['rmse']:.4f} with one"
        )


def measure_clicks(data: Path, _: int, split_name: str) -> None:
    tables = read_movielens(data)
    ratings = tables.pop("user_items")
    impressions = ratings.assign(clicked=ratings.pop("rating") >= 4)
    dataset = listrec.from_frames(**tables, impressions=impressions, user_attributes=USER_ATTRIBUTES)
    metrics = train_run("fm", dataset, "predict_clicks").metrics
    for label, means in (("fm", metrics[split_name]), ("biases", metrics["popularity"][split_name])):
        print(f"{label} on clicks: AUC {means['auc']:.4f}, log loss {means['log_loss']:.4f}")
    print(f"{metrics['best_round']} rounds, {metrics['seconds']:.1f} s")


if __name__ == "__main__":
    parts = {"friends": measure_friends, "attributes": measure_attributes, "clicks": measure_clicks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory with lastfm and movielens-100k")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--fold", type=int, choices=range(5), default=0)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.data, options.fold, "validation" if options.fold else "test")
