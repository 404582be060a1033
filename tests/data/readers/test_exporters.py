"""Files as databases, playlist exporters and the publishers of research data write them."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pytest
import support

import listrec_jax as listrec

LIST_ITEMS = "list_id,item_id\na,x\nb,y\nc,y\n"


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def get_contents(dataset):
    catalog = dataset.catalog
    return {
        list_id: catalog.items.ids.take(support.get_ordered_items(dataset, index)).to_pylist()
        for list_id, index in catalog.lists.index.items()
    }


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (r'"\"T\" Is for Tide"', '"T" Is for Tide'),
        (r'"5\" disk"', '5" disk'),
        (r'"12\""', '12"'),
        (r'"\"a\",\"b\""', '"a","b"'),
        (r"say \"hi\"", 'say "hi"'),
        (r"one\, two", "one, two"),
    ],
)
def test_backslash_escapes_need_the_setting_that_the_error_names(tmp_path, field, expected):
    lists = f'list_id,title\na,{field}\nb,\\N\nc,"C:\\new\\\\"\n'
    write_files(tmp_path, {"list_items.csv": LIST_ITEMS, "lists.csv": lists})
    with pytest.raises(listrec.ListrecError, match=r"lists\.csv, line 2: .*data\.escape=backslash"):
        listrec.read(tmp_path)
    assert listrec.read(tmp_path, escape="backslash").catalog.lists.titles.to_pylist() == [
        expected,
        "",
        "C:\\new\\",
    ]


def test_backslash_is_text_in_standard_csv(tmp_path):
    write_files(tmp_path, {"list_items.csv": LIST_ITEMS, "lists.csv": 'list_id,title\na,"AC\\DC, live\\"\n'})
    assert listrec.read(tmp_path).catalog.lists.titles[0].as_py() == "AC\\DC, live\\"
    write_files(tmp_path, {"lists.csv": 'list_id,title\na,"a \\""b"\n'})
    assert listrec.read(tmp_path, escape="none").catalog.lists.titles[0].as_py() == 'a \\"b'


@pytest.mark.parametrize("separator", [",", "\t"])
def test_database_null_is_missing(tmp_path, separator):
    lists = "list_id,title,owner_id,recommendable\na,\\N,\\N,\\N\nb,B,ann,f\n".replace(",", separator)
    catalog = listrec.read(write_files(tmp_path, {"list_items.csv": LIST_ITEMS, "lists.tsv": lists})).catalog
    assert (catalog.lists.titles.to_pylist(), catalog.users.ids.to_pylist()) == (["", "B", ""], ["ann"])
    assert catalog.recommendable.tolist() == [True, False, True]


def test_long_field_is_read_without_changing_the_limit_of_the_process(tmp_path):
    limit = csv.field_size_limit()
    write_files(
        tmp_path, {"list_items.csv": LIST_ITEMS, "items.csv": f'item_id,text\nx,"{"a" * limit}\nb"\n'}
    )
    assert len(listrec.read(tmp_path).corpus.texts[0].as_py()) == limit + 2
    assert csv.field_size_limit() == limit == 128 * 1024


@pytest.mark.parametrize(
    ("genres", "separator"),
    [
        (["Comedy|Drama", "Comedy", "Drama"], None),
        ([["Comedy", "Drama"], ["Comedy"], ["Drama"]], None),
        (["['Comedy', 'Drama']", '["Comedy"]', "{Drama}"], None),
        (["Comedy; Drama", "Comedy", "Drama"], ";"),
    ],
)
def test_attribute_can_have_several_values(tmp_path, genres, separator):
    tables = {
        "list_items": {"list_id": [*"abc"], "item_id": [*"xyy"]},
        "user_items": {"user_id": ["ann"], "item_id": ["x"]},
        "lists": {"list_id": [*"abc"], "genres": genres},
    }
    if separator:
        with pytest.raises(listrec.ListrecError, match="attribute_separator=';'"):
            listrec.from_frames(**tables, list_attributes="genres")
    dataset = listrec.from_frames(**tables, list_attributes="genres", attribute_separator=separator)
    run = support.train_run("pif", dataset, tmp_path)
    run.add_lists({"d": ["y"]}, attributes={"d": {"genres": ["Horror", "Comedy"]}})
    assert set(run.recommend("ann", distinct=False, where={"genres": "Comedy"}).list_id) == {"a", "b", "d"}
    assert set(run.recommend("ann", distinct=False, where={"genres": "Comedy|Drama"}).list_id) == {"a"}
    assert set(run.recommend("ann", distinct=False, max_per={"genres": 1}).list_id) == {"a"}


@pytest.mark.parametrize("metadata", ["", "List export v7\nDate,Name,URL\n2024-01-31,Mine,list-url\n\n"])
def test_each_file_without_list_id_is_one_list(tmp_path, metadata):
    files = {
        "list_items/Road trip.csv": f"{metadata}Position,Name,Year,URL\n2,B,1,y\n1,A,1,x\n",
        "list_items/vol. 2.csv": f"{metadata}Position,Name,Year,URL\n1,C,1,z\n",
    }
    dataset = listrec.read(write_files(tmp_path, files), {"item_id": "URL"})
    assert get_contents(dataset) == {"Road trip": ["x", "y"], "vol. 2": ["z"]}


@pytest.mark.parametrize("names", [("part-00000.csv", "part-00001.csv"), ("a.csv", "a.tsv")])
def test_parts_of_a_table_and_equal_names_are_not_lists(tmp_path, names):
    write_files(tmp_path / "list_items", dict.fromkeys(names, "shelf,item_id\na,x\n"))
    with pytest.raises(listrec.ListrecError, match=r"no column 'list_id'|would both be the list"):
        listrec.read(tmp_path)


GENRE_FLAGS = "|".join("0000010010000000000")
MOVIELENS = {
    "100k": {
        "u.data": "1\t10\t4\t881250949\n2\t20\t3\t881250950\n",
        "u.item": f"10|Misérables, Les (1995)|01-Jan-1995||url|{GENRE_FLAGS}\n".encode("latin-1"),
        "u.user": "1|24|M|technician|85711\n",
    },
    "1m": {
        "ratings.dat": "1::10::4::881250949\n2::20::3::881250950\n",
        "movies.dat": "10::Misérables, Les (1995)::Comedy|Drama\n".encode("latin-1"),
    },
    "latest": {
        "ratings.csv": "userId,movieId,rating,timestamp\n1,10,4.0,881250949\n2,20,3.0,881250950\n",
        "movies.csv": 'movieId,title,genres\n10,"Misérables, Les (1995)",Comedy|Drama\n',
        "tags.csv": "userId,movieId,tag,timestamp\n",
    },
    "other spelling": {
        "ratings.csv": "USER ID;MOVIE ID;Rating;Timestamp\n1;10;4;881250949\n2;20;3;881250950\n",
        "movies.csv": "movie_id;title;genres\n10;Misérables, Les (1995);Comedy|Drama\n",
    },
}


@pytest.mark.parametrize("version", MOVIELENS)
def test_movielens_is_read_as_published(tmp_path, version):
    write_files(tmp_path, MOVIELENS[version])
    for path in (tmp_path, tmp_path / next(iter(MOVIELENS[version]))):
        dataset = listrec.read(path, item_attributes=["genres"])
        assert dataset.rating_rows.values.tolist() == [4, 3]
        assert dataset.rating_rows.times.tolist() == [881250949, 881250950]
        assert dataset.catalog.items.titles.to_pylist() == ["Misérables, Les (1995)", ""]
        assert dataset.item_attributes["genres"].to_pylist() == ["Comedy|Drama", ""]


def test_million_playlist_slices_are_read(tmp_path):
    for pid, uris in enumerate(["yx", "x"]):
        tracks = [
            {"pos": pos, "track_uri": f"t:{uri}", "track_name": uri.upper()} for pos, uri in enumerate(uris)
        ]
        playlist = {"pid": pid, "name": f"Mix {pid}", "num_followers": 1, "tracks": tracks[::-1]}
        write_files(
            tmp_path, {f"mpd.slice.{pid}-{pid}.json": json.dumps({"info": {}, "playlists": [playlist]})}
        )
    dataset = listrec.read(tmp_path)
    assert get_contents(dataset) == {"0": ["t:y", "t:x"], "1": ["t:x"]}
    assert dataset.catalog.lists.titles.to_pylist() == ["Mix 0", "Mix 1"]
    assert dataset.catalog.items.titles.to_pylist() == ["X", "Y"]


def test_arrow_stream_is_read(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"list_id": [*"aab"], "item_id": [*"yxx"]}))
    with pa.ipc.new_stream(tmp_path / "list_items.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    assert get_contents(listrec.read(tmp_path)) == {"a": ["y", "x"], "b": ["x"]}


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--config=glb", "--workdir=URL", *support.SMALL_FLAGS],
        ["train", "--config=glb", "--config.data.path=URL"],
        ["train", "--config=glb", "--config.train.init_from=URL"],
        ["publish", "--workdir=run", "--to=URL"],
        ["recommend", "--workdir=URL"],
        ["recommend", "--workdir=run", "--output=URL.csv"],
        ["embeddings", "--workdir=run", "--output=URL"],
        ["export", "--output=URL"],
    ],
)
def test_url_is_never_a_local_path(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    status, _, errors = cli(*(text.replace("URL", "demo://ann:secret@bucket/run") for text in arguments))
    is_database = "--config.data.path=URL" in arguments
    assert status == 1 and "secret" not in errors
    assert ("cannot read demo://" if is_database else "must be a local path") in errors
    assert not list(tmp_path.iterdir())


def test_new_file_system_counts_as_empty(tmp_path):
    for name in ("run", "live"):
        (tmp_path / name / "lost+found").mkdir(parents=True)
    support.train_run("glb", support.CASES / "bookclub", tmp_path / "run")
    assert listrec.publish(tmp_path / "run", to=tmp_path / "live").version == 1
