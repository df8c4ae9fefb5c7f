import logging
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np
import pytest

from ovenbird import DeviceError, run_graph
from ovenbird import graph as g
from ovenbird.backends.cpu.compiler import build_module, host
from ovenbird.backends.cpu.isa import choice
from ovenbird.backends.cpu.isa.arm import NeonDotprod, NeonI8mm
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.isa.x86 import Avx2, Avx512Bf16, Avx512Vnni, AvxVnni
from ovenbird.backends.cpu.kernels.bfloat16_matmul import Bfloat16Matmul
from ovenbird.backends.cpu.kernels.float_matmul import FloatMatmul
from ovenbird.backends.cpu.kernels.quant_matmul import QuantMatmul
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.formats.tensor import Tensor, TensorType
from tests.backends.op_cases import values
from tests.backends.test_ops import assert_matches_reference
from tests.support import relative_error

# Between them: signed, table and offset weights, float16 both ways, fused multiply-add and every tile size.
SAMPLE = [
    "weights-Q8_0",
    "weights-Q6_K",
    "weights-IQ4_NL",
    "weights-IQ3_S",
    pytest.param("weights-adjusted", marks=pytest.mark.peers),
    "float_matmuls",
    "activations",
    "attention-odd-sizes",
]


@dataclass(frozen=True)
class SixteenLanes(Isa):
    """AVX-512's shapes with portable arithmetic, so that its layouts and tiles are tested on any processor."""

    name = "sixteen-lanes"
    lanes = Avx512Vnni.lanes
    sum_registers = Avx512Vnni.sum_registers
    float_tiles = Avx512Vnni.float_tiles
    token_tiles = Avx512Vnni.token_tiles
    few_tokens = Avx512Vnni.few_tokens
    has_k_matmul = True


@dataclass(frozen=True)
class Broken(Isa):
    name = "broken"

    def add_products(self, total, weights, x):
        return total


@pytest.mark.parametrize("name", SAMPLE)
def test_the_portable_kernels_match_reference(name, monkeypatch):
    monkeypatch.setenv("OVENBIRD_ISA", "portable")
    assert_matches_reference(name, "cpu")


@pytest.mark.parametrize("name", ["weights-Q8_0", "weights-Q4_K", "float_matmuls", "attention-odd-sizes"])
def test_sixteen_lanes_match_reference(name, monkeypatch):
    monkeypatch.setattr(choice, "FASTEST_FIRST", [SixteenLanes()])
    assert_matches_reference(name, "cpu")


def assembly_of(routine, isa, triple, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(triple).create_target_machine(*isa.processor(processor, ""), opt=3)
    return machine.emit_assembly(build_module(routine, "routine", isa, machine))


@pytest.mark.parametrize(
    ("isa", "triple", "processor", "wanted"),
    [
        (Avx2(), "x86_64-pc-windows-msvc", "haswell", ["vpmaddubsw", "vpshufb", "vcvtph2ps"]),
        (AvxVnni(), "x86_64-unknown-linux-gnu", "alderlake", ["{vex}\tvpdpbusd\t%ymm", "vpshufb"]),
        (Avx512Vnni(), "x86_64-unknown-linux-gnu", "cascadelake", ["vpdpbusd\t%zmm", "vpshufb\t%zmm"]),
        (NeonDotprod(), "arm64-apple-macosx", "apple-m1", ["sdot", "tbl", "fcvtl", "fmla"]),
        (NeonI8mm(), "aarch64-unknown-linux-gnu", "neoverse-v1", ["smmla", "sdot"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_assembly_has_the_intended_instructions(isa, triple, processor, wanted):
    routines = QuantMatmul(ENCODINGS["IQ4_NL"]), FloatMatmul(ENCODINGS["F16"])
    assembly = "".join(assembly_of(routine, isa, triple, processor) for routine in routines)
    assert [instruction for instruction in wanted if instruction not in assembly] == []


def test_a_snapdragon_x_is_compiled_for_by_its_features(monkeypatch):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "oryon-1")
    processor = NeonDotprod().processor(host.__wrapped__()[1], "")
    assert processor == ("generic", "+dotprod,+neon")
    assert "sdot" in assembly_of(QuantMatmul(ENCODINGS["IQ3_S"]), NeonDotprod(), "aarch64-pc-windows-msvc", "generic")


def test_wrong_kernels_are_caught_and_the_next_instruction_set_is_used(monkeypatch, caplog):
    monkeypatch.setattr(choice, "FASTEST_FIRST", [Broken(), Isa()])
    with caplog.at_level(logging.WARNING):
        assert_matches_reference("weights-Q8_0", "cpu")
    assert "the broken kernels for Q8_0 are wrong here; using portable" in caplog.text


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("OVENBIRD_ISA", "abacus")
    with pytest.raises(DeviceError, match=r"runs only .*portable"):
        choice.candidates()


@pytest.mark.parametrize("columns", [2, 53, 70, 96])
def test_bfloat16_precision_rounds_the_activations_and_nothing_else(columns):
    """Where the processor lacks it, or the columns do not pair up, nothing is rounded."""
    matrix = g.constant(values(70, columns), "bf16")
    graph = {"y": g.mul_mat(matrix, g.input("x", (g.Axis.TOKENS, columns)))}
    x = values(23, columns, seed=1)
    is_rounded = choice.candidates("bf16")[0].multiplies_bfloat16 and columns % 2 == 0
    seen = Tensor.from_array("x", x, TensorType.BF16).to_array() if is_rounded else x
    together = run_graph(graph, {"x": x}, precision="bf16")["y"]
    assert relative_error(together, seen @ matrix.op.tensor.to_array().T) < 1e-6
    assert relative_error(run_graph(graph, {"x": x})["y"], x @ matrix.op.tensor.to_array().T) < 1e-6
    for count in range(1, 7):
        np.testing.assert_array_equal(run_graph(graph, {"x": x[:count]}, precision="bf16")["y"], together[:count])


def test_the_bfloat16_matmul_has_the_intended_instructions():
    assembly = assembly_of(Bfloat16Matmul(), Avx512Bf16(), "x86_64-pc-windows-msvc", "znver4")
    assert "vdpbf16ps\t%zmm" in assembly and "vcvtne2ps2bf16" in assembly
    assert "__chkstk" not in assembly
