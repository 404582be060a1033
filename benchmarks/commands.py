"""Times whole commands, each in a new process, beside those of another checkout.

git worktree add BASELINE 135e38f
python benchmarks/commands.py --data DATA --baseline BASELINE [--parts lists demo edits update sequences]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import update
from timing import parse_options, print_header, print_row, time_call

import listrec_jax as listrec

CHECKOUT = Path(__file__).resolve().parent.parent
EDIT_SCRIPT = """
import shutil, statistics, sys, tempfile, timeit, numpy as np, listrec_jax as listrec
with tempfile.TemporaryDirectory() as directory:
    run = listrec.load(shutil.copytree(sys.argv[1], directory, dirs_exist_ok=True))
    items, rng = run.items.item_id.to_numpy(), np.random.default_rng(0)
    add_list = lambda: run.add_lists({f"added-{rng.integers(10**9)}": rng.choice(items, 30)})
    print(statistics.median(timeit.repeat(add_list, number=1, repeat=7)))
"""
SAVE_SCRIPT = """
import sys, pathlib
sys.path.insert(0, "benchmarks")
from http_server import generate_large_dataset, save_run
save_run("lire_plus", generate_large_dataset, pathlib.Path(sys.argv[1]))
"""


def run_python(checkout: Path, *arguments: object, **variables: str) -> str:
    """Returns the output of Python with the package of `checkout`."""
    command, environment = (
        [sys.executable, *map(str, arguments)],
        os.environ | variables | {"PYTHONPATH": str(checkout)},
    )
    return subprocess.run(
        command, cwd=checkout, env=environment, check=True, capture_output=True, text=True
    ).stdout


def time_training(
    checkout: Path, *flags: str, workdir: Path | None = None, cache: str | None = None
) -> tuple[float, dict]:
    """Returns the seconds and the metrics. Without `cache`, the compilation cache is empty."""
    with tempfile.TemporaryDirectory() as directory:
        workdir = workdir or Path(directory, "run")
        arguments = "-m", "listrec_jax.cli", "train", *flags, f"--workdir={workdir}"
        seconds = time_call(lambda: run_python(checkout, *arguments, XDG_CACHE_HOME=cache or directory))
        return seconds, json.loads((workdir / "metrics.json").read_text())


def compare_lists(data: Path, baseline: Path) -> None:
    for name in ("netease", "ifashion"):
        flags = "--config=lire_plus", f"--config.data.path={data / name}"
        (seconds, metrics), (baseline_seconds, baseline_metrics) = (
            time_training(path, *flags) for path in (CHECKOUT, baseline)
        )
        recalls = f"{metrics['test']['recall@20']:.4f} and {baseline_metrics['test']['recall@20']:.4f}"
        print_row(
            f"lire_plus on {name}, to Recall@20 {recalls}",
            seconds,
            baseline_seconds,
            baseline_seconds / seconds,
        )


def compare_demo(_: Path, baseline: Path) -> None:
    runs = [[time_training(path, "--config=lire")[0] for path in (CHECKOUT, baseline)] for _ in range(3)]
    seconds, baseline_seconds = map(statistics.median, zip(*runs, strict=True))
    print_row("the demo", seconds, baseline_seconds, baseline_seconds / seconds)


def compare_edits(_: Path, baseline: Path) -> None:
    """Both checkouts edit a run that `baseline` has saved."""
    with tempfile.TemporaryDirectory() as directory:
        run_python(baseline, "-c", SAVE_SCRIPT, workdir := Path(directory, "run"))
        runs = [
            [float(run_python(path, "-c", EDIT_SCRIPT, workdir)) for path in (CHECKOUT, baseline)]
            for _ in range(3)
        ]
    seconds, baseline_seconds = map(statistics.median, zip(*runs, strict=True))
    print_row("add_lists at 100,000 lists", seconds, baseline_seconds, baseline_seconds / seconds)


def compare_update(data: Path, _: Path) -> None:
    """The third night beside the first, which trains from scratch. They share a compilation cache."""
    for name in ("youshu", "ifashion"):
        tables = update.make_tables(listrec.read(data / name), "test")
        with tempfile.TemporaryDirectory() as directory:
            times = []
            for night in range(3):
                (path := Path(directory, f"tables{night}")).mkdir()
                for table_name, table in tables.items():
                    table[table.night <= night].drop(columns="night").to_parquet(
                        path / f"{table_name}.parquet", index=False
                    )
                flags = ["--config=lire_plus", f"--config.data.path={path}"]
                parent = [f"--config.train.init_from={directory}/{night - 1}"] if night else []
                seconds = time_training(
                    CHECKOUT, *flags, *parent, workdir=Path(directory, str(night)), cache=directory
                )[0]
                times.append(seconds)
        print_row(f"an update on {name}, beside the first night", times[-1], times[0], times[0] / times[-1])


def compare_sequences(data: Path, _: Path) -> None:
    """Each time is that of training and validation, up to the round that reaches `sasrec`'s best NDCG@10."""
    flags = (
        f"--config.data.path={data / 'amazon-beauty'}",
        "--config.task=complete_lists",
        "--config.refit=false",
    )
    results = [time_training(CHECKOUT, f"--config={name}", *flags)[1] for name in ("lire_seq", "sasrec")]
    goal, times = results[1]["validation"]["ndcg@10"], []
    for metrics in results:
        rounds = [row["round"] for row in metrics["curve"] if row["ndcg@10"] >= goal]
        times.append(metrics["seconds"] * min(rounds, default=float("inf")) / len(metrics["curve"]))
    tests = " and ".join(
        f"{metrics['test']['recall@10']:.4f} / {metrics['test']['ndcg@10']:.4f}" for metrics in results
    )
    print_row(f"lire_seq beside sasrec; test Recall@10 / NDCG@10 {tests}", *times, times[1] / times[0])


if __name__ == "__main__":
    parts = {
        "lists": compare_lists,
        "demo": compare_demo,
        "edits": compare_edits,
        "update": compare_update,
        "sequences": compare_sequences,
    }
    options = parse_options(__doc__, parts=list(parts), baseline=["."])
    print_header("work", "ours, s", "baseline, s", "ratio")
    for part in options.parts:
        parts[part](options.data.resolve(), Path(options.baseline[0]).resolve())
