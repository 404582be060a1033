"""Writes results to standard output."""

import os
import sys

import pandas as pd

from listrec_jax.data.tasks import RECOMMEND_LISTS, TASKS
from listrec_jax.storage.files import JsonObject


def write_output(text: str) -> None:
    """Writes all of `text` as UTF-8, or raises `OSError`. `print` ignores an unbuffered partial write."""
    remaining = memoryview(text.encode(errors="backslashreplace"))
    try:
        sys.stdout.flush()
        while remaining:
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.flush()
    except OSError:
        # Python flushes again at exit, and would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def write_metrics(metrics: JsonObject) -> None:
    """Writes the split and the metrics of a run or an evaluation."""
    from listrec_jax.reporting.tables import build_metrics_table, describe_query_counts

    lines = [f"Split: {metrics['split']}.\n"]
    for split_name in metrics["popularity"].keys() - {"validation"}:
        task = TASKS[metrics.get("task", RECOMMEND_LISTS.name)]
        lines.append(f"Tested on {describe_query_counts(metrics[split_name], task)}.\n")
    write_output("".join(lines) + "\n")
    if len(table := build_metrics_table(metrics)):
        write_output(format_table(table))


def format_table(table: pd.DataFrame) -> str:
    """Returns `table` as aligned lines of text. Numbers are aligned right, and other columns left."""
    from listrec_jax.reporting.tables import format_cells

    cells = format_cells(table).map(_escape_control_characters)
    rows = [list(cells.columns), *cells.to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = [">" if pd.api.types.is_numeric_dtype(dtype) else "<" for dtype in table.dtypes]
    row_format = "  ".join(f"{{:{align}{width}}}" for align, width in zip(alignments, widths, strict=True))
    return "".join(row_format.format(*row).rstrip() + "\n" for row in rows)


def _escape_control_characters(text: str) -> str:
    """Keeps a terminal from interpreting escape sequences in users' text."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
