import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import support
from tiny_runs import FIRST_IDS, damage_checkpoint, get_served_ids, publish_run, roll_back

import listrec_jax as listrec
from listrec_jax.storage import atomic, live_directory

pytestmark = pytest.mark.xdist_group("tiny")

SECOND_IDS = FIRST_IDS | {"new", "d"}


@pytest.fixture
def live(make_tiny_run, tmp_path):
    publish_run(make_tiny_run(), tmp_path / "live")
    return tmp_path / "live"


def list_copies(live):
    return sorted(path.name for path in (live / "versions").iterdir())


def test_live_directory_holds_its_own_copy(make_tiny_run, tmp_path):
    workdir = make_tiny_run()
    workdir.chmod(0o500)
    expected = listrec.load(workdir).recommend(all_users=True)
    publish_run(workdir, tmp_path / "live")
    workdir.chmod(0o700)
    shutil.rmtree(workdir)
    moved = (tmp_path / "live").rename(tmp_path / "moved")
    assert listrec.load(moved).recommend(all_users=True).equals(expected)
    assert (moved / "versions" / "000001").stat().st_mode & 0o777 == 0o700


def test_rollback_goes_back_one_version_at_a_time_and_disk_use_is_bounded(live, make_tiny_run):
    for name in ("first", "with_new", "first", "with_new"):
        publish_run(make_tiny_run(name), live)
    assert list_copies(live) == ["000003", "000004", "000005"]
    run = listrec.load(live)
    assert not run.reload()
    for version, expected in ((4, FIRST_IDS), (3, SECOND_IDS)):
        assert roll_back(live) == version
        assert run.reload()
        assert (run.version, get_served_ids(run)) == (version, expected)
    with pytest.raises(listrec.ListrecError, match="no previous model"):
        roll_back(live)
    assert publish_run(make_tiny_run(), live) == 6
    assert list_copies(live) == ["000003", "000006"]


def test_damaged_or_unfinished_run_is_not_published(live, make_tiny_run):
    damaged, unfinished = make_tiny_run("with_new"), make_tiny_run("with_new")
    damage_checkpoint(damaged)
    header = unfinished / "run.json"
    header.write_text(header.read_text().replace('"finished": true', '"finished": false'))
    for workdir, message in ((damaged, "checksum"), (unfinished, "not finished"), (live.parent, "not a run")):
        with pytest.raises(listrec.ListrecError, match=f"{workdir}.*{message}"):
            publish_run(workdir, live)
    assert (list_copies(live), get_served_ids(listrec.load(live))) == (["000001"], FIRST_IDS)


def test_damaged_copy_is_no_rollback_target_and_can_be_replaced(live, make_tiny_run):
    listrec.load(live).add_lists({"x": ["1"]})
    damage_checkpoint(live / "versions" / "000001")
    publish_run(make_tiny_run("with_new"), live)
    with pytest.raises(listrec.ListrecError, match="damaged"):
        roll_back(live)
    assert get_served_ids(listrec.load(live)) == SECOND_IDS | {"x"}


def test_other_directories_are_not_modified(make_tiny_run, tmp_path):
    (tmp_path / "versions" / "1").mkdir(parents=True)
    (tmp_path / "file").touch()
    for target in (tmp_path, tmp_path / "file", make_tiny_run()):
        with pytest.raises(listrec.ListrecError, match="new or empty directory"):
            publish_run(make_tiny_run(), target)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["1", "file", "versions"]


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": 99}'])
def test_unreadable_pointer_raises_and_removes_nothing(live, make_tiny_run, content):
    (live / "live.json").write_text(content)
    for operation in (listrec.load, roll_back, lambda path: publish_run(make_tiny_run(), path)):
        with pytest.raises(listrec.ListrecError, match=r"live\.json"):
            operation(live)
    assert list_copies(live) == ["000001"]


def test_copy_cannot_be_loaded_without_the_edits(live):
    with pytest.raises(listrec.ListrecError, match="open that instead"):
        listrec.load(live / "versions" / "000001")


def test_concurrent_publishers_get_distinct_versions(make_tiny_run, tmp_path):
    workdirs = [make_tiny_run() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        versions = pool.map(publish_run, workdirs, itertools.repeat(tmp_path / "live"))
    assert sorted(versions) == [1, 2, 3, 4, 5, 6]
    assert listrec.load(tmp_path / "live").version == 6


def test_reader_moves_on_if_its_version_is_removed(live, make_tiny_run, monkeypatch):
    publish_run(make_tiny_run("with_new"), live)
    load_artifact = live_directory.load_finished_artifact

    def roll_back_and_load(path):
        monkeypatch.undo()
        roll_back(live)
        return load_artifact(path)

    monkeypatch.setattr(live_directory, "load_finished_artifact", roll_back_and_load)
    assert get_served_ids(listrec.load(live)) == FIRST_IDS


def test_full_disk_changes_nothing(live, make_tiny_run):
    workdir = make_tiny_run("with_new")
    with support.limit_file_size(100), pytest.raises(OSError, match="too large"):
        publish_run(workdir, live)
    assert (list_copies(live), get_served_ids(listrec.load(live))) == (["000001"], FIRST_IDS)


@pytest.mark.parametrize("is_first", [True, False])
def test_crash_at_any_rename_leaves_a_usable_directory(make_tiny_run, tmp_path, monkeypatch, is_first):
    """A copy of the directory at each step of a publication is what a killed publisher would leave."""
    live, candidate, images = tmp_path / "live", make_tiny_run("with_new"), []
    listrec.load(candidate).withdraw("a")
    if not is_first:
        publish_run(make_tiny_run(), live)
    move_to_target = atomic._move_to_target

    def move_between_images(*arguments):
        images.append(shutil.copytree(live, tmp_path / f"image-{len(images)}"))
        move_to_target(*arguments)
        images.append(shutil.copytree(live, tmp_path / f"image-{len(images)}"))

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_move_to_target", move_between_images)
        publish_run(candidate, live)
    assert len(images) >= 4
    for image in images:
        if not is_first:
            assert get_served_ids(listrec.load(image)) in (FIRST_IDS, FIRST_IDS - {"a"}, SECOND_IDS - {"a"})
        publish_run(candidate, image)
        assert get_served_ids(listrec.load(image)) == SECOND_IDS - {"a"}
        names = [name for _, *entries in os.walk(image) for name in itertools.chain(*entries)]
        assert not [name for name in names if name.endswith(atomic.TEMPORARY_SUFFIX)]
