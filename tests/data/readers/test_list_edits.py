import pytest

from listrec_jax import ListrecError
from listrec_jax.data.readers.list_edits import ListEdits, read_list_edits


def test_list_attributes_may_be_given_in_any_row(tmp_path):
    rows = [
        "list_id,item_id,position,title,owner_id,recommendable",
        "a,x,2,,,",
        "a,y,1,Sea,ann,no",
        "b,x,1,,,",
    ]
    (tmp_path / "edits.csv").write_text("\n".join(rows))
    expected = ListEdits({"a": ["y", "x"], "b": ["x"]}, {"a": "Sea"}, {}, {"a": "ann"}, {"a": False}, {})
    assert read_list_edits(tmp_path / "edits.csv") == expected


@pytest.mark.parametrize(
    ("column", "message"),
    [
        *[(column, f"line 3: {column} '0' contradicts") for column in ("title", "owner_id", "recommendable")],
        *[(column, f"'{column}' seems to restrict") for column in ("is_private", "owner")],
    ],
)
def test_contradiction_or_unapplied_restriction_is_an_error(tmp_path, column, message):
    (tmp_path / "edits.csv").write_text(f"list_id,item_id,{column}\na,x,1\na,y,0\n")
    with pytest.raises(ListrecError, match=message):
        read_list_edits(tmp_path / "edits.csv")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("edits.csv", "list_id,item_id,position,description,year\na,,,Sea,2020\nb,x,1,,\n"),
        (
            "edits.jsonl",
            '{"list_id": "a", "item_id": [], "description": "Sea", "year": 2020}\n'
            '{"list_id": "b", "item_id": ["x"]}\n',
        ),
    ],
)
def test_list_with_only_text_and_attributes(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    expected = ListEdits({"a": [], "b": ["x"]}, {}, {"a": "Sea"}, {}, {}, {"a": {"year": "2020"}})
    assert read_list_edits(tmp_path / name, ["year"]) == expected


@pytest.mark.parametrize(("row", "column"), [("a,,1,", "item_id"), ("a,x,,Sea", "position")])
def test_missing_item_without_text_or_missing_position_is_an_error(tmp_path, row, column):
    (tmp_path / "edits.csv").write_text(f"list_id,item_id,position,title\nb,x,1,\n{row}\n")
    with pytest.raises(ListrecError, match=f"line 3: {column} is empty"):
        read_list_edits(tmp_path / "edits.csv")
