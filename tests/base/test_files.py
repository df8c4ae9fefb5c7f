import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird.base.files import atomic_path


def test_a_killed_writer_leaves_the_earlier_file_and_hinders_no_later_one(tmp_path):
    path = tmp_path / "café notes"
    path.write_text("earlier")
    script = """
import os, pathlib, sys
from ovenbird.base.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_text("utf-8") == "earlier"
    with atomic_path(path) as partial:
        partial.write_text("later")
    assert path.read_text("utf-8") == "later"


def test_a_full_disk_keeps_the_earlier_file_and_names_it(tmp_path):
    path = tmp_path / "notes"
    path.write_text("earlier")
    with pytest.raises(OSError, match=r"No space.*notes'"), atomic_path(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file, file.read_text("utf-8")) for file in tmp_path.iterdir()] == [(path, "earlier")]


def test_an_error_never_names_the_temporary_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"notes'"), atomic_path(tmp_path / "absent" / "notes") as partial:
        partial.touch()


@pytest.mark.skipif(os.name != "posix", reason="needs modes and links")
def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    path = tmp_path / "notes"
    path.touch(0o600)
    link = tmp_path / "link"
    link.symlink_to(path)
    with atomic_path(link) as partial:
        partial.write_text("later")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
    assert (link.is_symlink(), path.read_text("utf-8"), stat.S_IMODE(path.stat().st_mode)) == (True, "later", 0o600)


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_mode_is_for_a_new_file_only(tmp_path):
    path = tmp_path / "notes"
    with atomic_path(path, 0o600) as partial:
        partial.write_text("private")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o640)
    with atomic_path(path, 0o600) as partial:
        partial.write_text("shared on purpose")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.skipif(os.name != "posix", reason="needs a FIFO")
def test_a_fifo_is_written_to(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(path.read_text)
        with atomic_path(path) as partial:
            partial.write_text("through")
        assert (received.result(), path.is_fifo()) == ("through", True)
