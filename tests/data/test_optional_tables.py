"""The tables `friends`, `users` and `impressions`, and the encoding of attributes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data import splits, task_mapping, tasks
from listrec_jax.data.features import AttributeEncoder, hash_attributes

BASE = {"list_items.csv": "list_id,item_id\na,1\nb,2\n", "user_items.csv": "user_id,item_id\nann,1\nbob,2\n"}


def read_files(directory, files, **options):
    for name, text in (BASE | files).items():
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return listrec.read(directory, **options)


def encode_texts(training, texts):
    encoder = AttributeEncoder.from_attributes(hash_attributes({"x": pa.array(training)}))
    return encoder.encode_attributes(hash_attributes({"x": pa.array(texts)}), len(texts)).toarray()


@pytest.mark.parametrize(
    "files",
    [
        {"users.csv": "id,email\n1,a@example.org\n"},
        {"users.csv": "user_id,deleted\nzed,true\n,\n"},
        {"users.xlsx": b"PK\x03\x04", "friends.xlsx": b"PK\x03\x04"},
        {"friends.csv": "name,phone\nann,1\n"},
        {"friends.csv": "user_id,friend_id\nx,y\n"},
        {"friends.csv": "", "impressions.parquet": b"broken"},
        {"friends.csv": "a\n", "friends.tsv": "b\n", "friend.csv": "user_id,friend_id\nann,bob\n"},
        {"impressions.csv": "date,count\n2026-01-01,5\n"},
        {"impressions.csv": "user_id,clicked,page\nzed,1,home\n"},
    ],
)
def test_unrelated_files_change_nothing(tmp_path, files):
    expected = read_files(tmp_path, {}).fingerprint
    assert read_files(tmp_path, files).fingerprint == expected


def test_friends_are_directed_distinct_and_known(tmp_path):
    friends = "User ID,Friend ID\nann,bob\nann,bob\nann,ann\nann,zed\ncy,ann\n"
    dataset = read_files(tmp_path, {"friends.csv": friends})
    assert dataset.catalog.users.ids.to_pylist() == ["ann", "bob", "cy"]
    assert dataset.catalog.profiles.friends.toarray().tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 0]]
    assert sorted(dataset.notes.values()) == [1, 1, 1] and dataset.counts["friends"] == 2
    assert "friends" not in listrec.read(tmp_path, {"friends": "-"}).counts


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"friends.csv": "user_id,friend_id\nann,bob\nbob,\n"}, {}, "line 3: friend_id is empty"),
        ({"pals.csv": "user_id,pal\nann,bob\n"}, {"names": {"friends": "pals"}}, "no column 'friend_id'"),
        ({}, {"user_attributes": ["age"]}, "no such table"),
        ({"users.csv": "user_id,age\nzed,3\n"}, {"user_attributes": ["age"]}, "no user_id in common"),
        ({"users.csv": "user_id,age\nann,3\n"}, {"user_attributes": ["sex"]}, "no such column in users"),
        (
            {"users.csv": "user_id,age\nann,3\nann,47\n"},
            {"user_attributes": ["age"]},
            "line 3: age contradicts",
        ),
        ({}, {"context": ["slot"]}, "no such column in impressions"),
        ({}, {"context": ["age"], "user_attributes": ["age"]}, "both name 'age'"),
    ],
)
def test_invalid_tables_raise(tmp_path, files, options, message):
    with pytest.raises(ListrecError, match=message):
        read_files(tmp_path, files, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,item_id,clicked\nann,1,1\nann,2,\n", "line 3: clicked is empty"),
        ("user_id,item_id,clicked\nann,1,1\nann,2,7\n", "line 3: clicked '7' is not one of"),
        ("user_id,item_id,clicked\nann,1,1\n", "with and without a click"),
        ("user_id,item_id,list_id,clicked\nann,1,a,1\n", "has both"),
    ],
)
def test_invalid_impressions_fail_only_their_task(tmp_path, text, message):
    dataset = read_files(tmp_path, {"impressions.csv": text})
    task_mapping.map_dataset(dataset, tasks.RECOMMEND_ITEMS)
    with pytest.raises(ListrecError, match=message):
        task_mapping.map_dataset(dataset, tasks.PREDICT_CLICKS)


@pytest.mark.parametrize("table_name", ["friends", "impressions", "list_items", "user_items", "user_lists"])
def test_empty_id_column_is_reported(table_name, caplog):
    tables = listrec.generate(**support.SMALL, friends_per_user=2, impressions_per_user=2).tables
    for column in tables[table_name].filter(like="_id"):
        caplog.clear()
        try:
            dataset = listrec.from_frames(**tables | {table_name: tables[table_name].assign(**{column: ""})})
            message = caplog.text + str(dataset.task_errors)
        except ListrecError as error:
            message = str(error)
        assert table_name in message and column in message


def test_row_order_and_format_do_not_change_the_data(tmp_path):
    data = listrec.generate(
        **support.SMALL, friends_per_user=4, impressions_per_user=200, user_attributes=True
    )
    for name, table in data.tables.items():
        table.sample(frac=1, random_state=0).to_csv(tmp_path / f"{name}.csv", index=False)
    read = listrec.read(tmp_path, user_attributes=["age", "club"], context=["slot", "device"])
    first, second = (task_mapping.map_dataset(each, tasks.PREDICT_CLICKS) for each in (read, data.dataset()))
    assert first.fingerprint == second.fingerprint and {"friends", "user attributes", "impressions"} <= set(
        first.fingerprint
    )
    assert first.counts["user_lists"] == len(data.tables["impressions"])


def test_split_by_time_cuts_later_friends():
    tables, rng = support.make_small_tables(), np.random.default_rng(0)
    follows = tables["user_lists"].assign(timestamp=lambda frame: rng.permutation(len(frame)))
    friends = pd.DataFrame(
        {"user_id": "u001", "friend_id": ["u002", "u003"], "timestamp": [5, len(follows) - 1]}
    )
    split = splits.split_dataset(
        listrec.from_frames(**tables | {"user_lists": follows}, friends=friends), seed=0
    )
    assert split.train.profiles.friends.nonzero()[1].tolist() == [2] and "friends cut" in split.description
    untimed = listrec.from_frames(
        **tables | {"user_lists": follows}, friends=friends.drop(columns="timestamp")
    )
    assert "friends has no timestamps" in splits.split_dataset(untimed, seed=0).description


def test_categories_are_one_hot_and_unseen_or_rare_ones_are_empty():
    encoded = encode_texts(["a", "a", "b|a", "b", "rare", ""], ["a", "b", "a|b", "rare", "unseen", "", "5"])
    assert encoded.shape == (7, 2) and encoded.sum(axis=1).tolist() == [1, 1, 1, 0, 0, 0, 0]
    np.testing.assert_allclose(encoded[2], (encoded[0] + encoded[1]) / 2)


def test_numbers_are_interpolated_between_quantiles_at_any_scale():
    numbers = np.random.default_rng(0).lognormal(20, 3, 500)
    texts = list(map(str, numbers))
    knots = np.quantile(numbers, (np.arange(8) + 0.5) / 8)
    np.testing.assert_allclose(
        encode_texts(texts, texts) @ knots, numbers.clip(knots[0], knots[-1]), rtol=1e-5
    )
    assert encode_texts(["1", "2", "3"], ["2.0", "1e999"]).tolist() == [[0, 1, 0], [0, 0, 0]]


def test_transferred_table_gives_known_values_the_same_vectors():
    old, new = (
        hash_attributes({"x": pa.array(texts * 2)})
        for texts in (["a", "b", "1", "3"], ["b", "c", "1", "2", "3"])
    )
    old_encoder, encoder = map(AttributeEncoder.from_attributes, (old, new))
    table = np.random.default_rng(0).normal(size=(old_encoder.feature_count, 3))
    vectors = encoder.encode_attributes(new, 10) @ encoder.transfer_table(old_encoder, table)
    np.testing.assert_allclose(vectors, old_encoder.encode_attributes(new, 10) @ table)
