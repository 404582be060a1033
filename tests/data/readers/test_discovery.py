"""A table or a restricting column is either read or an error, and unrelated files are ignored."""

import pandas as pd
import pytest

import listrec_jax as listrec
from listrec_jax import ListrecError

PRIVATE_LISTS = "list_id,recommendable\npoems,false\n"


def get_private_ids(dataset):
    return dataset.catalog.lists.ids.filter(~dataset.catalog.recommendable).to_pylist()


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


@pytest.mark.parametrize("name", ["lists", "lists.parquet"])
@pytest.mark.parametrize("partition_columns", [["recommendable"], ["list_id", "recommendable"]])
def test_partitioned_directory_is_read(directory, name, partition_columns):
    (directory / "lists.csv").unlink()
    lists = pd.DataFrame({"list_id": ["poems", "spies", "a/b 书"], "recommendable": [False, True, False]})
    lists.assign(title="x").to_parquet(directory / name, partition_cols=partition_columns)
    for marker in ("_SUCCESS", ".part-0.crc", "README.md"):
        write_file(directory / name / marker, "not a table")
    assert get_private_ids(listrec.read(directory)) == ["a/b 书", "poems"]


def test_directory_keeps_partition_text_and_numeric_file_order(directory, get_item_ids):
    (directory / "list_items.csv").unlink()
    write_file(directory / "list_items/list_id=poems/part-10.csv", "item_id\nNA\n")
    write_file(directory / "list_items/list_id=poems/part-2.csv", "item_id\n7\n")
    write_file(directory / "list_items/list_id=007/part-0.jsonl", '{"item_id": "007"}\n')
    dataset = listrec.read(directory)
    assert (get_item_ids(dataset, "poems"), get_item_ids(dataset, "007")) == (["7", "NA"], ["007"])
    write_file(directory / "list_items/list_id=poems/part-3.csv", "item_id,title\n7,x\n,y\n")
    with pytest.raises(ListrecError, match=r"part-3\.csv, line 3: item_id is empty"):
        listrec.read(directory)


@pytest.mark.parametrize("name", ["Lists.CSV", "LISTS.tsv", "lists/part-0.csv", "lists.csv/part-0.csv"])
def test_name_variant_is_read(directory, name):
    (directory / "lists.csv").unlink()
    write_file(directory / name, PRIVATE_LISTS)
    assert get_private_ids(listrec.read(directory)) == ["poems"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *[
            (name, "resembles the table lists")
            for name in (
                *("lists (1).csv", "list.csv", "Copy of lists.csv", "lists_2024-01-05.csv", "lsits.csv"),
                *("lists.v2.csv", "shelves.csv", "public.lists.csv", "list/part-0.csv", "lists (1).xlsx"),
                "lists.csv.bak",
            )
        ],
        *[
            (name, "format that is not read")
            for name in ("lists.xlsx", "lists.json", "lists", "lists/a.avro")
        ],
        ("lists/_SUCCESS", "holds no table files"),
        ("lists/_delta_log/0.json", "holds no table files|versioned"),
    ],
)
def test_unread_lists_table_is_an_error(directory, name, message):
    (directory / "lists.csv").unlink()
    write_file(directory / name, PRIVATE_LISTS)
    with pytest.raises(ListrecError, match=message):
        listrec.read(directory)


@pytest.mark.parametrize(
    "name", ["user_item.csv", "users_items.csv", "user_items_final.csv", "item_users.csv"]
)
def test_misnamed_user_table_is_an_error(directory, name):
    (directory / "user_items.csv").rename(directory / name)
    with pytest.raises(ListrecError, match=f"{name} resembles the table user_items"):
        listrec.read(directory)


@pytest.mark.parametrize("name", ["user_lists (1).csv", "user_lists_test.csv", "user_lists.tsv"])
def test_second_file_of_a_table_is_an_error_unless_one_is_chosen(directory, bookclub_fingerprint, name):
    write_file(directory / name, "user_id,list_id\nu1,poems\n")
    with pytest.raises(ListrecError, match=r"resembles|has both"):
        listrec.read(directory)
    assert listrec.read(directory, {"user_lists": "user_lists.csv"}).fingerprint == bookclub_fingerprint


