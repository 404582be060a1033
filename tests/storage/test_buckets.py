"""Runs, live directories and tables in an S3 bucket."""

import itertools
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pandas as pd
import pytest
import servers
import support
from tiny_runs import FIRST_IDS, get_served_ids, publish_run, roll_back

import listrec_jax as listrec
from listrec_jax import BucketPath, ListrecError
from listrec_jax._internal import buckets
from listrec_jax.storage import version_stores

pytestmark = pytest.mark.xdist_group("servers")

WRITE_METHODS = ("write_object", "replace_object", "remove_object")


class Killed(BaseException):
    pass


def list_keys(url):
    return sorted(buckets.to_location(url, "url").list_objects())


def upload_directory(directory, url):
    keys = [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]
    buckets.to_location(url, "url").upload_files(directory, keys)


def run_until_killed(function, write_count):
    """Returns whether `function` finished. After `write_count` writes, no further one reaches the bucket."""
    counter = itertools.count()

    def limit_method(method):
        def call_method(*arguments):
            if next(counter) >= write_count:
                raise Killed
            return method(*arguments)

        return call_method

    try:
        with mock.patch.multiple(
            BucketPath, **{name: limit_method(getattr(BucketPath, name)) for name in WRITE_METHODS}
        ):
            function()
    except Killed:
        return False
    return True


def test_tables_in_a_bucket_equal_local_ones(bucket, tmp_path):
    for name, table in support.make_small_tables().items():
        (tmp_path / name).mkdir()
        table.to_parquet(tmp_path / name / "part-0.parquet")
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "large.csv").write_text("unrelated")
    upload_directory(tmp_path, f"{bucket}/a b")
    with mock.patch.object(
        BucketPath, "download_objects", autospec=True, side_effect=BucketPath.download_objects
    ) as download:
        assert listrec.read(f"{bucket}/a b/").fingerprint == listrec.read(tmp_path).fingerprint
    assert "runs/large.csv" not in download.call_args.args[1]
    with pytest.raises(ListrecError, match=f"{bucket}/a b has no such table"):
        listrec.read(f"{bucket}/a b", {"lists": "shelves"})
    for url, message in (
        (f"{bucket}/a", "no tables"),
        ("s3://key:secret@bucket/x", "from the environment"),
        ("s3://absent/x", "s3://absent/x"),
    ):
        with pytest.raises(ListrecError, match=message):
            listrec.read(url)


@pytest.mark.parametrize("stride", [23, 61])
def test_killed_update_resumes_to_the_same_result(bucket, tmp_path, get_trained_workdir, stride):
    def train_update(workdir):
        changes = {"train__checkpoint_seconds": 0, "train__warm_start": False, "train__rounds": 2}
        return support.train_run(
            "bpr", support.make_small_dataset(), workdir, train__init_from=f"{bucket}/first", **changes
        )

    upload_directory(get_trained_workdir("bpr"), f"{bucket}/first")
    for attempt in itertools.count():
        if run_until_killed(lambda: train_update(f"{bucket}/next"), 1 + attempt * stride):
            break
    expected = train_update(tmp_path)
    pd.testing.assert_frame_equal(
        listrec.load(f"{bucket}/next").recommend(all_users=True), expected.recommend(all_users=True)
    )
    local_keys = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("[!.]*") if path.is_file()]
    assert attempt > 2 and {
        key for key in list_keys(f"{bucket}/next") if "/." not in f"/{key}" and "events" not in key
    } == {key for key in local_keys if "events" not in key}


def test_run_in_a_bucket_is_edited_loaded_and_protected(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run = support.train_run("glb", support.make_small_dataset(), f"{bucket}/run", report__enabled=True)
    assert str(run.workdir) == f"{bucket}/run" and "report.html" in list_keys(run.workdir)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: listrec.load(run.workdir).withdraw(f"l00{index}"), range(4)))
    servers.wait_until(lambda: len(run.withdrawn) == 4)
    assert pickle.loads(pickle.dumps(run)).withdrawn == run.withdrawn
    again = support.train_run(f"{bucket}/run/config.json", support.make_small_dataset(), run.workdir)
    assert again.withdrawn == run.withdrawn and not list(tmp_path.glob("listrec-*"))
    with pytest.raises(ListrecError, match=f"{bucket}/run holds a run with other settings"):
        support.train_run("pif", support.make_small_dataset(), run.workdir)
    with pytest.raises(ListrecError, match="not empty"):
        support.train_run("glb", support.make_small_dataset(), bucket)


