import numpy as np
import psutil
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.shared.weights import samples
from ovenbird.formats.grouped import GROUPED
from ovenbird.formats.quants import FORMATS
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType
from tests.backends.openvino.programs import kernels, program_of
from tests.support import relative_error

COLUMNS = 512


def random_tensor(kind, *rows):
    """Random bytes are valid blocks of any type, once those with wild scales are left out."""
    random, (block_values, block_bytes) = np.random.default_rng(kind), BLOCK_SIZES[kind]
    count = np.prod(rows) * COLUMNS // block_values
    blocks = random.integers(0, 256, (16 * count, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(Tensor("", kind, (len(blocks), block_values), blocks.ravel()).to_array()).max(1)
    return Tensor(kind.name, kind, (*rows, COLUMNS), blocks[(sizes > 1e-4) & (sizes < 1e3)][:count].ravel())


def matmul_types(program, kind):
    return [types[1] for name, types in kernels(program) if name == kind]


def run_exactly(matrix, experts, tolerance=2e-6):
    """A program that has looked rows up and multiplied by these, with the reference's results."""
    x, ids = g.input("x", (g.Axis.TOKENS, COLUMNS)), g.input("ids", (g.Axis.TOKENS, 2), "int32")
    table = g.weight(matrix)
    outputs = {
        "rows": g.get_rows(table, g.tokens()),
        "product": g.mul_mat(table, x),
        "experts": g.mul_mat_id(g.weight(experts), g.reshape(x, (g.Axis.TOKENS, 1, COLUMNS)), ids),
    }
    inputs = {"x": np.random.default_rng(0).standard_normal((3, COLUMNS), np.float32), "ids": [[2, 0], [0, 2], [2, 2]]}
    # Where the processor has VNNI, the plugin would round the activations.
    program = program_of(g.Graph(outputs), device_properties={"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"})
    actual = program.run(Batch([Span([18, 0, 7], 0, [])]), inputs)
    for key, expected in run_graph(outputs, inputs, tokens=[18, 0, 7], device="reference").items():
        assert relative_error(actual[key], expected) < tolerance, key
    return program


GGML_TYPES = [kind for kind in FORMATS if kind.name not in GROUPED and kind != TensorType.NVFP4]


@pytest.mark.parametrize(
    ("name", "dense", "sparse"),
    [
        ("INT4_G128", "i4", "u4"),
        ("INT8_G32", "i8", "u8"),
        ("AFFINE5_G64_F16", "i8", "u8"),
        ("NVFP4", "f4e2m1", "i8"),
        ("FP8_G128", "f16", "f32"),  # the plugin widens any experts of 16 bits
        ("F8_E4M3", "f16", "f32"),
    ],
)
def test_the_types_of_checkpoints_stay_narrow(name, dense, sparse):
    random = np.random.default_rng(0)
    tensors = (samples.random_tensor(TensorType[name], (*rows, COLUMNS), random) for rows in ([19], [3, 16]))
    program = run_exactly(*tensors, tolerance=5e-4 if name == "FP8_G128" else 2e-6)
    assert dense in matmul_types(program, "FullyConnected")
    assert matmul_types(program, "GatherMatmul") == [sparse]


@pytest.mark.parametrize("kind", GGML_TYPES, ids=lambda kind: kind.name)
def test_every_block_type_stays_exact_and_compressed(kind):
    program = run_exactly(random_tensor(kind, 19), random_tensor(kind, 3, 16))
    narrow = FORMATS[kind].high - FORMATS[kind].low < 16
    # The plugin's integer kernels take signed weights with no zero point. Minimums are a float product of their own.
    shifts = ["f32"] if FORMATS[kind].low == 0 else []
    assert sorted(matmul_types(program, "FullyConnected")) == [*shifts, "i4" if narrow else "i8"]
    assert [name[1:] for name in matmul_types(program, "GatherMatmul")] == ["4" if narrow else "8"]


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_each_k_type_reaches_the_integer_kernels_if_q8_0_does(name):
    def rounds_activations(kind):
        graph = {"y": g.mul_mat(g.weight(random_tensor(kind, 32)), g.input("x", (g.Axis.TOKENS, COLUMNS)))}
        inputs = {"x": np.random.default_rng(0).standard_normal((3, COLUMNS), np.float32)}
        actual, exact = (run_graph(graph, inputs, device=device)["y"] for device in ("openvino", "reference"))
        assert relative_error(actual, exact) < 0.02
        return relative_error(actual, exact) > 1e-4

    assert rounds_activations(TensorType[name]) == rounds_activations(TensorType.Q8_0)


@pytest.mark.parametrize("encoding", ["f16", "bf16"])
def test_sixteen_bit_matrices_are_not_widened(encoding):
    product = g.mul_mat(g.constant(np.ones((16, 64)), encoding), g.input("x", (g.Axis.TOKENS, 64)))
    assert matmul_types(program_of(g.Graph({"y": product})), "FullyConnected") == [encoding]


def test_a_block_of_equal_values_which_has_a_minimum_and_no_scale():
    values = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    values[1, :32], values[2] = 1.5, 0
    table = g.constant(values, "q4_1")
    rows = run_graph({"rows": g.get_rows(table, g.tokens())}, tokens=range(4), device="openvino")["rows"]
    np.testing.assert_allclose(rows, table.op.tensor.to_array(), atol=1e-6)
    assert (rows[1, :32] == 1.5).all()


@pytest.mark.parametrize("kind", [TensorType.Q8_0, TensorType.Q6_K, TensorType.F16], ids=lambda kind: kind.name)
def test_no_length_of_step_makes_a_second_copy_of_a_matrix(kind, tmp_path):
    rows, x = 4096, np.random.default_rng(0).standard_normal((8, COLUMNS), np.float32)
    few = random_tensor(kind, 64) if kind in FORMATS else Tensor.from_array("", np.tile(x, (8, 1)), kind)
    data = np.tile(few.data, rows // 64)
    matrices = [Tensor("", kind, (rows, COLUMNS), np.roll(data, shift * few.row_bytes)) for shift in range(16)]
    given = g.input("x", (g.Axis.TOKENS, COLUMNS))
    outputs = {str(index): g.mul_mat(g.weight(matrix), given) for index, matrix in enumerate(matrices)}
    program = program_of(g.Graph(outputs), cache_dir=tmp_path)

    def private_memory_after(count):
        result = program.run(Batch([Span([5] * count, 0, [])]), {"x": x[:count]})["0"]
        assert relative_error(result, np.tile(x[:count] @ few.to_array().T, rows // 64)) < 0.02
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    before = private_memory_after(1)
    assert private_memory_after(8) - before < len(matrices) * data.nbytes / 2
