"""Times every model, task and command, through Python, the command line and HTTP, at two sizes.

python benchmarks/features.py [--parts readers http ...] [--shapes regular wide ...] [--models als ...]

The larger input has ten times the users, lists, items and pairs. The last table lists each feature whose time
or memory grows by more than 15 times. Memory is the peak of the whole process.
"""

import functools
import json
import os
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from feature_inputs import SHAPES
from http_server import start_server
from timing import (
    KEY,
    Usage,
    format_usage,
    measure_call,
    measure_command,
    parse_options,
    print_header,
    print_row,
    run_in_subprocess,
)

import listrec_jax as listrec
from listrec_jax.config import flatten_config, list_config_names
from listrec_jax.data.tasks import TASKS
from listrec_jax.errors import UnsupportedError
from listrec_jax.models import registry
from listrec_jax.storage.run_directory import RunDirectory

type Measurements = dict[str, Usage]

SCALES = (1, 10)
MAX_GROWTH = 15
MIN_COMPARED_SECONDS = 0.002  # The timer's noise would dominate a ratio of shorter times.
BATCH_USER_COUNT = 1000
REQUEST_COUNT = 20
MODELS = [name for name in list_config_names() if name != "default" and not name.startswith("thesis")]
TASK_MODELS = {
    "recommend_items": ["lire_plus", "list_knn"],
    "complete_lists": ["lire_plus", "lme"],
    "predict_ratings": ["user_knn", "list_knn", "als", "fm", "topic_mf"],
}
ONE_EPOCH = {"train.rounds": 1, "model.epochs": 1, "model.item_epochs": 1, "model.steps": 1}
WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "csv.gz": lambda table, path: table.to_csv(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
}


def write_inputs(shape: str, scale: int, directory: Path) -> None:
    """Writes the tables in each format, in a subdirectory that is named after it."""
    tables = SHAPES[shape](scale)
    for suffix, write_table in WRITERS.items():
        (directory / suffix).mkdir(parents=True)
        for name, table in tables.items():
            write_table(table, directory / suffix / f"{name}.{suffix}")


def measure_warm_call(function: Callable[[], object]) -> Usage:
    function()
    return min((measure_call(function) for _ in range(2)), key=lambda usage: usage["seconds"])


def measure_readers(directory: Path) -> Measurements:
    return {
        suffix: measure_warm_call(functools.partial(listrec.read, directory / suffix)) for suffix in WRITERS
    }


def list_requests(run: listrec.Recommender, dataset: listrec.Dataset) -> dict[str, Callable[[], object]]:
    task, query_ids = TASKS[run.task], run.query_ids
    item_ids, list_ids = (ids.ids[:20].to_pylist() for ids in (dataset.catalog.items, dataset.catalog.lists))
    one_query: dict[str, Any] = {f"{task.query}s": query_ids[0]}
    batch: dict[str, Any] = {f"{task.query}s": query_ids[:BATCH_USER_COUNT]}
    requests: dict[str, Callable[[], object]] = {
        "1,000 queries": lambda: run.recommend(**batch),
        "one query": lambda: run.recommend(**one_query),
    }
    if task.name == "predict_ratings":
        pairs = {"user_id": query_ids[:BATCH_USER_COUNT], "item_id": item_ids[:1] * len(batch["users"])}
        return requests | {"predict": lambda: run.predict(pairs)}
    requests["reasons"] = lambda: run.recommend(**one_query, explain=True)
    if task.target == "item":
        return requests | {"cold start": lambda: run.recommend(items=item_ids)}
    return requests | {
        "cold start": lambda: run.recommend(items=item_ids, lists=list_ids[:2]),
        "variety": lambda: run.recommend(**one_query, variety=0.3),
        "add a list": lambda: run.add_lists({"added": item_ids}, persist=False),
    }