def test_second_trainer_stops_the_first(bucket):
    def start_other_run(*_):
        buckets.to_location(f"{bucket}/.owner", "url").write_object(b"another")

    with (
        mock.patch("listrec_jax.experiments.training_run._start_training", start_other_run),
        pytest.raises(ListrecError, match="another run has started"),
    ):
        support.train_run("glb", support.make_small_dataset(), bucket)


def test_comparison_and_sweep(bucket):
    settings = {"report.enabled": False}
    comparison = listrec.compare(
        ["glb"], support.make_small_dataset(), seeds=[0], workdir=f"{bucket}/c", settings=settings
    )
    assert (
        "results.csv" in list_keys(comparison.workdir)
        and listrec.load(comparison.workdir / "models/glb-0").users
    )
    result = listrec.sweep(
        "ease", support.make_small_dataset(), grid={"model.l2": [9]}, workdir=f"{bucket}/s", settings=settings
    )
    assert listrec.load_config(result.best_config).model.l2 == 9 and listrec.load(result.winner.workdir).users


def test_killed_publisher_leaves_the_old_or_the_new_model(bucket, make_tiny_run):
    publish_run(make_tiny_run(), bucket)
    listrec.load(bucket).erase_users("cy")
    workdir = make_tiny_run("with_new")
    for attempt in itertools.count():
        has_finished = run_until_killed(lambda: publish_run(workdir, bucket), attempt * 37)
        assert get_served_ids(listrec.load(bucket)) in (FIRST_IDS, FIRST_IDS | {"new", "d"})
        if has_finished:
            break
    versions = version_stores.LiveDirectory(buckets.to_location(bucket, "url")).read_pointer().versions
    assert {int(key.partition("/")[0]) for key in list_keys(f"{bucket}/versions")} == set(versions)
    for version in versions:
        assert (
            b"cy"
            not in buckets.to_location(
                f"{bucket}/versions/{version:06}/checkpoints/final/arrays/catalog.users.ids.utf8/0", "url"
            ).read_bytes()
        )
    assert attempt > 1 and roll_back(bucket) == versions[1] == listrec.load(bucket).version


@pytest.mark.parametrize("step", ["reserve_version", "store_version", "remove_unused_versions"])
def test_one_of_two_publishers_wins_cleanly(bucket, make_tiny_run, step):
    publish_run(make_tiny_run(), bucket)
    method, other_workdirs = getattr(version_stores._BucketVersions, step), [make_tiny_run("with_new")]

    def interleave_other(*arguments):
        if other_workdirs:
            publish_run(other_workdirs.pop(), bucket)
        return method(*arguments)

    with mock.patch.object(version_stores._BucketVersions, step, interleave_other):
        if step == "remove_unused_versions":  # Its own switch has happened, so both succeed.
            publish_run(make_tiny_run(), bucket)
        else:
            with pytest.raises(ListrecError, match="another publisher"):
                publish_run(make_tiny_run(), bucket)
    assert "new" in get_served_ids(listrec.load(bucket))
    roll_back(bucket)
    assert get_served_ids(listrec.load(bucket)) == FIRST_IDS


def test_server_enforces_conditional_writes(bucket):
    path = buckets.to_location(f"{bucket}/object", "url")
    first = path.replace_object(b"first", None)

    def try_write(index):
        try:
            return bool(path.replace_object(bytes([index]), first))
        except buckets.ConflictError:
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(try_write, range(8))) == 1
    with pytest.raises(buckets.ConflictError):
        path.replace_object(b"again", None)


def test_fork_after_using_a_bucket_gets_an_error_and_no_hang(bucket, make_tiny_run):
    publish_run(make_tiny_run(), bucket)
    script = f"""
import os, signal, listrec_jax as listrec
run = listrec.load({bucket!r})
if not (child := os.fork()):
    signal.alarm(30)
    try:
        run.withdraw("a")
    except listrec.ListrecError as error:
        print(error, flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""
    assert "fork before `load`" in support.run_python("-c", script)
