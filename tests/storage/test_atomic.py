"""The atomic writer keeps old content, permissions and links."""

import os
import signal
import stat

import numpy as np
import pandas as pd
import pytest
import support

from listrec_jax.storage import files
from listrec_jax.storage.atomic import write_atomically


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_failed_write_keeps_the_old_content(tmp_path):
    files.write_text(tmp_path / "out.csv", "old")
    with support.limit_file_size(2**20), pytest.raises(OSError, match="too large"):
        files.write_table(tmp_path / "out.csv", pd.DataFrame({"rank": np.arange(2**19)}))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


@pytest.mark.parametrize("suffix", files.TABLE_SUFFIXES)
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_file_keeps_its_mode_and_links(tmp_path, suffix, mode):
    target, link = tmp_path / "target", tmp_path / f"link{suffix}"
    target.touch()
    target.chmod(mode)
    link.symlink_to(target)
    files.write_table(link, pd.DataFrame({"rank": [1]}))
    assert link.is_symlink()
    assert b"rank" in target.read_bytes()
    assert get_mode(target) == mode


def test_replacement_of_a_private_file_is_private_while_it_is_written(tmp_path):
    (tmp_path / "out").touch(0o600)
    with write_atomically(tmp_path / "out") as temporary:
        temporary.write_text("private")
        assert get_mode(temporary) == 0o600


def test_existing_directory_is_kept(tmp_path):
    (directory := tmp_path / "out").mkdir(0o700)
    inode = directory.stat().st_ino
    with write_atomically(directory, is_directory=True) as temporary:
        (temporary / "table").touch()
    assert [path.name for path in directory.iterdir()] == ["table"]
    assert (get_mode(directory), directory.stat().st_ino) == (0o700, inode)


def test_named_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "out.csv")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.write_table(pipe, pd.DataFrame({"rank": [1]}))
        assert reader.read() == "rank\n1\n"


TERMINATED_EXPORT_SCRIPT = """
import signal, sys
import listrec_jax as listrec
from listrec_jax.storage import files

files.write_table = lambda *_: signal.raise_signal(signal.SIGTERM)
listrec.export(sys.argv[1], listrec.generate(users=100, lists=50, items=400).dataset())
"""


def test_sigterm_during_export_leaves_no_data(tmp_path):
    process = support.run_python("-c", TERMINATED_EXPORT_SCRIPT, tmp_path / "out", wait=False)
    _, errors = process.communicate(timeout=200)
    assert process.returncode == -signal.SIGTERM, errors
    assert not list(tmp_path.iterdir())
