import sys

import pytest
from support import CASES

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data.readers import stack_exchange
from listrec_jax.data.text import tokenize_text

DUMP = CASES / "stack-exchange-2025"
POSTS = (DUMP / "Posts.xml").read_text("utf-8-sig")


@pytest.fixture
def archive_path(tmp_path):
    py7zr = pytest.importorskip("py7zr")
    with py7zr.SevenZipFile(tmp_path / "site.7z", "w") as archive:
        archive.writestr("<tags/>", "Tags.xml")
        archive.write(DUMP / "Posts.xml", "Posts.xml")
    return tmp_path / "site.7z"


def test_questions_are_items_and_tags_are_lists(get_item_ids, monkeypatch):
    monkeypatch.setitem(sys.modules, "py7zr", None)
    dataset = listrec.read(DUMP)
    catalog = dataset.catalog
    assert catalog.lists.ids.to_pylist() == [".net", "c++", "keyboard"]
    assert get_item_ids(dataset, "keyboard") == ["2", "1"]
    assert (catalog.users.ids.to_pylist(), catalog.items.ids.to_pylist()) == (["10", "30"], ["1", "2"])
    assert list(zip(dataset.consumed.users, dataset.consumed.targets, strict=True)) == [
        (0, 0),
        (0, 1),
        (1, 1),
    ]
    words = " ".join(tokenize_text(dataset.corpus.texts[1].as_py()))
    assert words == "switching tabs which key switches tabs press control and then the key"
    assert not dataset.is_research_layout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_fabricated_and_deleted_posts_are_dropped(tmp_path, monkeypatch, encoding):
    expected = listrec.read(DUMP).fingerprint
    attributes = 'CreationDate="2025-01-07T10:00:00" OwnerUserId="50" Tags="|other|" Body="&#xD83D;书"'
    rows = [
        'Id="1000000001" PostTypeId="1"',
        'Id="1000000010" PostTypeId="2" ParentId="2"',
        'Id="20" PostTypeId="1" DeletionDate="2025-02-01T00:00:00"',
        'Id="21" PostTypeId="2" ParentId="20"',
        'Id="22" PostTypeId="2" ParentId="2" DeletionDate="2025-02-01T00:00:00"',
    ]
    text = POSTS.replace("</posts>", "".join(f"<row {row} {attributes} />\n" for row in rows) + "</posts>")
    (tmp_path / "Posts.xml").write_text(text.replace("utf-8", encoding[:6]), encoding)
    monkeypatch.setattr(stack_exchange, "_CHUNK_SIZE", 7)
    assert listrec.read(tmp_path / "Posts.xml").fingerprint == expected


def test_truncated_xml_is_an_error(tmp_path):
    (tmp_path / "Posts.xml").write_text(POSTS[: POSTS.rindex("<row")], "utf-8")
    with pytest.raises(ListrecError, match="truncated"):
        listrec.read(tmp_path)


def test_archive_is_read_unless_truncated(archive_path):
    assert listrec.read(archive_path).fingerprint == listrec.read(DUMP).fingerprint
    archive_path.write_bytes(archive_path.read_bytes()[:-40])
    with pytest.raises(ListrecError, match="truncated"):
        listrec.read(archive_path)


def test_archive_without_py7zr_is_an_error_that_names_the_python_version(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "py7zr", None)
    (tmp_path / "site.7z").touch()
    with pytest.raises(ListrecError, match=r"Python 3\.14"):
        listrec.read(tmp_path / "site.7z")
