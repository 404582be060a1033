"""Each file format gives the right rows, or an error that names the file, line and cause."""

import gzip
import lzma
import re
import unicodedata
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from support import CASES

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data.readers import formats, json_lines
from listrec_jax.data.readers.columns import ColumnSpec

CSV_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 3),
    "header words": lambda text: text.replace("list_id,item_id", " List ID ,ITEM-ID"),
    "spaces": lambda text: text.replace(",", ", "),
    "empty rows": lambda text: text.replace("\n", "\n\n   \n,,\n", 2),
    "separator rows": lambda text: text + ",,\n,,\n",
    "title": lambda text: "Our lists, exported\n\n" + text,
    "title and crlf": lambda text: ('"Our lists"\n\n' + text).replace("\n", "\r\n"),
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "no final newline": str.rstrip,
    "repeated header": lambda text: text.replace("poems", "list_id,item_id,position\npoems"),
    "concatenated exports": lambda text: text + '\ufeff"List ID",Item ID,Position\r\nspies,7,2\r\n',
    "quoted tabs": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).replace(",", "\t"),
    "text formulas": lambda text: text.replace("007", '"=""007"""'),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "rows reversed": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
}


def write_compressed(path, content):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, content)
            archive.writestr(f"__MACOSX/._{path.stem}", b"\0")
    elif path.suffix == ".xz":
        path.write_bytes(lzma.compress(content))
    else:
        with pa.output_stream(path) as stream:
            stream.write(content)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_dataset(directory, bookclub_fingerprint, variant):
    path = directory / "list_items.csv"
    path.write_bytes(CSV_VARIANTS[variant](path.read_text("utf-8")).encode())
    assert listrec.read(directory).fingerprint == bookclub_fingerprint


@pytest.mark.parametrize("suffix", ["tsv", "CSV", "jsonl", "parquet", "snappy.parquet", "feather", "orc"])
@pytest.mark.parametrize("compression", ["", ".gz"])
def test_every_format_gives_the_same_dataset(
    tmp_path, bookclub_frames, bookclub_fingerprint, suffix, compression
):
    for name, frame in bookclub_frames.items():
        path = tmp_path / f"{name}.{suffix}"
        if suffix == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        elif suffix in ("tsv", "CSV"):
            frame.to_csv(path, index=False, sep="\t" if suffix == "tsv" else ",")
        else:
            getattr(frame, f"to_{path.suffix[1:]}")(path)
        if compression:
            path.with_name(path.name + compression).write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    assert listrec.read(tmp_path).fingerprint == bookclub_fingerprint


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".zst", ".lz4", ".xz", ".zip"])
def test_compressed_table_is_read_unless_truncated(directory, bookclub_fingerprint, suffix):
    plain_path, path = directory / "list_items.csv", directory / f"list_items.csv{suffix}"
    write_compressed(path, plain_path.read_bytes() + b"spies,7,2\n" * 5000)
    plain_path.unlink()
    assert listrec.read(directory).fingerprint == bookclub_fingerprint
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ListrecError, match=f"list_items.csv{suffix} cannot be read"):
        listrec.read(directory)


def test_zip_with_two_tables_is_an_error(directory):
    with zipfile.ZipFile(directory / "items.csv.zip", "w") as archive:
        archive.writestr("a.csv", "item_id\n7\n")
        archive.writestr("b.csv", "item_id\n007\n")
    with pytest.raises(ListrecError, match="must hold one file"):
        listrec.read(directory)


def test_stray_quotes_in_tsv_are_literal():
    assert listrec.read(CASES / "tsv-quotes").counts.items() >= {"list_items": 5, "lists": 4}.items()
    table = formats.read_table(CASES / "tsv-quotes" / "list_items.tsv", ColumnSpec(["title"]))
    expected = ['"Low Tide', "The Reef", "Crag", 'Harbour Mix 12"', "Back Lane"]
    assert table.get_text("title").to_pylist() == expected


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("title", ['12" mix', '"Heroes"', "a\tb,c", "one, two\nthree, four\nfive, six"])
def test_quoted_field_is_unquoted(tmp_path, separator, title):
    frame = pd.DataFrame({"list_id": ["a", "b"], "title": [title, "plain"]})
    frame.to_csv(tmp_path / "lists.csv", sep=separator, index=False)
    table = formats.read_table(tmp_path / "lists.csv", ColumnSpec(["list_id", "title"]))
    assert table.get_text("title").to_pylist() == [title, "plain"]


