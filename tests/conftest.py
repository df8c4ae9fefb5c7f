import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from tests.engines import tiny_engine
from tests.support import ROOT

# Compiled kernels and converted models are kept between test runs, away from the user's own cache.
os.environ.setdefault("OVENBIRD_CACHE_DIR", str(ROOT / ".test_cache"))
# No test sees the user's named models or store. One that pulls names a registry of its own: this is no address.
os.environ["OVENBIRD_CONFIG"] = str(ROOT / ".test_cache/absent/config.toml")
os.environ["OVENBIRD_MODELS"] = str(ROOT / ".test_cache/absent/models")
os.environ["OVENBIRD_REGISTRY"] = "none"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def repeatable_seeds():
    """Sessions without a seed get the same ones in every run, so that no test passes or fails by chance."""
    with mock.patch("secrets.randbits", random.Random(0).getrandbits):
        yield


@pytest.fixture
def engine():
    with tiny_engine() as opened:
        yield opened


@pytest.fixture(scope="session")
def own_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    compiled = Path(os.environ["OVENBIRD_CACHE_DIR"]) / "kernels"
    compiled.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # Windows may not allow links, and then compiles again
        (folder / "kernels").symlink_to(compiled)
    return folder


@pytest.fixture
def cache_dir(own_cache):
    """A cache folder with no stored prompts."""
    shutil.rmtree(own_cache / "prefixes", ignore_errors=True)
    return own_cache
