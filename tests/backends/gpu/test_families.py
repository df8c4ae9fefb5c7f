"""The further families and towers on a GPU, through the tests that they pass on the other backends."""

import pytest

from tests.backends import test_ops as ops
from tests.media import test_towers as towers
from tests.media.cases import MADE
from tests.media.conftest import rows  # noqa: F401 (a fixture)
from tests.models import test_families as families

pytestmark = pytest.mark.peers  # they are only slow


@pytest.mark.parametrize("family", families.FAMILIES)
def test_both_forms_of_a_family(family, gpu, tmp_path):
    families.test_a_gguf_matches_in_prefill_and_in_decode(family, gpu)
    families.test_a_checkpoint_matches(family, gpu, tmp_path)


def test_llama_4_beyond_its_first_chunk(gpu):
    families.test_llama_4_beyond_its_first_chunk(gpu)


def test_attention_within_bounds(gpu):
    ops.test_bounds_keep_each_run_of_rows_to_itself((1, 40, 7, 1, 101), gpu)


@pytest.mark.parametrize("form", ["model.gguf", "checkpoint"])
@pytest.mark.parametrize("kind", MADE)
def test_a_tower(kind, form, gpu, rows):  # noqa: F811
    towers.test_the_towers_that_are_made_here(kind, form, gpu, rows)