def test_row_that_starts_with_a_column_name_is_not_a_header(directory, get_item_ids):
    with (directory / "list_items.csv").open("a") as file:
        file.write("list_id,7,1\nposition,position,1\n")
    dataset = listrec.read(directory)
    assert (get_item_ids(dataset, "list_id"), get_item_ids(dataset, "position")) == (["7"], ["position"])


def test_json_numbers_stay_as_written(directory):
    (directory / "user_items.csv").unlink()
    lines = '{"user_id": "u2", "item_id": 7}\n{"user_id": "u2", "item_id": 7.0}\n'
    (directory / "user_items.jsonl").write_text(lines)
    assert listrec.read(directory).counts["user_items"] == 2


def test_json_batches_may_differ_in_keys_and_types(directory, monkeypatch):
    monkeypatch.setattr(json_lines, "_BATCH_SIZE", 1)
    (directory / "lists.csv").unlink()
    lines = (
        '{"list_id": "spies", "owner_id": NaN}\n\n{"list_id": ["poems", "empty"], "recommendable": false}\n'
    )
    (directory / "lists.jsonl").write_text(lines)
    dataset = listrec.read(directory)
    assert dataset.catalog.lists.ids.filter(~dataset.catalog.recommendable).to_pylist() == ["empty", "poems"]
    assert dataset.catalog.owned.nnz == 0
    (directory / "lists.jsonl").write_text(lines + '{"list_id": "voyages", "recommendable": 2}\n')
    with pytest.raises(ListrecError, match="line 4: recommendable '2'"):
        listrec.read(directory)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list_items.csv", b"list_id,thing\nspies,7\n", "line 1: there is no column 'item_id'"),
        ("list_items.csv", b"list_id,item_id\nspies,7\n\nspies,\n", "line 4: item_id is empty"),
        ("list_items.csv", b"list_id,item_id\nlist_id,item_id\nspies,\n", "line 3: item_id is empty"),
        ("list_items.csv", b"list_id,item_id\nspies,7\nitem_id,list_id\n7,poems\n", "line 3: the header"),
        ("list_items.csv", b"list_id,item_id,position\nspies,7,first\n", "line 2: position 'first' is not a"),
        ("list_items.csv", b"list_id,item_id\nspies,7\nspies,caf\xe9\n", "line 3: the text is not UTF-8"),
        ("list_items.csv", "list_id,item_id\nspies,7\n".encode("utf-16"), "line 1: the text is not UTF-8"),
        ("list_items.csv", b"list_id,item_id\nspies,7,8\n", "line 2: 3 fields, not 2"),
        ("list_items.tsv", b"list_id\titem_id\nspies\t7\npoems\n", "line 3: 1 fields, not 2"),
        ("list_items.csv", b"", "is empty"),
        ("lists.csv", b'list_id,title\nspies,"Open\npoems,Poems\n', "line 2: a quote"),
        ("lists.csv", b'list_id,title\nspies,"Open\npoems,Poems\nempty,12"\n', "line 2: a quote joins 3"),
        ("lists.csv", b"list_id,recommendable\nspies,maybe\n", "line 2: recommendable 'maybe'"),
        ("lists.csv", b"list_id,recommendable\nspies,yes\nspies,no\n", "line 3.*contradicts"),
        ("lists.csv", b"list_id,owner_id\nspies,u1\nspies,u2\n", "line 3: owner_id 'u2' contradicts"),
        ("lists.jsonl", rb'{"list_id": "spies", "title": "\ud83d"}', "line 1: title is invalid"),
        ("lists.jsonl", rb'{"list_id": "\ud83d"}', "line 1: list_id is invalid"),
        ("lists.jsonl", b'{"list_id": {"id": 1}}', "line 1: list_id is invalid"),
        ("lists.jsonl", b'{"list_id": "spies", "owner_id": []}', "owner_id must be one value"),
        ("lists.jsonl", b'{"list_id": "spies"}\n{"list_id"', "line 2: not JSON"),
        ("lists.parquet", b"list_id\nspies\n", "cannot be read"),
        ("user_lists.csv", b"user_id,list_id,split\nu2,spies,tset\n", "line 2: split 'tset'"),
        ("user_lists.csv", b"user_id,list_id,rating\nu2,spies,\nu2,poems,good\n", "line 3: rating 'good'"),
        ("user_lists.csv", b"user_id,list_id\nu2,17\n", "no list_id in common"),
        ("user_items.csv", b"user_id,item_id\nu2,B0001\n", "no item_id in common"),
    ],
)
def test_invalid_table_error_names_the_file_and_cause(directory, name, content, message):
    (directory / name).with_suffix(".csv").unlink()
    (directory / name).write_bytes(content)
    with pytest.raises(ListrecError, match=f"{name}.*{message}"):
        listrec.read(directory)
