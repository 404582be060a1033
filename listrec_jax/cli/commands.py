"""Each command calls the public function of the same name, and writes its result."""

import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import listrec_jax as listrec
from listrec_jax._internal import distributed
from listrec_jax._internal.logs import logger
from listrec_jax._internal.plugins import load_plugins
from listrec_jax.cli.operations import run_embeddings, run_erase, run_evaluate, run_publish, run_record
from listrec_jax.cli.output import format_table, write_metrics, write_output
from listrec_jax.cli.recommend import run_predict, run_recommend, run_search
from listrec_jax.errors import ListrecError
from listrec_jax.serving.recommender import Recommender
from listrec_jax.storage.log_access import STORE_VARIABLE, use_store

if TYPE_CHECKING:  # `recommend` does not need these modules, and starts faster without them.
    from listrec_jax.config import ConfigLike, Settings
    from listrec_jax.reporting.comparison import Comparison

_DEMO_SAMPLE_SIZE = 3


def run_command(options: Namespace) -> None:
    """Runs the command that `options.command` names."""
    if options.command != "serve":  # It loads them in each of its processes.
        load_plugins(getattr(options, "plugin", ()))
    with use_store(getattr(options, "store", None)):
        _RUNNERS[options.command](options)


def run_train(config: "ConfigLike", settings: "Settings", workdir: str | None) -> None:
    """Trains one config, or every model of a comparison config, and writes the metrics."""
    from listrec_jax.experiments import inputs

    result = listrec.train(config, workdir=workdir, settings=settings)
    if not distributed.is_leader():
        return
    if not isinstance(result, Recommender):
        _write_comparison(result)
        return
    write_metrics(result.metrics)
    if inputs.is_demo(listrec.load_config(config, settings), None) and not (task := result.roles).prediction:
        request: dict[str, Any] = {f"{task.query}s": result.query_ids[:_DEMO_SAMPLE_SIZE]}
        sample = result.recommend(**request, k=_DEMO_SAMPLE_SIZE, explain=True)
        table = format_table(sample[[task.query_column, "rank", "title", "reason"]])
        write_output(f"\nFor some of the generated {task.query}s:\n{table}")
    logger.info("saved in %s", result.workdir)


def _run_inspect(options: Namespace) -> None:
    for title, table in listrec.inspect(settings=options.settings, config=options.config).items():
        write_output(f"{title}\n\n{format_table(table)}\n")


def _run_compare(options: Namespace) -> None:
    rankings = {path.name.partition(".")[0]: path for path in options.rankings}
    if len(rankings) < len(options.rankings):
        raise ListrecError("--rankings files are labeled by their names, so each needs a different name")
    seeds = {} if options.seeds is None else {"seeds": options.seeds}
    comparison = listrec.compare(
        options.configs,
        trials=options.trials,
        folds=options.folds,
        baseline=options.baseline,
        metrics=options.metrics,
        rankings=rankings,
        workdir=options.workdir,
        settings=options.settings,
        **seeds,
    )
    _write_comparison(comparison)


def _run_sweep(options: Namespace) -> None:
    grid: dict[str, list[str]] = defaultdict(list)
    for name, *values in options.grid:
        grid[name] += values
    ranges = {name: (low, high) for name, low, high in options.range}
    if len(ranges) < len(options.range):
        raise ListrecError("--range is given more than once for the same setting")
    result = listrec.sweep(
        options.config,
        grid=dict(grid),
        ranges=ranges,
        trials=options.trials,
        workdir=options.workdir,
        settings=options.settings,
    )
    write_output(f"{format_table(result.trials)}\n")
    write_metrics(result.winner.metrics)
    logger.info("run the best again with: listrec train --config=%s", result.best_config)


def _run_export(options: Namespace) -> None:
    listrec.export(options.output, settings=options.settings, config=options.config)
    logger.info("wrote %s", options.output)


def _run_serve(options: Namespace) -> None:
    listrec.serve(
        options.workdir,
        host=options.host,
        port=options.port,
        workers=options.workers,
        keep_alive=options.keep_alive,
        store=options.store or os.environ.get(STORE_VARIABLE),
        plugins=options.plugin or filter(None, os.environ.get("LISTREC_PLUGIN", "").split(os.pathsep)),
    )


def _write_comparison(comparison: "Comparison") -> None:
    write_output(f"{comparison.markdown}\n")
    logger.info("saved in %s", comparison.workdir)


_RUNNERS: dict[str, Callable[[Namespace], None]] = {
    "train": lambda options: run_train(options.config, options.settings, options.workdir),
    "recommend": run_recommend,
    "search": run_search,
    "record": run_record,
    "erase": run_erase,
    "predict": run_predict,
    "evaluate": run_evaluate,
    "publish": run_publish,
    "move_log": lambda options: listrec.move_log(options.workdir),
    "embeddings": run_embeddings,
    "inspect": _run_inspect,
    "compare": _run_compare,
    "sweep": _run_sweep,
    "export": _run_export,
    "serve": _run_serve,
}
