import pytest

from tests.runtime.engines import tiny_engine


@pytest.fixture
def engine():
    with tiny_engine() as opened:
        yield opened