def measure_model(name: str, task: str, directory: Path) -> Measurements:
    """`train` has one epoch, compilation, validation, the test and saving. `round` is that epoch again."""
    dataset, workdir = listrec.read(directory / "parquet"), directory / f"{task}-{name}"
    config = listrec.load_config(name, {"task": task, "refit": False, "report.enabled": False})
    settings = {key: ONE_EPOCH[key] for key, _ in flatten_config(config) if key in ONE_EPOCH}
    usages = {
        "train": measure_call(lambda: listrec.train(config, dataset, workdir=workdir, settings=settings))
    }
    artifact = RunDirectory(workdir).load_artifact()
    model = registry.build_model(artifact.settings, artifact.data)
    if type(model).advance is not listrec.Model.advance:
        usages["round"] = measure_warm_call(functools.partial(model.advance, KEY, model.init(KEY)))
    usages["load"] = measure_call(lambda: listrec.load(workdir))
    for label, request in list_requests(listrec.load(workdir), dataset).items():
        try:
            usages[label] = measure_warm_call(request)
        except UnsupportedError:  # A model that reads only follows cannot add a list.
            continue
    return usages


def measure_commands(directory: Path) -> Measurements:
    """Each command is a new process with an empty compilation cache."""
    data, run, live = f"--config.data.path={directory}/csv", f"{directory}/run", f"{directory}/live"
    newer_data = directory / "newer"
    newer_data.mkdir()
    for path in (directory / "parquet").iterdir():
        table = pd.read_parquet(path)
        if path.stem == "user_lists":
            new_follows = table.sample(frac=0.02, random_state=0).assign(list_id=table.list_id.iloc[0])
            table = pd.concat([table, new_follows])
        table.to_parquet(newer_data / path.name)
    newer, output = f"--config.data.path={newer_data}", f"--output={directory}"
    user_id = pd.read_parquet(newer_data / "user_lists.parquet").user_id.iloc[0]
    pairs = f"--pairs_file={directory}/csv/user_items.csv"
    commands = {
        "inspect": f"inspect {data}",
        "train, with refit and report": f"train {data} --config.train.rounds=1 --workdir={run}",
        "publish": f"publish --workdir={run} --to={live} --force",
        "train, an update": f"train {newer} --config.train.init_from={live} --workdir={run}-update",
        "evaluate": f"evaluate --workdir={live} {newer}",
        "recommend, one user": f"recommend --workdir={live} --users={user_id} --explain",
        "recommend, all users": f"recommend --workdir={live} --all_users {output}/users.csv",
        "recommend, similar lists": f"recommend --workdir={live} --all_lists {output}/lists.csv",
        "embeddings": f"embeddings --workdir={live} {output}/vectors",
        "export": f"export {data} {output}/split",
        "compare": f"compare --configs=pif,list_knn --seeds=0 --trials=2 {data} --workdir={run}-compare",
        "sweep": f"sweep --config=list_knn --trials=2 {data} --workdir={run}-sweep",
        "train, ratings": f"train --config=als --config.task=predict_ratings {data} --workdir={run}-ratings",
        "predict": f"predict --workdir={run}-ratings {pairs} {output}/ratings.csv",
    }
    return {label: measure_command(*command.split()) for label, command in commands.items()}


def measure_http(directory: Path) -> Measurements:
    """Returns the mean time of a request to each endpoint, and the server's memory."""
    settings = {"train.rounds": 1, "refit": False, "report.enabled": False}
    data, list_settings, rating_settings = (
        directory / "parquet",
        {"model.steps": 1},
        {"task": "predict_ratings"},
    )
    run = listrec.train("lire_plus", data, workdir=directory / "served", settings=settings | list_settings)
    ratings = listrec.train(
        "als", data, workdir=directory / "served-ratings", settings=settings | rating_settings
    )
    user_id, list_id, item_id = run.users[0], run.lists.list_id[0], run.items.item_id[0]
    requests = {
        "recommend": ("POST", "recommend", {"users": user_id}),
        "recommend, with reasons": ("POST", "recommend", {"users": user_id, "explain": True}),
        "recommend, cold start": ("POST", "recommend", {"items": [item_id]}),
        "similar_lists": ("POST", "similar_lists", {"list_id": list_id}),
        "lists_for_item": ("POST", "lists_for_item", {"item_id": item_id}),
        "add a list": ("PUT", "lists/added", {"items": [item_id]}),
        "withdraw": ("DELETE", "lists/added", None),
    }
    rating_requests = {"predict": ("POST", "predict", {"pairs": [{"user_id": user_id, "item_id": item_id}]})}
    return measure_endpoints(run.workdir, requests) | measure_endpoints(ratings.workdir, rating_requests)


