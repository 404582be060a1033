"""Writes report.html, a self-contained page, and saves its figures as SVG and PDF."""

import base64
import dataclasses
import datetime
import importlib.resources
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from listrec_jax.data import splits
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.tasks import Task
from listrec_jax.errors import UnsupportedError
from listrec_jax.evaluation.metric_registry import SET_METRICS
from listrec_jax.evaluation.significance import MeanEstimate
from listrec_jax.models import abilities
from listrec_jax.models.blend import build_stored_model
from listrec_jax.reporting import figures, tables
from listrec_jax.reporting.after_follow import summarize_after_follow
from listrec_jax.reporting.comparison import Comparison
from listrec_jax.reporting.comparison_results import RunResult
from listrec_jax.reporting.verdict import Verdict, describe_gain
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage import files
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.atomic import write_atomically
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.finished_run import FinishedRun, RatingHoldout
from listrec_jax.storage.run_directory import PER_USER_FILENAME, RunDirectory

_SAMPLE_USER_COUNT = 4
_SAMPLE_RESULT_COUNT = 3


type RenderedFigure = Mapping[str, bytes]
"""The content of a figure's files, by format."""


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    figures: Mapping[str, RenderedFigure] = dataclasses.field(default_factory=dict)  # By file name stem.
    is_collapsed: bool = False


@matplotlib.rc_context(figures.STYLE)
def write_run_report(directory: Path, config: ConfigDict, dataset: Dataset, artifact: ModelArtifact) -> None:
    """Writes the report of the run in `directory`."""
    metrics = artifact.metrics
    sections = [
        Section("Metrics", config.report.note, tables.build_metrics_table(metrics)),
        *_build_learning_sections(metrics, config.eval.select),
        *_build_histogram_sections(artifact),
        *_build_calibration_sections(directory, artifact),
    ]
    if (directory / PER_USER_FILENAME).exists():
        per_user = pd.read_parquet(directory / PER_USER_FILENAME).assign(model=metrics["model"])
        sections += _build_similarity_sections(per_user, min(config.eval.ks))
    # Reports get forwarded, so by default they name no real user.
    if dataset.is_synthetic if config.report.samples is None else config.report.samples:
        sections.append(_build_sample_section(Recommender(artifact, directory), dataset.catalog.task))
    if after_follow := summarize_after_follow(dataset.original):
        sections.append(Section(*after_follow))
    sections += [_build_data_section(dataset), _build_settings_section(config)]
    facts = {"Model": metrics["choice"]} if "choice" in metrics else {}
    if "test" in metrics:
        facts["Tested on"] = tables.describe_query_counts(metrics["test"], dataset.catalog.task)
    facts |= _list_facts(config, dataset, metrics["split"])
    _write_report(directory, _describe_run(metrics, dataset.catalog.task), facts, sections)


@matplotlib.rc_context(figures.STYLE)
def write_comparison_report(
    directory: Path,
    comparison: Comparison,
    results: Sequence[RunResult],
    dataset: Dataset,
    config: ConfigDict,
) -> None:
    """Writes the report of `comparison`, whose runs are `results`, in `directory`."""
    sections = [Section(*table) for table in comparison.list_tables()]
    if figure := figures.plot_accuracy_by_time(comparison.table, comparison.tested_metric):
        sections.insert(
            1, Section("Accuracy and time", figures=_render_figures({"accuracy_by_time": figure}))
        )
    curves = {
        result.label: result.metrics.get("curve", []) for result in results if result.seed == results[0].seed
    }
    learning_figures = {
        f"validation_{name}": figures.plot_learning_curves(curves, name)
        for name in (config.eval.select, "auc")
    }
    if any(learning_figures.values()):
        sections.append(
            Section("Learning", "With the first seed.", figures=_render_figures(learning_figures))
        )
    sections += _build_similarity_sections(comparison.per_user, min(config.eval.ks))
    facts = _list_facts(config, dataset, comparison.split)
    _write_report(directory, comparison.verdict, facts, [*sections, _build_data_section(dataset)])


def _describe_run(metrics: JsonObject, task: Task) -> Verdict:
    if not (gain := metrics.get("gain")):
        return Verdict(
            f"{metrics['model']} was not tested against popularity", "Too little data was held out."
        )
    baseline = next(means for name, means in metrics["popularity"].items() if name != "validation")
    estimate = MeanEstimate(*(gain[name] for name in MeanEstimate._fields))
    return describe_gain(
        metrics["model"], gain["metric"], baseline[gain["metric"]], estimate, baseline["users"], task
    )


def _list_facts(config: ConfigDict, dataset: Dataset, split_description: str) -> dict[str, str]:
    """Names the data without the directories above it, since reports get forwarded."""
    source = config.data.name or (config.data.path and Path(config.data.path).name)
    source = source or ("synthetic" if dataset.is_synthetic else "given in Python")
    date = f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC"
    return {"Data": f"{source}: {dataset}", "Split": split_description, "Date": date}


