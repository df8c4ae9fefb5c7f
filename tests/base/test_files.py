import errno
import signal
import subprocess
import sys

import pytest

from ovenbird.base.files import atomic_path


def test_a_killed_writer_leaves_the_earlier_file_and_hinders_no_later_one(tmp_path):
    path = tmp_path / "café notes"
    path.write_text("earlier")
    script = """
import pathlib, signal, sys
from ovenbird.base.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    signal.raise_signal(signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_text() == "earlier"
    with atomic_path(path) as partial:
        partial.write_text("later")
    assert path.read_text() == "later"


def test_a_full_disk_keeps_the_earlier_file_and_names_it(tmp_path):
    path = tmp_path / "notes"
    path.write_text("earlier")
    with pytest.raises(OSError, match=r"No space.*notes'"), atomic_path(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "earlier")]


def test_an_error_never_names_the_temporary_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"notes'"), atomic_path(tmp_path / "absent" / "notes") as partial:
        partial.touch()
