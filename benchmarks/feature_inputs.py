"""The generated inputs of `features.py`. Each shape has a size that grows in proportion to `scale`."""

from collections.abc import Callable

import numpy as np
import pandas as pd

import listrec_jax as listrec

type Tables = dict[str, pd.DataFrame]

SEED = 7  # No default was chosen on data from this seed.


def generate_tables(users: int, lists: int, items: int) -> Tables:
    """Returns tables that suit every task: `user_items` has ratings, and the lists have owners."""
    sizes = {"list_length": 20, "items_per_user": 20, "lists_per_user": 10}
    tables = listrec.generate(users=users, lists=lists, items=items, seed=SEED, **sizes).tables
    rng, user_items = np.random.default_rng(SEED), tables["user_items"]
    return tables | {
        "user_items": user_items.assign(rating=rng.integers(1, 6, len(user_items))),
        "lists": tables["lists"].assign(owner_id=rng.choice(user_items.user_id, lists)),
    }


def generate_regular(scale: int) -> Tables:
    return generate_tables(1500 * scale, 400 * scale, 2000 * scale)


def generate_long_ids(scale: int) -> Tables:
    prefix = "https://example.org/" + "shelves/" * 20
    return {
        name: table.apply(lambda column: prefix + column if column.name.endswith("_id") else column)
        for name, table in generate_regular(scale).items()
    }


def add_full_row(tables: Tables, table_name: str, id_column: str) -> Tables:
    """Returns `tables` in which the first list or user of `table_name` has every item."""
    table = tables[table_name]
    rows = table.iloc[[0] * len(tables["items"])].assign(item_id=tables["items"].item_id.to_numpy())
    return tables | {table_name: pd.concat([table, rows]).drop_duplicates([id_column, "item_id"])}


SHAPES: dict[str, Callable[[int], Tables]] = {
    "regular": generate_regular,
    "wide": lambda scale: generate_tables(1000 * scale, 2000 * scale, 2000 * scale),
    "tall": lambda scale: generate_tables(4000 * scale, 20 * scale, 500 * scale),
    "long_ids": generate_long_ids,
    "huge_list": lambda scale: add_full_row(generate_regular(scale), "list_items", "list_id"),
    "huge_user": lambda scale: add_full_row(generate_regular(scale), "user_items", "user_id"),
}
