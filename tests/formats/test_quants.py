import numpy as np
import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.quants import FLOAT_TYPES, FORMATS, split_blocks
from ovenbird.formats.tensor import Tensor, row_bytes
from tests.support import fixture_path

EACH_TYPE = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)


def random_tensor(kind, shape=(2, 40, 512)):
    """Random bytes reach every code, sign and scale, which a quantiser's output does not."""
    size = shape[0] * shape[1] * row_bytes(kind, shape[2])
    return Tensor("random", kind, shape, np.random.default_rng(int(kind)).integers(0, 256, size, np.uint8))


def rebuilt(parts, shape):
    values = parts.scales[..., None] * parts.integers
    return (values if parts.minimums is None else values - parts.minimums[..., None]).reshape(shape)


@EACH_TYPE
@pytest.mark.parametrize("group", [None, 16])
@np.errstate(all="ignore")
def test_parts_give_the_exact_values(kind, group):
    tensor, block_format = random_tensor(kind), FORMATS[kind]
    parts = split_blocks(tensor, group)
    expected = tensor.to_array()
    np.testing.assert_array_equal(rebuilt(parts, tensor.shape), expected, strict=True)
    assert parts.integers.dtype == np.int8
    assert parts.integers.shape == (*parts.scales.shape, group or block_format.group)
    assert (parts.integers.min(), parts.integers.max()) == (block_format.low, block_format.high)


# tests/models/test_weight_types.py has llama.cpp make files of the two that have no fixture.
@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind.name not in ("Q1_0", "Q2_0")], ids=lambda k: k.name)
def test_files_quantised_by_llama_cpp(kind):
    tensors = read_gguf(fixture_path(f"quants/{kind.name}.gguf")).tensors.values()
    assert kind in {tensor.type for tensor in tensors}
    for tensor in tensors:
        if tensor.type not in FLOAT_TYPES:
            np.testing.assert_array_equal(rebuilt(split_blocks(tensor), tensor.shape), tensor.to_array())
