"""How often `publish` rejects an ordinary night.

python benchmarks/gate.py [--configs ease als] [--tasks recommend_lists] [--nights 100]

Half of the rows of generated data arrive over the nights. Each night trains, from the live model or from
scratch, and publishes.
"""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
from timing import parse_options, print_header, print_row

import listrec_jax as listrec


def count_rejections(name: str, task: str, night_count: int, *, is_update: bool) -> tuple[int, int]:
    """Returns the nights that were rejected, and those that were not compared with the live model."""
    rng, tables = np.random.default_rng(0), listrec.generate(users=1000, lists=200, items=1000).tables
    if task == "predict_ratings":
        rows = tables["user_items"]
        users, items = rows.user_id.factorize()[0], rows.item_id.factorize()[0]
        ratings = rng.normal(3 + np.sin(users) * np.cos(items) + np.cos(3 * items), 0.5)
        tables["user_items"] = rows.assign(rating=ratings.round().clip(1, 5))
    growing_tables = {key: tables[key].sample(frac=1, random_state=0) for key in ("user_lists", "user_items")}
    rejected_count = skipped_count = 0
    with tempfile.TemporaryDirectory() as directory:
        workdir, live = Path(directory, "run"), Path(directory, "live")
        for night, fraction in enumerate(np.linspace(0.5, 1, night_count + 1)):
            arrived = {key: table[: int(fraction * len(table))] for key, table in growing_tables.items()}
            settings = {"task": task, "seed": night, "report.enabled": False}
            settings["train.init_from"] = str(live) if night and is_update else None
            listrec.train(name, listrec.from_frames(**tables | arrived), workdir=workdir, settings=settings)
            try:
                checks = listrec.publish(workdir, to=live, force=not night).checks
                skipped_count += len(checks.query("name == 'live model' and result == 'skipped'"))
            except listrec.ListrecError:
                rejected_count += 1
            shutil.rmtree(workdir)
    return rejected_count, skipped_count


def main() -> None:
    options = parse_options(__doc__, configs=["ease", "als"], tasks=["recommend_lists"], nights=[100])
    print_header("config", "task", "training", "nights", "rejected", "not compared")
    cases = itertools.product(options.configs, options.tasks, options.nights, (True, False))
    for name, task, night_count, is_update in cases:
        counts = count_rejections(name, task, night_count, is_update=is_update)
        print_row(name, task, "update" if is_update else "scratch", night_count, *counts)


if __name__ == "__main__":
    main()
