"""Aggregates the runs of a comparison into tables, and writes them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from listrec_jax._internal.buckets import BucketPath
from listrec_jax.evaluation.metric_registry import get_base_name, is_lower_better
from listrec_jax.evaluation.significance import CONFIDENCE_LEVEL, estimate_mean
from listrec_jax.reporting import statistics, tables
from listrec_jax.reporting.comparison_results import ComparisonResults, TableOptions, Tuning
from listrec_jax.reporting.latex import format_latex_table
from listrec_jax.reporting.slices import build_slice_table
from listrec_jax.reporting.tables import PUBLISHED_SUFFIX, CaptionedTable
from listrec_jax.reporting.verdict import Verdict, describe_gain
from listrec_jax.storage import files
from listrec_jax.storage.run_directory import PER_USER_FILENAME

_OPTIONAL_METRICS = ("precision", "mrr", "map", "hit_rate", "mean_popularity", "coverage")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    table: pd.DataFrame  # By model: each metric's mean, "sd", "low" and "high"; seconds; p.
    differences: pd.DataFrame  # By model and shown metric: the difference from the baseline, its bounds, p.
    slices: pd.DataFrame
    slice_counts: dict[str, int]  # The users of each slice.
    tuning: pd.DataFrame  # By model: the number of trials, and the settings that were chosen.
    per_user: pd.DataFrame
    skipped: dict[str, str]  # Why the data does not support a model, by label.
    shown_metrics: list[str]
    tested_metric: str
    verdict: Verdict
    split: str
    caption: str
    slices_caption: str
    workdir: Path | BucketPath
    folds: pd.DataFrame | None = None  # By model and fold, 0 for the latest: each shown metric's mean.

    def list_tables(self) -> Iterator[CaptionedTable]:
        """Yields the tables of results.md and of the report, as text."""
        yield CaptionedTable("Metrics", self.caption, self._format_summary())
        if f"{self.tested_metric} low" in self.table:
            caption = f"{self.tested_metric}, with {CONFIDENCE_LEVEL:.0%} confidence intervals."
            yield CaptionedTable("Confidence intervals", caption, self._format_intervals())
        if self.folds is not None:
            table = self.folds.pivot_table(self.tested_metric, "model", "fold", sort=False)
            table = table.add_prefix("fold ").assign(mean=table.mean(axis=1)).reset_index()
            yield CaptionedTable("Folds", f"{self.tested_metric}. Fold 0 is the latest period.", table)
        titles = {name: f"{name} (n = {count:,})" for name, count in self.slice_counts.items()}
        yield CaptionedTable("Slices", self.slices_caption, self.slices.rename(columns=titles))
        if (self.tuning["trials"] > 1).any():
            caption = (
                "Chosen on validation with the first seed. The first trial is the config's own settings."
            )
            yield CaptionedTable("Tuning", caption, self.tuning)
        if self.skipped:
            yield CaptionedTable(
                "Not run", "", pd.DataFrame(self.skipped.items(), columns=["model", "reason"])
            )

    @property
    def markdown(self) -> str:
        """The content of results.md."""
        blocks = []
        for index, (title, caption, table) in enumerate(self.list_tables()):
            blocks += [
                f"**{title}**" * (index > 0),
                tables.format_markdown(table),
                tables.escape_markdown(caption),
            ]
        return "\n\n".join(filter(None, blocks)) + "\n"

    @property
    def latex(self) -> str:
        """The content of results.tex."""
        comments = [self.caption, *(f"Not run: {label}: {reason}" for label, reason in self.skipped.items())]
        return format_latex_table(self.table, self.shown_metrics, self.differences, comments)

    def _repr_markdown_(self) -> str:
        return self.markdown

    def _format_summary(self) -> pd.DataFrame:
        table, summary = self.table, self.table[["model"]].copy()
        for name in self.shown_metrics:
            summary[name] = list(map(tables.format_mean, table[name], table[f"{name} sd"]))
            if name + PUBLISHED_SUFFIX in table:
                summary[name + PUBLISHED_SUFFIX] = table[name + PUBLISHED_SUFFIX]
        summary["seconds"] = ["" if pd.isna(seconds) else f"{seconds:.1f}" for seconds in table["seconds"]]
        return summary.assign(p=table["p"].map(tables.format_p_value))

    def _format_intervals(self) -> pd.DataFrame:
        name, table = self.tested_metric, self.table
        intervals = table[["model", name]].assign(
            interval=list(map(tables.format_interval, table[f"{name} low"], table[f"{name} high"]))
        )
        rows = self.differences[self.differences["metric"] == name]
        if rows.empty:
            return intervals
        columns = {
            "model": rows["model"],
            f"difference from {rows['baseline'].iloc[0]}": rows["difference"].map("{:+.4f}".format),
            "its interval": list(map(tables.format_interval, rows["low"], rows["high"])),
        }
        return intervals.merge(pd.DataFrame(columns), how="left")


def build_comparison(results: ComparisonResults, options: TableOptions, workdir: Path) -> Comparison:
    """Aggregates the test metrics, and tests each model against the baseline on each shown metric."""
    runs, task = results.runs, results.evaluator.catalog.task
    table = statistics.build_mean_table(runs)
    shown_metrics, tested_metric = _choose_metrics(results, options, table)
    best_label, selection_split, selection_metric = _select_best_model(results, tested_metric)
    baseline = options.baseline or best_label
    differences = statistics.build_difference_table(runs, shown_metrics, baseline)
    table["p"] = differences[differences["metric"] == tested_metric].set_index("model")["p"].astype(float)
    for name in shown_metrics:
        if published := {label: row[name] for label, row in options.published.items() if name in row}:
            table[name + PUBLISHED_SUFFIX] = pd.Series(published)

    split_description, user_count = results.evaluator.split.description, len(runs[0].test.per_user)
    caption = (
        f"Measured on {results.test_name}; mean ± standard deviation over seeds. Split: {split_description}."
    )
    if runs[0].test.means["users_without_history"]:
        caption += f" Tested on {tables.describe_query_counts(runs[0].test.means, task)}."
    if table["p"].notna().any():
        role = "" if options.baseline else f", the best on {selection_split}"
        caption += (
            f" p is a paired t-test over {user_count:,} {task.query}s on {tested_metric} against"
            f" {baseline}{role}, with Holm's correction."
        )
    (popularity_values,) = statistics.average_over_seeds([results.popularity], selection_metric).values()
    gain = estimate_mean(
        statistics.average_over_seeds(runs, selection_metric)[best_label] - popularity_values
    )
    best_title = f"{best_label}, the best on {selection_split}," if len(table) > 1 else best_label
    slices = build_slice_table(runs, task)
    return Comparison(
        table=table.rename_axis("model").reset_index(),
        differences=differences,
        slices=slices.means,
        slice_counts=slices.user_counts,
        tuning=_build_tuning_table(results.tunings),
        per_user=pd.concat(
            [run.test.per_user.assign(model=run.label, seed=run.seed) for run in runs], ignore_index=True
        ),
        skipped=results.skipped,
        shown_metrics=shown_metrics,
        tested_metric=tested_metric,
        verdict=describe_gain(best_title, selection_metric, popularity_values.mean(), gain, user_count, task),
        split=split_description,
        caption=f"{caption} {options.note}".strip(),
        slices_caption=slices.caption,
        workdir=workdir,
    )


def add_fold_table(comparison: Comparison, earlier_folds: list[Comparison]) -> Comparison:
    if not earlier_folds:
        return comparison
    rows = [other.table.assign(fold=fold) for fold, other in enumerate([comparison, *earlier_folds])]
    folds = pd.concat(rows, ignore_index=True)[["model", "fold", *comparison.shown_metrics]]
    return dataclasses.replace(comparison, folds=folds)


def write_comparison_tables(comparison: Comparison, directory: Path) -> None:
    table, skipped = comparison.table, comparison.skipped
    files.write_text(directory / "results.md", comparison.markdown)
    files.write_text(directory / "results.tex", comparison.latex)
    if skipped:
        table = pd.concat([table, pd.DataFrame(skipped.items(), columns=["model", "not_run_because"])])
    files.write_table(directory / "results.csv", table)
    if comparison.folds is not None:
        files.write_table(directory / "folds.csv", comparison.folds)
    files.write_table(directory / "differences.csv", comparison.differences)
    counts = {f"{name} n": count for name, count in comparison.slice_counts.items()}
    files.write_table(directory / "slices.csv", comparison.slices.assign(**counts))
    files.write_table(directory / PER_USER_FILENAME, comparison.per_user)


def _choose_metrics(
    results: ComparisonResults, options: TableOptions, table: pd.DataFrame
) -> tuple[list[str], str]:
    """Returns the metrics to show, and the one among them to which the column p belongs."""
    available = [name for name in results.evaluator.list_reported_metrics() if name in table]
    selection_metric = results.evaluator.config.eval.select
    if shown := [name for name in options.metrics if name in available]:
        preferred = shown
    else:
        shown = [
            name
            for name in table
            if name in available
            and (name == selection_metric or get_base_name(name) not in _OPTIONAL_METRICS)
        ]
        preferred = [selection_metric, *shown]
    return shown, next((name for name in preferred if f"{name} low" in table), shown[0])


def _select_best_model(results: ComparisonResults, tested_metric: str) -> tuple[str, str, str]:
    """Returns the best model, and the split and metric that chose it: validation, if there is one."""
    split_name = "validation" if "validation" in results.popularity.metrics else results.test_name
    rows = pd.DataFrame({"model": run.label, **run.metrics[split_name]} for run in results.runs)
    means = rows.groupby("model", sort=False).mean()
    selectable = results.evaluator.list_selectable_metrics(scores_each_list=True)
    metric_name = next(
        name
        for name in (tested_metric, results.evaluator.catalog.task.default_metric)
        if name in selectable and name in means and name in results.popularity.test.per_user
    )
    values = means[metric_name]
    return str(values.idxmin() if is_lower_better(metric_name) else values.idxmax()), split_name, metric_name


def _build_tuning_table(tunings: dict[str, Tuning]) -> pd.DataFrame:
    def format_point(tuning: Tuning) -> str:
        return ", ".join(f"{key.removeprefix('model.')}={value}" for key, value in tuning.best_point.items())

    rows = [
        (label, tuning.trial_count, tuning.best_index + 1, format_point(tuning))
        for label, tuning in tunings.items()
    ]
    return pd.DataFrame(rows, columns=["model", "trials", "best trial", "settings"])