def _build_learning_sections(metrics: JsonObject, selection_metric: str) -> list[Section]:
    if len(metrics["curve"]) == 1 and not metrics["refit"]:
        return []
    label = next(iter(metrics["blend"]["weights"])) if "choice" in metrics else metrics["model"]
    curves = {label: metrics["curve"]}
    curve_figures = {"validation": figures.plot_learning_curves(curves, selection_metric)}
    for name in metrics["curve"][0]:
        if "log_" in name or "loss" in name:
            curve_figures[name] = figures.plot_learning_curves(curves, name, label_prefix="")
    text = f"Round {metrics['best_round']} of {len(metrics['curve'])} was kept"
    text += f" for {label}" if "choice" in metrics else ""
    text += ", and the saved model was refitted on all the data." if metrics["refit"] else "."
    return [Section("Learning", text, figures=_render_figures(curve_figures))]


def _build_histogram_sections(artifact: ModelArtifact) -> list[Section]:
    model = build_stored_model(artifact.settings, artifact.data)
    if not isinstance(model, abilities.PlotsHistograms):
        return []
    sections = []
    for title, values in model.get_report_histograms(artifact.state).items():
        histogram = figures.plot_log_histogram(np.asarray(values), title)
        sections.append(Section(title, figures=_render_figures({title.split()[-1].lower(): histogram})))
    return sections


def _build_calibration_sections(directory: Path, artifact: ModelArtifact) -> list[Section]:
    name = artifact.catalog.task.prediction
    holdout = name and FinishedRun.from_artifact(RunDirectory(directory), artifact).record.holdout
    if not (name and isinstance(holdout, RatingHoldout)):
        return []
    figure = figures.plot_calibration(holdout.model_ratings, holdout.ratings, name)
    text = "The test pairs, in tenths by their prediction."
    return [Section("Calibration", text, figures=_render_figures({"calibration": figure}))]


def _build_similarity_sections(per_user: pd.DataFrame, k: int) -> list[Section]:
    histograms = {
        name: figures.plot_similarity_histogram(per_user, name, k)
        for name in SET_METRICS
        if f"{name}@{k}" in per_user
    }
    text = "Between each user's recommended lists and their ground truth lists."
    return [Section("Set similarity", text, figures=_render_figures(histograms))] if histograms else []


def _build_sample_section(recommender: Recommender, task: Task) -> Section:
    query_ids = recommender.query_ids
    request: dict[str, Any] = {f"{task.query}s": query_ids[:: 1 + len(query_ids) // _SAMPLE_USER_COUNT]}
    try:
        results = recommender.recommend(**request, k=_SAMPLE_RESULT_COUNT, explain=True)
    except UnsupportedError:  # `Model.explain` is optional.
        results = recommender.recommend(**request, k=_SAMPLE_RESULT_COUNT)
    return Section(
        f"Sample {task.query}s",
        table=results.drop(columns=["source", "score", "reason_type", "reason_ids"], errors="ignore"),
    )


def _build_data_section(dataset: Dataset) -> Section:
    distributions = tables.compute_size_distributions(splits.build_feedback(dataset.original))
    size_figures = {}
    for relation in map(dict, itertools.batched(distributions.items(), 2)):
        size_figures[f"sizes_{next(iter(relation))}"] = figures.plot_size_distributions(relation)
    return Section("Data", figures=_render_figures(size_figures))


def _build_settings_section(config: ConfigDict) -> Section:
    rows = [("task", config.task), ("seed", str(config.seed))]
    for section in ("model", "train", "eval"):
        rows += [(f"{section}.{name}", str(value)) for name, value in config[section].to_dict().items()]
    return Section("Settings", table=pd.DataFrame(rows, columns=["setting", "value"]), is_collapsed=True)


def _render_figures(figures_by_name: Mapping[str, Figure | None]) -> dict[str, RenderedFigure]:
    def render_figure(figure: Figure, file_format: str) -> bytes:
        figure.savefig(stream := io.BytesIO(), format=file_format)
        return stream.getvalue()

    return {
        name: {file_format: render_figure(figure, file_format) for file_format in ("pdf", "svg")}
        for name, figure in figures_by_name.items()
        if figure
    }


def _save_figure(directory: Path, name: str, figure: RenderedFigure) -> str:
    """Saves `figure` as PDF and SVG, and returns the SVG in Base64."""
    stem = re.sub(r"[^\w@-]", "_", name)
    for file_format, content in figure.items():
        with write_atomically(directory / f"{stem}.{file_format}") as temporary:
            temporary.write_bytes(content)
    return base64.b64encode(figure["svg"]).decode()


def _write_report(directory: Path, verdict: Verdict, facts: dict[str, str], sections: list[Section]) -> None:
    rendered_sections = [
        {
            "title": section.title,
            "text": section.text,
            "is_collapsed": section.is_collapsed,
            "table": None if section.table is None else tables.format_cells(section.table),
            "figures": {
                name: _save_figure(directory / "figures", name, figure)
                for name, figure in section.figures.items()
            },
        }
        for section in sections
    ]
    source = importlib.resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    files.write_text(
        directory / "report.html", template.render(verdict=verdict, facts=facts, sections=rendered_sections)
    )
