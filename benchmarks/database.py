"""Reads ten million rows from PostgreSQL and from CSV, each in a new process, and stores events there.

`--url` is an empty database, such as postgresql://USER@127.0.0.1/DB.
"""

import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psycopg
import timing

import listrec_jax as listrec

EVENT_BATCH_SIZE, EVENT_BATCH_COUNT = 100, 100


def write_tables(directory: Path, url: str, row_count: int) -> None:
    rng = np.random.default_rng(0)
    id_counts = {"user_id": row_count // 20, "list_id": row_count // 100, "item_id": row_count // 20}
    tables = {"list_items": ("list_id", "item_id"), "user_lists": ("user_id", "list_id")}
    with psycopg.connect(url) as connection:
        for table, names in tables.items():
            columns = {
                name: name[0] + pd.Series(rng.integers(id_counts[name], size=row_count // 2)).astype(str)
                for name in names
            }
            pd.DataFrame(columns).to_csv(directory / f"{table}.csv", index=False)
            connection.execute(f"CREATE TABLE {table} ({names[0]} text, {names[1]} text)")
            with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy:
                copy.write((directory / f"{table}.csv").read_bytes())


def measure_reading(path: str) -> timing.Usage:
    return timing.measure_call(functools.partial(listrec.read, path))


def measure_events(directory: Path, store: str | None) -> float:
    """Returns the events a second."""
    data = listrec.generate(users=1000, lists=300, items=3000, list_length=20).dataset()
    listrec.publish(
        listrec.train("pif", data, workdir=directory / "run").workdir,
        to=directory / "live",
        store=store,
        force=True,
    )
    run = listrec.load(directory / "live", store=store)
    events = pd.DataFrame({"kind": "follow", "list_id": run.lists.list_id[:EVENT_BATCH_SIZE]})
    seconds = timing.time_call(
        lambda: [
            run.record_events(events.assign(user_id=f"new{index}")) for index in range(EVENT_BATCH_COUNT)
        ]
    )
    return EVENT_BATCH_SIZE * EVENT_BATCH_COUNT / seconds


def main() -> None:
    options = timing.parse_options(__doc__, url=[""], rows=[10_000_000])
    with tempfile.TemporaryDirectory() as directory:
        write_tables(Path(directory), options.url[0], options.rows[0])
        paths = {"CSV": directory, "PostgreSQL": options.url[0]}
        runs = [
            [timing.run_in_subprocess(measure_reading, path) for path in paths.values()] for _ in range(3)
        ]
        timing.print_header("source", "seconds", "GiB")
        for name, usages in zip(paths, zip(*runs, strict=True), strict=True):
            timing.print_row(
                name, *(statistics.median(usage[key] for usage in usages) for key in ("seconds", "GiB"))
            )
        timing.print_header("log", "events/s")
        for name, store in (("SQLite", None), ("PostgreSQL", options.url[0])):
            timing.print_row(name, measure_events(Path(directory, name), store))


if __name__ == "__main__":
    main()
