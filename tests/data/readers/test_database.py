"""`data.path` as a SQLAlchemy URL."""

import time

import psycopg
import pytest
import servers
import sqlalchemy as sa
import support
from servers import PASSWORD

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.data.readers import database as database_reader

pytestmark = pytest.mark.xdist_group("servers")


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    return (
        f"sqlite:///{tmp_path}/site.db" if request.param == "sqlite" else request.getfixturevalue("database")
    )


def execute_statements(url, *statements):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))


def test_database_gives_the_same_data_as_files(url, tmp_path, monkeypatch):
    monkeypatch.setattr(database_reader, "BATCH_ROW_COUNT", 7)
    tables = (
        listrec.generate(**support.SMALL, friends_per_user=3, user_attributes=True).tables
        | support.make_small_tables()
    )
    tables["lists"] = tables["lists"].assign(owner_id=lambda frame: frame.owner_id.replace("", None))
    for name, table in tables.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    servers.write_tables(
        url, {"Shelf Items": tables.pop("list_items").rename(columns={"item_id": "isbn%"})} | tables
    )
    execute_statements(
        url, 'CREATE VIEW contents AS SELECT * FROM "Shelf Items"', "CREATE TABLE impressions (day int)"
    )
    start_time = time.time_ns()
    dataset = listrec.read(
        url, {"list_items": "contents", "list_items:item_id": "isbn%"}, user_attributes=["age", "club"]
    )
    assert dataset.fingerprint == listrec.read(tmp_path, user_attributes=["age", "club"]).fingerprint
    assert dataset.export.is_exact and start_time < dataset.export.times_ns["lists"] < time.time_ns()


def test_postgresql_types_are_read_as_their_text_would_be(database, tmp_path):
    uuid = "123e4567-e89b-12d3-a456-426614174000"
    execute_statements(
        database,
        "CREATE SCHEMA site; CREATE TYPE state AS ENUM ('public', 'private')",
        "CREATE TABLE site.entries (list_id numeric(30, 2), item_id uuid, position smallint)",
        f"INSERT INTO site.entries VALUES (90071992547409931, '{uuid}', 1), (7, '{uuid}', 1)",
        "CREATE TABLE lists (list_id bigint, recommendable state, tags text[], more jsonb, title char(5))",
        """INSERT INTO lists VALUES (7, 'private', '{a,"b c"}', '["x"]', 'Hi')""",
        "INSERT INTO lists (list_id) VALUES (90071992547409931)",
        "CREATE TABLE user_items (user_id int, item_id uuid, timestamp timestamptz, rating real)",
        f"INSERT INTO user_items VALUES (1, '{uuid}', '2026-01-31 21:15:00.5+02', 3.1)",
    )
    dataset = listrec.read(
        database, {"list_items": "site.entries"}, list_attributes=["tags", "more"], min_rating=3.1
    )
    expected = listrec.from_frames(
        list_items={"list_id": ["90071992547409931", "7"], "item_id": uuid},
        lists={"list_id": ["7"], "recommendable": False, "tags": "a|b c", "more": "x", "title": "Hi"},
        user_items={"user_id": ["1"], "item_id": uuid, "timestamp": "2026-01-31T19:15:00.5Z"},
        list_attributes=["tags", "more"],
    )
    assert dataset.fingerprint == expected.fingerprint


def test_all_tables_come_from_one_snapshot(url, monkeypatch):
    servers.write_tables(url, support.make_small_tables())
    if url.startswith("sqlite"):
        execute_statements(url, "PRAGMA journal_mode = WAL")
    expected, read_table = listrec.read(url).fingerprint, database_reader._read_table

    def read_and_write(*arguments):
        table = read_table(*arguments)
        execute_statements(url, "DELETE FROM user_lists")
        return table

    monkeypatch.setattr(database_reader, "_read_table", read_and_write)
    assert listrec.read(url).fingerprint == expected != listrec.read(url).fingerprint


def test_invalid_databases_raise(url):
    execute_statements(url, "CREATE TABLE other (id int)")
    with pytest.raises(ListrecError, match="no table or view list_items"):
        listrec.read(url)
    tables = support.make_small_tables()
    servers.write_tables(
        url, tables | {"lists": tables["lists"].rename(columns={"recommendable": "is_private"})}
    )
    for names, message in (
        ({}, "seems to restrict"),
        ({"lists": "shelves"}, "no such table"),
        ({"lists": "other"}, "no column 'list_id'"),
    ):
        with pytest.raises(ListrecError, match=message):
            listrec.read(url, names)


def test_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(ListrecError, match="there is no database"):
        listrec.read(f"sqlite:///{tmp_path}/absent.db")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_in_query", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        ["train", "--config=glb"],
        ["compare", "--configs=glb", "--seeds=0"],
        ["sweep", "--config=ease", "--grid", "model.l2", "9"],
    ],
)
def test_password_reaches_no_file_or_output(database, cli, tmp_path, command, is_in_query):
    servers.write_tables(database, support.make_small_tables())
    url = f"{database.replace(f':{PASSWORD}', '')}?password={PASSWORD}" if is_in_query else database
    status, output, errors = cli(
        *command,
        f"--config.data.path={url}",
        f"--workdir={tmp_path}",
        f"--config.report.enabled={not is_in_query}",
    )
    assert status == 0 and PASSWORD not in output + errors
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()
    ]


def test_password_reaches_no_error(database, cli):
    (closed_port,) = servers.find_free_ports(1)
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("CREATE VIEW list_items AS SELECT 1 / 0 AS list_id, 1 AS item_id")
    for url in (
        database,
        database.replace(PASSWORD, f"wrong{PASSWORD}"),
        database.replace(PASSWORD, f"a@{PASSWORD}"),
        f"postgresql://site:{PASSWORD}@127.0.0.1:{closed_port}/db",
        f"postgresql://site:{PASSWORD}/db",
        f"nodriver://site:{PASSWORD}@127.0.0.1/db",
        f"mysql://site:{PASSWORD}@127.0.0.1:{closed_port}/db",
    ):
        for arguments in (
            ["inspect", f"--config.data.path={url}"],
            ["inspect", url],
            ["train", f"--workdir={url}"],
        ):
            status, _, errors = cli(*arguments, *support.SMALL_FLAGS)
            assert status == 1 and PASSWORD not in errors and errors.count("error:") == 1, errors
