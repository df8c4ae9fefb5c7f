"""Every kernel is emitted and linked, though not run, for the Arm machines that people have."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import llvmlite.binding as llvm
import pytest

from ovenbird import Engine
from ovenbird import graph as g
from ovenbird.backends.cpu.compiler import Compiler, Routine, build_module, host
from ovenbird.backends.cpu.isa import choice
from ovenbird.backends.cpu.isa.arm import NeonDotprod, NeonI8mm
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.kernels.rounding import RoundPanels, ToPanels
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.formats.tensor import TensorType
from ovenbird.quantise.grids import GRIDS
from tests.backends.op_cases import CASES, run_steps
from tests.support import fixture_path

TARGETS = {
    "apple": (NeonDotprod(), "arm64-apple-macosx", "apple-m1"),
    "graviton": (NeonI8mm(), "aarch64-unknown-linux-gnu", "neoverse-v1"),
    "snapdragon": (NeonDotprod(), "aarch64-pc-windows-msvc-elf", "generic"),  # llvmlite's JIT uses ELF on Windows
}
X86_ONLY = {"Bfloat16Matmul"}


def routines_in_use():
    """They are found by running the op cases with the portable kernels, whose vectors are as wide as NEON's."""
    routines, address = {}, Compiler.address
    choice.FASTEST_FIRST = [Isa()]
    Compiler.address = lambda self, routine: routines.setdefault(routine, address(self, routine))
    for build in CASES.values():
        run_steps(g.Graph(build()), "cpu")
    with Engine(fixture_path("models/qwen35/model.gguf")) as engine:  # for the kernels that read a file or copy a state
        engine.complete(list(range(1, 20)), max_tokens=1)
    rounding = [RoundPanels(GRIDS[TensorType[name]], feeds_back=True) for name in ("Q4_K", "IQ4_NL")]
    return [*routines, ToPanels(ENCODINGS["F16"]), *rounding]


def link_all(target):
    """In a process of its own, since LLVM aborts on what it cannot select or resolve."""
    isa, triple, processor = TARGETS[target]
    # llvmlite can read only the host's assembly. The one instruction that is written so runs under `make test-arm`.
    NeonDotprod.pause = Isa.pause
    host()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for name in ("bzero", "memcpy", "memset"):  # Mach-O's names for them, which LLVM looks up only on a Mac
        llvm.add_symbol(f"_{name}", ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value)

    def machine():
        return llvm.Target.from_triple(triple).create_target_machine(*isa.processor(processor, ""), opt=3, jit=True)

    empty = llvm.parse_assembly("")
    empty.triple = triple
    linker, emitter = llvm.create_mcjit_compiler(empty, machine()), machine()
    linked = set()
    for number, routine in enumerate(routines_in_use()):
        code = emitter.emit_object(build_module(routine, f"routine{number}", isa, emitter))
        linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        linker.finalize_object()
        if linker.get_function_address(f"routine{number}"):
            linked.add(type(routine).__name__)
    return linked


def kinds_of(base):
    for kind in base.__subclasses__():
        if not kind.__abstractmethods__ and kind.__module__.startswith("ovenbird") and kind.__name__[0] != "_":
            yield kind.__name__
        yield from kinds_of(kind)


@pytest.mark.peers
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_links(target):
    import ovenbird.backends.cpu.program  # noqa: F401

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(link_all, target).result() == set(kinds_of(Routine)) - X86_ONLY
