import pytest

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data.dataset import TEST, TRAIN


@pytest.fixture
def attlist_directory(tmp_path):
    files = {
        "listItem_x.txt": "0\t[5, 3, 5]\n1\t[]\n2\t[3]\n",
        "train.txt": "9\t0\t1.0\n",
        "test.txt": "9\t2\t1.0\n9\t0\t1.0\n",
        "userList_x.txt": "8\t[0]\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_attlist_layout_ignores_the_file_of_all_follows(attlist_directory, get_item_ids):
    dataset = listrec.read(attlist_directory)
    assert dataset.is_research_layout
    assert get_item_ids(dataset, "0") == ["5", "3"]
    assert (dataset.counts["users"], dataset.counts["lists"]) == (1, 3)
    assert dataset.follows.split_indices.tolist() == [TRAIN, TEST]
    assert dataset.notes["pairs in two parts of the split, dropped from the later one"] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("lists.csv", "list_id,recommendable\n0,false\n", "lists.csv would be ignored"),
        ("valid.txt", "9\t2\n", "resembles validation.txt"),
        ("listItem_y.txt", "0\t[1]\n", "has both"),
        ("test.txt", "9\t2\n\t0\n", "test.txt, line 2: user_id is empty"),
    ],
)
def test_unread_or_invalid_file_is_an_error(attlist_directory, name, text, message):
    (attlist_directory / name).write_text(text)
    with pytest.raises(ListrecError, match=message):
        listrec.read(attlist_directory)


def test_names_are_an_error(attlist_directory):
    with pytest.raises(ListrecError, match=r"data\.names does not apply"):
        listrec.read(attlist_directory, {"recommendable": "public"})
