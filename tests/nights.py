"""The small tables as they were on an earlier night, and helpers for tests of nightly operation."""

import functools

import numpy as np
import support

import listrec_jax as listrec

NEW_USER, NEW_LIST, NEW_ITEM = (
    "u003",
    "l002",
    "i004",
)  # Their ids sort early, so they shift the other indices.


@functools.cache
def make_old_tables():
    """Returns `support.make_small_tables()` without a fifth of the feedback, a user, a list and an item."""
    rng, tables = np.random.default_rng(0), {}
    for name, table in support.make_small_tables().items():
        is_new = table.isin([NEW_USER, NEW_LIST, NEW_ITEM]).any(axis=1)
        if name.startswith("user_"):
            is_new |= rng.random(len(table)) < 0.2
        tables[name] = table[~is_new]
    return tables


def make_old_dataset(**tables):
    return listrec.from_frames(**make_old_tables() | tables)


def make_new_dataset(**tables):
    return listrec.from_frames(**support.make_small_tables() | tables)


def get_pairs(table, column="list_id"):
    return set(zip(table.user_id, table[column], strict=True))


def get_new_follows():
    """Returns the (user, list) ids that only the newer tables have, and that can be recommended."""
    pairs = get_pairs(support.make_small_tables()["user_lists"]) - get_pairs(make_old_tables()["user_lists"])
    return {pair for pair in pairs if pair[1] != support.PRIVATE and pair != (support.OWNER, support.OWNED)}


def get_matrix_pairs(matrix, users, targets):
    """Returns the ids of the entries of `matrix`, given the vocabularies of its rows and columns."""
    rows, columns = matrix.nonzero()
    return set(zip(users.ids.take(rows).to_pylist(), targets.ids.take(columns).to_pylist(), strict=True))


def remove_list_row(list_id):
    return support.make_small_tables()["lists"].query("list_id != @list_id")


def get_recommended_lists(workdir):
    return set(listrec.load(workdir).recommend(all_users=True, k=support.SMALL["lists"]).list_id)
