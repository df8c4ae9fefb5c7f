import gguf
import numpy as np
import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.grouped import E4M3, GROUPED
from ovenbird.formats.quants import FLOAT_TYPES, FORMATS, split_blocks
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType, row_bytes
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
    assert parts.integers.dtype == (np.uint8 if block_format.high == 255 else np.int8)
    assert parts.integers.shape == (*parts.scales.shape, group or block_format.group)
    assert (parts.integers.min(), parts.integers.max()) == (block_format.low, block_format.high)


@pytest.mark.parametrize("name", GROUPED)
def test_a_grouped_type_gives_back_its_codes(name):
    grouped = GROUPED[name]
    codes = np.random.default_rng(0).integers(0, 1 << grouped.bits, (6, 256), np.uint8)
    blocks = grouped.join(codes, np.zeros((6, 256 // grouped.group), np.uint32))
    assert len(blocks) == 6 * row_bytes(TensorType[name], 256)
    np.testing.assert_array_equal(grouped.split(blocks)[0].reshape(codes.shape), codes)


def test_fp8_has_the_values_of_its_specification():
    assert E4M3[[0x01, 0x07, 0x08, 0x38, 0x7E, 0xC4]].tolist() == [2**-9, 7 * 2**-9, 2**-6, 1, 448, -3]
    assert np.flatnonzero(np.isnan(E4M3)).tolist() == [0x7F, 0xFF]


# tests/models/test_weight_types.py has llama.cpp make files of Q1_0 and Q2_0. It cannot quantise to the others.
WITHOUT_FIXTURE = ("Q1_0", "Q2_0", "NVFP4", *GROUPED)


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind.name not in WITHOUT_FIXTURE], ids=lambda k: k.name)
def test_files_quantised_by_llama_cpp(kind):
    tensors = read_gguf(fixture_path(f"quants/{kind.name}.gguf")).tensors.values()
    assert kind in {tensor.type for tensor in tensors}
    for tensor in tensors:
        if tensor.type not in FLOAT_TYPES:
            np.testing.assert_array_equal(rebuilt(split_blocks(tensor), tensor.shape), tensor.to_array())


def test_block_sizes_are_those_of_the_gguf_package():
    assert {kind: BLOCK_SIZES[kind] for kind in gguf.GGML_QUANT_SIZES} == gguf.GGML_QUANT_SIZES
