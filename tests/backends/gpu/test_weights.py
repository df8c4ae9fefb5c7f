"""Weights keep their exact values, in every type, and in however many parts."""

import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.backends.gpu.lowering.context import Tuning
from ovenbird.backends.gpu.weights import Layout, upload
from ovenbird.backends.shared.weights.blocks import Quant
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.formats.grouped import GROUPED
from ovenbird.formats.quants import WEIGHT_TYPES
from ovenbird.formats.tensor import BLOCK_SIZES, TensorType
from tests.backends.gpu.test_ops import assert_matches_reference
from tests.backends.op_cases import CHECKPOINT_TYPES, constant, per_token, per_token_ids

KINDS = sorted(kind for kind in WEIGHT_TYPES if kind.name not in GROUPED or kind.name in CHECKPOINT_TYPES)
# Both narrow arithmetics start from the same bytes, so float16 is tried on one type with each kind of them.
DECODINGS = [
    *((kind, "float32") for kind in KINDS),
    *((kind, "int8") for kind in KINDS if isinstance(ENCODINGS[kind.name], Quant)),
    *((TensorType[name], "float16") for name in ("Q8_0", "Q4_1", "Q6_K", "IQ4_NL")),
]


@pytest.mark.peers
@pytest.mark.parametrize(("kind", "arithmetic"), DECODINGS, ids=lambda value: getattr(value, "name", value))
def test_every_type_is_decoded_exactly(kind, arithmetic, gpu, use_tuning):
    """Random bytes reach codes and scales that no quantiser would. Three blocks leave a unit unaligned.

    The check on first use also puts the type through the kernels for few tokens.
    """
    use_tuning(Tuning(prompts=arithmetic, decoding=arithmetic))
    columns = 3 * max(BLOCK_SIZES[kind][0], 32) if BLOCK_SIZES[kind][0] < 256 else 512
    tensor = random_tensor(kind, (70, columns), np.random.default_rng(1))
    product = g.mul_mat(g.weight(tensor), g.input("x", (g.Axis.TOKENS, columns)))
    decoded = run_graph({"y": product}, {"x": np.eye(columns, dtype=np.float32)}, device=gpu)["y"]
    np.testing.assert_allclose(decoded.T, tensor.to_array(), rtol=1e-6, atol=1e-5)


@pytest.mark.peers
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_the_rows_of_a_table_of_every_type_are_decoded_exactly(kind, gpu, unchecked):
    table = random_tensor(kind, (5, 3 * max(BLOCK_SIZES[kind][0], 32)), np.random.default_rng(1))
    ids = np.array([[4, 0], [2, 4]], np.int32)
    rows = g.get_rows(g.weight(table), g.input("ids", ids.shape, g.DType.I32))
    decoded = run_graph({"y": rows}, {"ids": ids}, device=gpu)["y"]
    np.testing.assert_allclose(decoded, table.to_array()[ids], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_row_takes_little_more_memory_than_in_its_file(name):
    layout = Layout(ENCODINGS[name], 4096)
    values, size = BLOCK_SIZES[TensorType[name]]
    assert 4 * layout.units * layout.vectors * layout.lanes <= 1.04 * (4096 // values * size) + 1


@pytest.mark.peers
@pytest.mark.parametrize("shape", [(200, 256), (5, 40, 256), (3, 100, 256)], ids=["rows", "experts", "both"])
def test_a_matrix_that_is_larger_than_a_binding_is_split(shape, gpu, device, monkeypatch):
    matrix = constant(*shape, encoding="f16")

    def upload_in_parts(device, tensor):
        with monkeypatch.context() as patch:
            patch.setattr(device, "binding_bytes", 2 * 32 * 512 * (2 if shape[0] == 5 else 1))
            return upload(device, tensor)

    assert len(upload_in_parts(device, matrix.op.tensor)) >= 3
    monkeypatch.setattr("ovenbird.backends.gpu.program.upload", upload_in_parts)
    if len(shape) == 2:
        product = g.add(g.mul_mat(matrix, per_token(256)), constant(200))
    else:
        product = g.mul_mat_id(matrix, per_token(1, 256), per_token_ids(2, shape[0]))
    assert_matches_reference({"y": product}, gpu, 2e-5, [(1,), (70,)])
