"""Summarizes a data set, its split, and the models that it supports."""

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.config import ConfigLike, Settings, check_config, load_config
from listrec_jax.data import splits, task_mapping
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.tasks import TASKS, Task
from listrec_jax.experiments import inputs
from listrec_jax.models import registry
from listrec_jax.reporting.tables import compute_size_distributions

_QUANTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}


def inspect(
    data: inputs.DataLike = None, *, config: ConfigLike = "default", settings: Settings = None
) -> dict[str, pd.DataFrame]:
    """Returns tables of counts, sizes, merged or dropped rows, overlaps, the split and the models, by title.

    Args:
        data: a data set or a path. The default is what the config names.
    """
    config = load_config(config, settings)
    check_config(config)
    dataset = inputs.read_dataset(config, data)
    feedback = splits.build_feedback(dataset)
    errors = {name: task_mapping.find_task_error(dataset, task) for name, task in TASKS.items()}
    support = [(name, f"no: {error}" if error else "yes") for name, error in errors.items()]
    notes = list(dataset.notes.items()) or [("none", 0)]
    tables = {
        "Counts": pd.DataFrame(dataset.counts.items(), columns=["what", "count"]),
        "Sizes": _build_size_table(feedback),
        "Rows merged or left out": pd.DataFrame(notes, columns=["cause", "count"]),
        "Overlap between tables": _build_overlap_table(dataset, feedback),
        "Tasks": pd.DataFrame(support, columns=["task", "supported"]),
    }
    if errors[config.task] is None:
        mapped = task_mapping.map_dataset(dataset, TASKS[config.task])
        split = inputs.make_split(config, mapped)
        tables[f"Split: {split.description}"] = _build_split_table(split, mapped.catalog.task)
        tables["Models"] = _build_model_table(mapped)
    return tables


def _build_size_table(feedback: Feedback) -> pd.DataFrame:
    rows = [
        (name, *np.quantile(sizes, list(_QUANTILES.values()), method="lower"), round(sizes.mean()))
        for name, sizes in compute_size_distributions(feedback).items()
    ]
    return pd.DataFrame(rows, columns=["of", *_QUANTILES, "mean"])


def _build_overlap_table(dataset: Dataset, feedback: Feedback) -> pd.DataFrame:
    has_items = csr.count_per_row(feedback.consumed) > 0
    has_lists = csr.count_per_row(feedback.follows) > 0
    is_listed = csr.count_per_column(feedback.item_positions) > 0
    is_consumed = csr.count_per_column(feedback.consumed) > 0
    masks = {
        "users with items and lists": has_items & has_lists,
        "users with items only": has_items & ~has_lists,
        "users with lists only": ~has_items & has_lists,
        "items listed and consumed": is_listed & is_consumed,
        "items listed only": is_listed & ~is_consumed,
        "items consumed only": ~is_listed & is_consumed,
        "items with usable text": csr.count_per_row(dataset.corpus.counts) > 0,
        "lists with no follower": csr.count_per_column(feedback.follows) == 0,
        "lists not recommendable": ~dataset.catalog.recommendable,
    }
    return pd.DataFrame([(name, int(mask.sum())) for name, mask in masks.items()], columns=["what", "count"])


def _build_split_table(split: splits.Split, task: Task) -> pd.DataFrame:
    train = split.train
    is_cold_user = csr.count_per_row(train.follows) + csr.count_per_row(train.consumed) == 0
    rows = []
    for split_name, ground_truth in split.ground_truth.items():
        is_evaluated = csr.count_per_row(ground_truth) > 0
        cold_user_count = int((is_evaluated & is_cold_user).sum())
        cold_pair_count = int((train.popularity[ground_truth.indices] == 0).sum())
        rows.append((split_name, ground_truth.nnz, int(is_evaluated.sum()), cold_user_count, cold_pair_count))
    return pd.DataFrame(
        rows,
        columns=[
            "part",
            "pairs",
            f"{task.query}s",
            f"{task.query}s not in train",
            f"pairs of {task.target}s not in train",
        ],
    )


def _build_model_table(dataset: Dataset) -> pd.DataFrame:
    rows = []
    for model_class in registry.REGISTRY.values():
        if dataset.catalog.task not in model_class.tasks:
            continue
        name = registry.get_config_name(model_class)
        missing_tables = inputs.list_missing_tables(model_class, dataset)
        rows.append((name, f"no: it needs {', '.join(missing_tables)}" if missing_tables else "yes"))
    return pd.DataFrame(rows, columns=["model", "supported"])
