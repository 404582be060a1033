"""Each stage's time and memory at multiples of 10,000 users, 1,000 lists, 10,000 items and 300,000 pairs."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from timing import (
    KEY,
    format_usage,
    make_artifact,
    parse_options,
    print_header,
    print_row,
    run_in_subprocess,
    track_peak_memory,
)

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.evaluation.evaluator import Evaluator
from listrec_jax.experiments.fitting import make_ranker
from listrec_jax.models import registry
from listrec_jax.models.lire.training import LireData, LireParams, update_depths
from listrec_jax.models.pairwise import run_round
from listrec_jax.storage.run_directory import RunDirectory

TABLE_NAMES = ("list_items", "user_items", "user_lists")
ONE_EPOCH = {"lire": {"model.epochs": 1, "model.item_epochs": 1}, "lire_plus": {"model.steps": 1}}


def generate_tables(scale: int) -> dict[str, pd.DataFrame]:
    tables = listrec.generate(
        users=10_000 * scale,
        lists=1000 * scale,
        items=10_000 * scale,
        list_length=35,
        items_per_user=18.5,
        lists_per_user=10,
    ).tables
    # One item is in half of the lists, which would make all of those neighbors of each other.
    list_items = tables["list_items"]
    common_item_rows = list_items.drop_duplicates("list_id")[::2].assign(item_id=list_items.item_id.iloc[0])
    list_items = pd.concat([list_items, common_item_rows], ignore_index=True)
    return {name: tables[name] for name in TABLE_NAMES} | {"list_items": list_items}


def write_tables(directory: Path, scale: int) -> None:
    for name, table in generate_tables(scale).items():
        pyarrow.csv.write_csv(pa.table(table), directory / f"{name}.csv")


def run_depth_search(
    key: jax.Array, params: LireParams, data: LireData
) -> tuple[LireParams, dict[str, jax.Array]]:
    return update_depths(key, params, data, data.layout.pool_items(params.item_embeddings)), {}


def time_stages(directory: Path, name: str) -> dict[str, str]:
    """Returns the time and memory of each stage of the config `name`. Compilation is included."""
    usage: dict[str, dict[str, float]] = {}

    @contextlib.contextmanager
    def track_stage(label: str) -> Iterator[None]:
        with track_peak_memory() as usage[label]:
            yield

    with track_stage("read CSV"):
        dataset = listrec.read(directory)
    config = listrec.load_config(name, ONE_EPOCH[name])
    with track_stage("split and initialize"):
        split = splits.split_dataset(dataset, seed=0)
        model = registry.build_model(config.model, split.train)
        state = model.init(KEY)
    with track_stage("a round of one epoch"):
        state, _ = jax.block_until_ready(model.advance(KEY, state))
    if name == "lire":
        with track_stage("of which pooling and the search for τ"):
            jax.block_until_ready(run_round(run_depth_search, KEY, state, model.round_data))
    with track_stage("evaluate"):
        Evaluator(split, dataset.catalog, config).evaluate_ranker(make_ranker(model, state), "validation")
    run_directory = RunDirectory(directory / name)
    with track_stage("save"):
        run_directory.save_artifact(make_artifact(config, dataset, model, state))
    del dataset, split, model, state
    with track_stage("load"):
        run = listrec.Recommender(run_directory.load_artifact(), run_directory.path)
    with track_stage("recommend to 10,000 users"):
        run.recommend(run.users[:10_000], k=20)
    return {label: format_usage(stage_usage) for label, stage_usage in usage.items()}


if __name__ == "__main__":
    options = parse_options(__doc__, scales=[1, 10, 100], models=list(ONE_EPOCH))
    results: dict[str, list[dict[str, str]]] = {name: [] for name in options.models}
    for scale in options.scales:
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(write_tables, Path(directory), scale)
            for name in options.models:
                results[name].append(run_in_subprocess(time_stages, Path(directory), name))
    for name, columns in results.items():
        print_header(name, *(f"{scale}×" for scale in options.scales))
        for label in columns[0]:
            print_row(label, *(column[label] for column in columns))
