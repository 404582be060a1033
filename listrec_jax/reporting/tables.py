"""Builds the small tables of the terminal and the reports, and formats them as text and Markdown."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.tasks import RECOMMEND_LISTS, TASKS, Task
from listrec_jax.storage.files import JsonObject

SAMPLE_SIZE_KEYS = ["users", "users_without_history", "sampled_from"]  # They are stored with the metrics.
PUBLISHED_SUFFIX = " published"  # Marks the column of a metric's figures from elsewhere.
MIN_SHOWN_DEVIATION = 5e-5  # A smaller one rounds to zero.


class CaptionedTable(NamedTuple):
    title: str
    caption: str
    table: pd.DataFrame


def format_number(value: float, *, like: float | None = None) -> str:
    """Returns `value` with four decimals, or with one if it is a large value, or belongs to one in `like`."""
    return f"{value:.1f}" if abs(value if like is None else like) >= 100 else f"{value:.4f}"


def format_mean(mean: float, deviation: float) -> str:
    suffix = f" ± {format_number(deviation, like=mean)}" if deviation >= MIN_SHOWN_DEVIATION else ""
    return "" if pd.isna(mean) else format_number(mean) + suffix


def format_interval(low: float, high: float) -> str:
    return "" if pd.isna(low) else f"{format_number(low)} to {format_number(high)}"


def format_p_value(p_value: float, *, prefix: str = "") -> str:
    """`prefix` precedes a value that is not given as a bound."""
    if pd.isna(p_value):
        return ""
    return "< 0.001" if p_value < 0.001 else f"{prefix}{p_value:.3f}"


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Returns `table` as strings: floats as in `format_number`, and missing values empty."""

    def format_cell(value: object) -> str:
        if pd.isna(value):
            return ""
        if isinstance(value, float):
            return format_number(value)
        return f"{value:,}" if isinstance(value, int) else str(value)

    return table.astype(object).map(format_cell)


def build_metrics_table(metrics: JsonObject) -> pd.DataFrame:
    """Returns one row per metric of a run, with columns for the model and for popularity on each split."""
    columns = {}
    baseline = TASKS[metrics.get("task", RECOMMEND_LISTS.name)].baseline
    for split_name, popularity_metrics in metrics["popularity"].items():
        columns[f"{split_name}: {metrics['model']}"] = metrics[split_name]
        columns[f"{split_name}: {baseline}"] = popularity_metrics
    columns |= {name.replace("_", " "): means for name, means in metrics["slices"].items()}
    table = pd.DataFrame(columns).drop(SAMPLE_SIZE_KEYS, errors="ignore")
    return table.rename_axis("metric").reset_index()


def describe_query_counts(means: JsonObject, task: Task) -> str:
    """Returns the number of evaluated users, with that of those who have no history."""
    text = f"{means['users']:,} {task.query}s"
    if "users_without_history" not in means:  # Earlier formats did not count them.
        return text
    return f"{text}, of which {means['users_without_history']:,} without any history"


def compute_size_distributions(feedback: Feedback) -> dict[str, np.ndarray]:
    """Returns the nonzero sizes in the thesis's figures 2.1 and 2.2: each relation by row, then by column."""
    relations = {
        ("list", "item"): feedback.item_positions,
        ("user", "list"): feedback.follows,
        ("user", "item"): feedback.consumed,
    }
    sizes = {}
    for (row_kind, column_kind), matrix in relations.items():
        sizes[f"{column_kind}s per {row_kind}"] = csr.count_per_row(matrix)
        sizes[f"{row_kind}s per {column_kind}"] = csr.count_per_column(matrix)
    return {name: counts[counts > 0] for name, counts in sizes.items() if counts.any()}


def escape_markdown(text: str) -> str:
    """Returns `text` on one line, with the characters escaped that would start markup."""
    return re.sub(r"([\\|*`\[\]&]|<(?! ))", r"\\\1", " ".join(text.split()))


def format_markdown(table: pd.DataFrame) -> str:
    cells = format_cells(table).map(escape_markdown).to_numpy().tolist()
    rows = [list(map(escape_markdown, table.columns)), ["---"] * table.shape[1], *cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
