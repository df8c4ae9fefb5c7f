import os
import sys
from contextlib import closing

import pytest

from ovenbird import ModelError
from ovenbird.formats.mapped import MappedFile, Reading, reading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"weights")
    return MappedFile(path)


def writer_must_wait(file):
    try:
        os.close(os.open(file.path, os.O_WRONLY | os.O_NONBLOCK))
    except BlockingIOError:
        return True
    return False


def test_a_writer_waits_for_each_block_and_no_longer(file):
    with closing(Reading([file])) as block:
        for _ in range(3):
            with block:
                assert writer_must_wait(file)
            assert not writer_must_wait(file)


def test_the_end_of_one_block_leaves_another_protected(file):
    with reading([file]):
        with reading([file]):
            pass
        assert writer_must_wait(file)


def test_a_changed_file_is_refused_and_not_left_locked(file):
    with closing(Reading([file])) as block:
        file.path.write_bytes(b"other weights")
        with pytest.raises(ModelError, match="was written to"), block:
            pass
        assert not writer_must_wait(file)
