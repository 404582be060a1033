"""The optional columns of `lists`: descriptions and attributes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.data.text import hash_words

TABLES = {
    "list_items": pd.DataFrame({"list_id": ["a", "b", "c"], "item_id": ["x", "y", "y"]}),
    "user_items": pd.DataFrame({"user_id": ["ann"], "item_id": ["x"]}),
}
LISTS = pd.DataFrame(
    {"list_id": ["b", "a"], "title": ["Sea", "Sky"], "description": ["Deep, blue", None], "Year": [7, None]}
)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_descriptions_and_attributes_are_read_from_files(tmp_path, suffix):
    for name, table in TABLES.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    write_table = {
        "csv": LISTS.to_csv,
        "parquet": LISTS.to_parquet,
        "jsonl": lambda path, index: LISTS.to_json(path, orient="records", lines=True),
    }[suffix]
    write_table(tmp_path / f"lists.{suffix}", index=False)
    dataset = listrec.read(tmp_path, list_attributes=["year"])
    assert dataset.catalog.list_texts.to_pylist() == ["Sky", "Sea Deep, blue", ""]
    assert dataset.catalog.categories["year"].code_by_text == {"7": 0}
    assert dataset.catalog.categories["year"].memberships.toarray().tolist() == [[0], [1], [0]]
    assert len(dataset.table_rows["list"].ids) == 2
    assert splits.build_feedback(dataset).list_words.sum(axis=1).tolist() == [1, 3, 0]


def test_fingerprint_covers_optional_columns_only_if_they_are_used():
    def get_fingerprint(lists, **options):
        return listrec.from_frames(**TABLES, lists=lists, **options).fingerprint

    plain = get_fingerprint(LISTS[["list_id", "title"]])
    assert get_fingerprint(LISTS.assign(description="")) == plain
    assert get_fingerprint(LISTS).keys() - plain.keys() == {"descriptions"}
    first, second = (get_fingerprint(LISTS.assign(Year=year), list_attributes="year") for year in (1, 2))
    assert [table for table in first if first[table] != second[table]] == ["attributes"]


@pytest.mark.parametrize(
    ("lists", "names", "message"),
    [
        (LISTS, ["genre"], "no such column in lists"),
        (None, ["genre"], "no such table"),
        (LISTS, ["Title"], "standard column"),
        (LISTS, [3], "must be column names"),
        (LISTS.assign(tags=[[["a"]], [["b"]]]), ["tags"], "one value"),
        (pd.concat([LISTS, LISTS.assign(Year=8)]), ["year"], "contradicts"),
        (LISTS.assign(is_private=True), ["is_private"], "seems to restrict"),
    ],
)
def test_invalid_attribute_is_an_error(lists, names, message):
    with pytest.raises(listrec.ListrecError, match=message):
        listrec.from_frames(**TABLES, lists=lists, list_attributes=names)


def test_edited_data_has_the_words_of_its_texts():
    data = splits.build_feedback(listrec.from_frames(**TABLES, lists=LISTS))
    assert data.has_known_words.tolist() == [True, True, False]
    texts = pa.array(["Sky", "Lake", "", "blue sky", "deep"], pa.large_string())
    edited = data.with_list_items({1: [0], 3: [], 4: []}, np.arange(5), texts)
    assert (edited.list_words != hash_words(texts)).nnz == 0
    assert edited.is_added.tolist() == [False, False, False, True, True]
    # "deep" has left the text of list 1, but the model was trained with it. "Lake" is new.
    assert edited.has_known_words.tolist() == [True, False, False, True, True]
