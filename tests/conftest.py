import os

import pytest
from hypothesis import settings

from tests.engines import tiny_engine
from tests.support import ROOT

# Compiled kernels and converted models are kept between test runs, away from the user's own cache.
os.environ.setdefault("OVENBIRD_CACHE_DIR", str(ROOT / ".test_cache"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def engine():
    with tiny_engine() as opened:
        yield opened