def measure_endpoints(workdir: Path, requests: dict[str, tuple[str, str, Any]]) -> Measurements:
    """`requests` has the method, the path and the body, by label."""
    command = sys.executable, "-m", "listrec_jax.cli", "serve", f"--workdir={workdir}", "--port=PORT"
    opener, usages = urllib.request.build_opener(urllib.request.ProxyHandler({})), {}
    with start_server(*command, LISTREC_TOKEN="benchmark") as (port, server):
        for label, (method, path, body) in requests.items():
            headers = {"Content-Type": "application/json", "Authorization": "Bearer benchmark"}
            content = body and json.dumps(body).encode()
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/{path}", content, headers, method=method
            )
            usage = measure_warm_call(lambda: [opener.open(request).read() for _ in range(REQUEST_COUNT)])  # noqa: B023
            usages[label] = {
                "seconds": usage["seconds"] / REQUEST_COUNT,
                "GiB": server.memory_info().rss / 2**30,
            }
    return usages


def benchmark_first_minute(directory: Path) -> None:
    print_header("a new user's first commands", "")
    print_row("listrec --help", format_usage(measure_command("--help")))
    print_row(
        "the demo", format_usage(measure_command("train", "--config=lire", f"--workdir={directory}/demo"))
    )
    print_row(
        "one answer",
        format_usage(measure_command("recommend", f"--workdir={directory}/demo", "--users=u0001")),
    )


def list_jobs(parts: list[str], models: list[str]) -> Iterator[tuple[str, Callable[[Path], Measurements]]]:
    task_models = {"recommend_lists": MODELS} if "models" in parts else {}
    if "tasks" in parts:
        task_models |= TASK_MODELS
    for task, names in task_models.items():
        for name in filter(models.__contains__, names):
            yield f"{task}, {name}", functools.partial(measure_model, name, task)
    for part, measure in {
        "readers": measure_readers,
        "commands": measure_commands,
        "http": measure_http,
    }.items():
        if part in parts:
            yield part, measure


def measure_sizes(measure: Callable[[Path], Measurements], directories: list[Path]) -> list[Measurements]:
    return [measure(directory) for directory in directories]


def benchmark_shape(
    shape: str, parts: list[str], models: list[str], directory: Path
) -> list[tuple[object, ...]]:
    """Prints a row for each feature, and returns the rows that grow by more than `MAX_GROWTH`."""
    directories, excessive_rows = [directory / shape / str(scale) for scale in SCALES], []
    for scale, input_directory in zip(SCALES, directories, strict=True):
        write_inputs(shape, scale, input_directory)
    print_header(shape, *(f"{scale}×" for scale in SCALES), "time ratio", "memory ratio")
    for title, measure in list_jobs(parts, models):
        small, large = run_in_subprocess(measure_sizes, measure, directories)
        for label in small:
            time_ratio = large[label]["seconds"] / max(small[label]["seconds"], MIN_COMPARED_SECONDS)
            memory_ratio = large[label]["GiB"] / small[label]["GiB"]
            row = (
                f"{title}: {label}",
                format_usage(small[label]),
                format_usage(large[label]),
                time_ratio,
                memory_ratio,
            )
            print_row(*row)
            if max(time_ratio, memory_ratio) > MAX_GROWTH:
                excessive_rows.append((shape, *row))
    return excessive_rows


def main() -> None:
    parts = ["first_minute", "readers", "models", "tasks", "commands", "http"]
    options = parse_options(__doc__, parts=parts, shapes=["regular"], models=MODELS)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    with tempfile.TemporaryDirectory() as name:
        if "first_minute" in options.parts:
            benchmark_first_minute(Path(name))
        rows = [
            row
            for shape in options.shapes
            for row in benchmark_shape(shape, options.parts, options.models, Path(name))
        ]
    print_header(
        f"growth above {MAX_GROWTH}", "feature", *(f"{scale}×" for scale in SCALES), "time", "memory"
    )
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
