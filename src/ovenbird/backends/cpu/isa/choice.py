"""Which instruction sets this processor can run."""

import ctypes
import os
import sys
from functools import cache

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from ovenbird.backends.cpu.isa.arm import NeonDotprod, NeonI8mm
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.isa.x86 import Avx2, Avx512Bf16, Avx512Vnni, AvxVnni
from ovenbird.base.errors import DeviceError

FASTEST_FIRST = (Avx512Bf16(), Avx512Vnni(), AvxVnni(), Avx2(), NeonI8mm(), NeonDotprod(), Isa())
_UNFINISHED_MODELS = {"oryon-1"}  # Snapdragon X. LLVM aborts with "incomplete machine model" if it is named.
_AT_HWCAP2 = 26
_HWCAP2_I8MM = 1 << 13


@cache
def host() -> tuple[str, str, str]:
    """The host's target triple, processor name and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems tell only the processor's name, which implies them
        features = ""
    name = llvm.get_host_cpu_name()
    return llvm.get_process_triple(), "generic" if name in _UNFINISHED_MODELS else name, features


def candidates(precision: str = "f32") -> list[Isa]:
    """Those that the host has, fastest first. OVENBIRD_ISA names the one to start from."""
    _, _, features = host()
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if __cpu_features__.get("ASIMDDP"):  # LLVM does not report Arm's dot product, and NumPy knows on every system
        present |= NeonI8mm.features if _has_i8mm() else NeonDotprod.features
    usable = [isa for isa in FASTEST_FIRST if isa.features <= present]
    usable = [isa for isa in usable if precision == "bf16" or not isa.multiplies_bfloat16]
    names = [isa.name for isa in usable]
    wanted = os.environ.get("OVENBIRD_ISA") or names[0]
    if wanted not in names:
        raise DeviceError(f"OVENBIRD_ISA is {wanted!r}, but this processor runs only {', '.join(names)}")
    return usable[names.index(wanted) :]


def _has_i8mm() -> bool:
    """Only Linux is asked, as the one system where these kernels have run."""
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_I8MM)