def test_unrelated_files_are_ignored(directory, bookclub_fingerprint):
    files = {
        **dict.fromkeys(["README.md", "notes.txt", "items.py", "items/cover.jpg", "run/config.json"], "text"),
        **dict.fromkeys(["lists.xlsx", "lists.csv.bak", ".~lock.lists.csv#", "_lists.csv"], PRIVATE_LISTS),
        "users.csv": "user_id,name\nu1,Ann\n",
        "item_ids.csv": "item_index,item_id\n0,7\n",
        "list_ids.csv": "list_index,list_id\n0,poems\n",
        "similar_lists.csv": "rank,list_id,title,score\n1,poems,Poems,0.5\n",
        "user_lists_recommended.csv": "user_id,rank,list_id,score\nu1,1,poems,0.5\n",
        "new_lists.csv": "list_id,item_id,recommendable\nnew,7,false\n",
        "blocked_lists.csv": "list_id\npoems\n",
        "other.parquet": "not Parquet",
    }
    for name, text in files.items():
        write_file(directory / name, text)
    assert listrec.read(directory).fingerprint == bookclub_fingerprint


def test_names_map_tables_and_columns(directory, bookclub_frames, bookclub_fingerprint, caplog):
    (directory / "user_lists.csv").rename(directory / "follows.csv")
    lists = bookclub_frames["lists"].rename(columns={"list_id": "id"}).assign(x=1)
    lists.to_csv(directory / "lists.csv", index=False)
    dataset = listrec.read(directory, {"user_lists": "follows", "lists:list_id": "id"})
    assert dataset.fingerprint == bookclub_fingerprint
    assert "ignoring the columns x" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        {"recommendable": "public"},
        {"lists:owner_id": "curator"},
        {"timestamp": "created"},
        {"items:text": "summary"},
        {"items": "books"},
        {"recommendable": ""},
    ],
)
def test_absent_mapped_name_is_an_error(directory, names):
    ((key, name),) = names.items()
    with pytest.raises(ListrecError, match=f"data.names.{key} .*{name!r}"):
        listrec.read(directory, names)


@pytest.mark.parametrize(
    ("table", "name", "column"),
    [
        *[
            ("lists", name, "recommendable")
            for name in ("recomendable", "is_recommendable", "public", "Private")
        ],
        *[("lists", name, "owner_id") for name in ("owner", "owner_user_id", "ownr_id")],
        ("list_items", "recommendable", "recommendable"),
        ("list_items", "owner_id", "owner_id"),
        ("user_lists", "recommendable", "recommendable"),
    ],
)
def test_unapplied_restriction_is_an_error_unless_ignored(
    bookclub_frames, bookclub_fingerprint, table, name, column
):
    bookclub_frames[table][name] = "0"
    with pytest.raises(ListrecError, match=f"{table}: the column '{name}' seems to restrict"):
        listrec.from_frames(**bookclub_frames)
    assert listrec.from_frames(**bookclub_frames, names={column: "-"}).fingerprint == bookclub_fingerprint


@pytest.mark.parametrize("column", ["recommendable", "owner_id"])
def test_a_second_copy_of_a_restriction_is_an_error_unless_one_is_chosen(bookclub_frames, column):
    bookclub_frames["lists"][column] = "1"
    expected = listrec.from_frames(**bookclub_frames).fingerprint
    bookclub_frames["list_items"][column] = "0"
    with pytest.raises(ListrecError, match=f"list_items: the column '{column}' seems to restrict"):
        listrec.from_frames(**bookclub_frames)
    assert listrec.from_frames(**bookclub_frames, names={f"lists:{column}": column}).fingerprint == expected


def test_mapped_visibility_is_applied_and_its_negation_is_an_error(directory):
    write_file(directory / "lists.csv", "list_id,visibility,is_private\npoems,private,1\nspies,public,0\n")
    assert get_private_ids(listrec.read(directory, {"recommendable": "visibility"})) == ["poems"]
    with pytest.raises(ListrecError, match="opposite meaning"):
        listrec.read(directory, {"recommendable": "is_private"})
