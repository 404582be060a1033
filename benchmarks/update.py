"""Nightly updates with `train.init_from`, against training from scratch.

python benchmarks/update.py --data DIR [--datasets youshu spotify] [--configs lire_plus lire] [--split test]
    [--seeds 0]

The training pairs of a data set arrive over ten nights, about 2% a night, with new users, lists and items.
Change is the fraction of the top-10 results that differ from the night before. Recall@20 is on `--split`.
"""

import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict
from timing import parse_options, print_header, print_row, time_call

import listrec_jax as listrec
from listrec_jax.data.dataset import TEST, TRAIN, VALIDATION, Pairs

NIGHT_COUNT = 10
LATE_ID_FRACTION = 0.04  # The users and the lists that arrive after night 0.
LATE_PAIR_FRACTION = 0.11  # The other pairs that do.


def make_tables(dataset: listrec.Dataset, split: str) -> dict[str, pd.DataFrame]:
    """Returns tables with the `night` of each row. The follows of `split` arrive after the last night."""
    rng = np.random.default_rng(0)

    def sample_nights(count: int, late_fraction: float) -> np.ndarray:
        return rng.integers(1, NIGHT_COUNT + 1, count) * (rng.random(count) < late_fraction)

    user_nights = sample_nights(dataset.counts["users"], LATE_ID_FRACTION)
    list_nights = sample_nights(dataset.counts["lists"], LATE_ID_FRACTION)

    def make_frame(pairs: Pairs, column: str) -> pd.DataFrame:
        nights = np.maximum(sample_nights(len(pairs.users), LATE_PAIR_FRACTION), user_nights[pairs.users])
        return pd.DataFrame({"user_id": pairs.users, column: pairs.targets, "night": nights})

    follows, positions = make_frame(dataset.follows, "list_id"), dataset.item_positions.tocoo()
    follows["night"] = np.maximum(follows.night, list_nights[follows.list_id])
    is_held_out = dataset.follows.split_indices == {"validation": VALIDATION, "test": TEST}[split]
    follows.loc[is_held_out, "night"] = NIGHT_COUNT + 1
    list_items = pd.DataFrame(
        {"list_id": positions.row, "item_id": positions.col, "position": positions.data}
    )
    return {
        "list_items": list_items.assign(night=list_nights[positions.row]),
        "user_items": make_frame(dataset.consumed, "item_id"),
        "user_lists": follows[is_held_out | (dataset.follows.split_indices == TRAIN)],
    }


def select_night(tables: dict[str, pd.DataFrame], night: int) -> listrec.Dataset:
    frames = {
        name: table[table.night <= night].drop(columns="night")
        for name, table in tables.items()
        if len(table)
    }
    return listrec.from_frames(**frames)


def compute_change(before: listrec.Recommender, after: listrec.Recommender) -> float:
    """Returns the fraction of the personalized top-10 results of `before` that `after` does not have."""
    results = before.recommend(all_users=True).query("source != 'popular'")
    kept = results.merge(after.recommend(all_users=True), on=["user_id", "list_id"])
    return 1 - len(kept) / len(results)


def train_night(
    config: ConfigDict, dataset: listrec.Dataset, directory: Path, parent: listrec.Recommender | None = None
) -> tuple[listrec.Recommender, float]:
    """Returns the run and its seconds, compilation and the refit included."""
    workdir = tempfile.mkdtemp(dir=directory)
    settings = {"report.enabled": False, "train.init_from": parent and parent.workdir}
    seconds = time_call(lambda: listrec.train(config, dataset, workdir=workdir, settings=settings))
    return listrec.load(workdir), seconds


def compare_updates(config: ConfigDict, tables: dict[str, pd.DataFrame], directory: Path) -> list[float]:
    """Returns the seconds, the change and the final recall, each from scratch and then for updates.

    Before those come the seconds from scratch without compilation.
    """
    first_run, _ = train_night(config, select_night(tables, 0), directory)
    runs, update_seconds = [first_run], []
    for night in range(1, NIGHT_COUNT + 1):
        run, seconds = train_night(config, select_night(tables, night), directory, runs[-1])
        runs.append(run)
        update_seconds.append(seconds)
    jax.clear_caches()  # The updates have compiled code for the same shapes.
    second_run, second_seconds = train_night(config, select_night(tables, 1), directory)
    _, cached_seconds = train_night(config, select_night(tables, 1), directory)
    last_run, _ = train_night(config, select_night(tables, NIGHT_COUNT), directory)

    final_data = select_night(tables, NIGHT_COUNT + 1)
    recalls = [
        listrec.evaluate(run.workdir, final_data).metrics["unseen"]["recall@20"]
        for run in (last_run, runs[-1])
    ]
    update_change = np.mean([compute_change(*pair) for pair in itertools.pairwise(runs)])
    times = cached_seconds, second_seconds, float(np.median(update_seconds))
    return [*times, compute_change(first_run, second_run), update_change, *recalls]


def main() -> None:
    options = parse_options(
        __doc__, datasets=["youshu", "spotify"], configs=["lire_plus", "lire"], split=["test"], seeds=[0]
    )
    measurements = itertools.product(("seconds", "change", "recall@20"), ("scratch", "update"))
    names = (f"{name}: {kind}" for name, kind in measurements)
    print_header("data", "config", "seed", "seconds: scratch, already compiled", *names)
    cases = itertools.product(options.datasets, options.configs, options.split, options.seeds)
    for name, config_name, split, seed in cases:
        tables = make_tables(listrec.read(options.data / name), split)
        jax.clear_caches()  # An earlier case may have compiled code for the same shapes.
        with tempfile.TemporaryDirectory() as directory:
            values = compare_updates(
                listrec.load_config(config_name, {"seed": seed}), tables, Path(directory)
            )
        print_row(name, config_name, seed, *(f"{value:.4g}" for value in values))


if __name__ == "__main__":
    main()
