import importlib.metadata
import io
import json
import sys

import pandas as pd
import pytest
import support
from support import CASES, SMALL_FLAGS

import listrec_jax as listrec
from listrec_jax.config import list_config_names

pytestmark = pytest.mark.xdist_group("cli")


def parse_csv(text):
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def bookclub_workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("bookclub")
    return support.train_run(
        "pif", CASES / "bookclub", workdir, report__enabled=True, report__samples=True
    ).workdir


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """A function that writes files, given as {name: text or bytes}, to an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write_contents(contents):
        for name, content in contents.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return write_contents


@pytest.fixture
def get_list_ids(cli, bookclub_workdir):
    def run_recommend(*flags):
        status, stdout, stderr = cli("recommend", f"--workdir={bookclub_workdir}", *flags)
        assert status == 0, stderr
        return parse_csv(stdout).list_id.tolist()

    return run_recommend


def test_demo_prints_metrics_and_reasons_and_writes_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_flag = f"--config={support.ROOT}/configs/lire.py:thesis"
    status, stdout, _ = cli("train", config_flag, *SMALL_FLAGS, "--config.train.rounds", "2")
    assert status == 0 and "test: popularity" in stdout and '", which you liked' in stdout
    (workdir,) = tmp_path.glob("runs/lire-*")
    report = (workdir / "report.html").read_text("utf-8")
    assert all(title in report for title in ("Metrics", "Browsing depths", "Sample users"))
    assert "http" not in report.replace("http-equiv", "")
    assert (workdir / "figures" / "depths.pdf").read_bytes().startswith(b"%PDF")
    assert b"ndcg_at_20" in next((workdir / "tensorboard").iterdir()).read_bytes()


def test_report_on_real_data_names_no_user_by_default(tmp_path):
    support.train_run("max_credit", support.make_small_dataset(), tmp_path, report__enabled=True)
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "Set similarity" in report and "Sample users" not in report and "<td>u0" not in report


def test_titles_are_escaped_in_report_and_csv(cli, bookclub_workdir, tmp_path, monkeypatch):
    report = (bookclub_workdir / "report.html").read_text("utf-8")
    assert "&lt;b&gt;Poems&lt;/b&gt; &amp; songs" in report and "<b>" not in report

    command = "recommend", f"--workdir={bookclub_workdir}", "--users=u1,nan", "--distinct=false"
    for suffix in ("csv", "jsonl"):
        assert cli(*command, f"--output={tmp_path}/output.{suffix}")[0] == 0
    written = parse_csv((tmp_path / "output.csv").read_text("utf-8"))
    assert list(written)[:4] == ["user_id", "rank", "list_id", "score"]
    assert "'=1+1" in set(written.title) and "nan" in set(written.user_id)
    records = map(json.loads, (tmp_path / "output.jsonl").read_text("utf-8").splitlines())
    assert "=1+1" in [record["title"] for record in records]

    assert parse_csv(cli(*command)[1]).equals(written)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*command)[1].split()[:2] == ["user_id", "rank"]


def test_ids_from_flags_and_files(get_list_ids, write_files):
    write_files(
        {
            "users.txt": "user_id\r\nu3\r\n\r\nu1\r\n",
            "allow.csv": "user_id,list_id\nu3,poems\nu1,voyages\nu1,poems\n",
            "new.csv": "list_id,item_id\nmine,NA\nmine,null\n",
        }
    )
    assert get_list_ids("--users_file=users.txt", "--allow_file=allow.csv") == ["poems", "poems", "voyages"]
    assert get_list_ids("--items=NA,null", "--k=1", "--add_lists=new.csv") == ["mine"]
    restrictions = "--block=voyages", "--withdraw=poems", "--distinct=false"
    assert get_list_ids("--users=u3", "--include_seen", *restrictions) == ["spies", "spies-again"]
    assert get_list_ids("--similar_to=spies", "--k=1") == ["spies-again"]
    assert get_list_ids("--for_item=NA") == ["poems"]
    assert get_list_ids("--users=u3", "--allow=") == []


@pytest.mark.parametrize("name", ["block", "withdraw"])
@pytest.mark.parametrize(
    "flags",
    [
        "--{name}=poems --{name}=voyages",
        "--{name}_file=poems.txt --{name}_file=voyages.csv",
        "--{name}_file=poems.txt --{name}=voyages",
        "--{name}_file=u3_poems.csv --{name}_file=u3_voyages.csv",
    ],
)
def test_repeated_restrictions_all_apply(get_list_ids, write_files, name, flags):
    write_files(
        {
            "poems.txt": "list_id\npoems\n",
            "voyages.csv": "list_id\nvoyages\n",
            "u3_poems.csv": "user_id,list_id\nu3,poems\n",
            "u3_voyages.csv": "user_id,list_id\nu3,voyages\n",
        }
    )
    assert get_list_ids("--users=u3", "--distinct=false", *flags.format(name=name).split()) == ["spies-again"]


def test_add_lists_applies_titles_owners_and_recommendable(cli, bookclub_workdir, write_files):
    write_files(
        {
            "first.csv": "list_id,item_id,title,owner_id,recommendable\nown,NA,Own,u3,\nprivate,NA,,,false\n",
            "second.csv": "list_id,item_id,owner_id\nnew,NA,zed\nprivate,null,\n",
        }
    )
    flags = "--add_lists=first.csv --add_lists=second.csv --users=u1,u3,zed --allow=own,private,new"
    results = parse_csv(
        cli("recommend", f"--workdir={bookclub_workdir}", *flags.split(), "--distinct=false")[1]
    )
    assert set(zip(results.user_id, results.list_id, results.title, strict=True)) == {
        ("u1", "own", "Own"),
        ("u1", "new", ""),
        ("u3", "new", ""),
        ("zed", "own", "Own"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config=lyre", "did you mean 'lire'"),
        ("train --config=lire --config.model.dimm=3", "did you mean 'model.dim'"),
        ("train --config=lire --config.model.dim=many", "an integer"),
        ("train --config=lire --config.model.dim", "needs a value"),
        ("train --config=lire --config.data.path=nowhere", "no file or directory"),
        ("train --config=glb:thesis", "no variants"),
        ("train --config=lire --config.data.path={cases}/stack-exchange-2025", "needs the table user_lists"),
        ("train --config=lire --config.data.path={cases}/bookclub --config.model.dim=0", "at least 1"),
        ("train --config=glb --config.data.path={cases}/bookclub --config.eval.select=ndgc@10", "'ndcg@10'"),
        ("train --config.data.name=youshou", "did you mean 'youshu'"),
        ("train --workdri=x", "did you mean '--workdir'"),
        ("compare --seeds=a", "expected integers"),
        ("sweep --range model.l2 1 2 --range model.l2 3 4", "more than once"),
        ("recomend", "did you mean 'recommend'"),
        ("recommend", "--workdir"),
        ("recommend --workdir=nowhere", "not a run"),
        ("{recommend} --users=zed", "'zed'"),
        ("{recommend} --users=u1\nu3", "line break"),
        ("{recommend} --users=u\udcff", "UTF-8"),
        ('{recommend} --block="poems,voyages', "unbalanced quote"),
        ("{recommend} --k=0", "at least 1"),
        ("{recommend} --output=out.xlsx", "output format"),
        ("{recommend} --for_item=NA --for_item=null", "only once"),
        ("{recommend} --all_lists --similar_to=spies", "--similar_to does not apply"),
        ("{recommend} --similar_to=spies --for_item=NA", "--for_item does not apply"),
        ("{recommend} --similar_to=spies --popularity_weight=0", "--popularity_weight does not apply"),
        ("{recommend} --popularity_weight=nan", "between 0 and 100"),
        ("{recommend} --where=language", "COLUMN=VALUES"),
        ("{recommend} --where=language=en", "unknown column 'language'"),
        ("{recommend} --max_per=owner_id=0", "COLUMN=N"),
        ("{recommend} --similar_to=spies --users=u1", "--users does not apply"),
        ("{recommend} --similar_to=spies --block_file=per_user.csv", "names no user"),
        ("{recommend} --users=u3 --block=spies --block_file=per_user.csv", "only one kind"),
        ("{recommend} --users_file=nothing.txt", "nothing.txt"),
        ("{recommend} --block_file=ids.xlsx", "ids.xlsx"),
        ("{recommend} --block_file=no_header.csv", "no_header.csv"),
        ("{recommend} --block_file=table.txt", "header of a table"),
        ("{recommend} --block_file=commas.txt", "resembles 'poems'"),
        ("{recommend} --block_file=utf16.txt", "utf16.txt"),
    ],
)
def test_mistake_prints_one_error(cli, bookclub_workdir, write_files, arguments, message):
    write_files(
        {
            "per_user.csv": "user_id,list_id\nu3,poems\n",
            "ids.xlsx": "poems",
            "no_header.csv": "poems\nvoyages\n",
            "table.txt": "user_id,list_id\nu3,poems\n",
            "commas.txt": "poems,voyages\n",
            "utf16.txt": "poems\n".encode("utf-16-le"),
        }
    )
    words = arguments.replace("{recommend}", "recommend --workdir={workdir}").split(" ")
    status, stdout, stderr = cli(*(word.format(cases=CASES, workdir=bookclub_workdir) for word in words))
    assert (status, stdout) == (1, "")
    assert stderr.splitlines()[-1].startswith("error: ") and message in stderr.splitlines()[-1]


def test_inspect_prints_sizes_and_supported_models(cli):
    status, stdout, _ = cli("inspect", f"--config.data.path={CASES}/stack-exchange-2025")
    assert status == 0 and "items per list" in stdout and "no: it needs user_lists" in stdout


HELP_SCRIPT = """
import contextlib, sys
from listrec_jax.cli import main
for command in ("train", "recommend", "inspect", "compare", "sweep", "export"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"jax", "numpy"} & set(sys.modules)
"""


def test_help_has_examples_and_imports_nothing_heavy():
    assert support.run_python("-c", HELP_SCRIPT).count("example:\n  listrec ") == 6


def test_version_flag_prints_installed_version(cli, capsys, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"listrec-jax": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == "listrec 1.2.3\n"


def test_every_documented_config_is_built_in():
    assert set(support.CONFIGS) <= set(list_config_names())
    assert [listrec.load_config(name).label for name in support.CONFIGS] == support.CONFIGS


def test_every_flag_of_serve_has_an_environment_variable(cli, monkeypatch):
    values = {"workdir": "live", "host": "::1", "port": 1, "workers": 2, "keep_alive": 3, "store": "URL"}
    for name, value in (values | {"plugin": "a.py:b.py"}).items():
        monkeypatch.setenv(f"LISTREC_{name.upper()}", str(value))
    calls = []
    monkeypatch.setattr(
        listrec,
        "serve",
        lambda workdir, **options: calls.append({"workdir": workdir, **options}),
        raising=False,
    )
    assert cli("serve", "--port=9")[0] == 0
    assert list(calls[0].pop("plugins")) == ["a.py", "b.py"] and calls == [values | {"port": 9}]
    monkeypatch.setenv("LISTREC_PORT", "tcp://host")
    assert "invalid int value" in cli("serve")[2]
