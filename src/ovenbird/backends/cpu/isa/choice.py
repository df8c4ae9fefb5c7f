"""Which instruction sets this processor can run."""

import os

from numpy._core._multiarray_umath import __cpu_features__

from ovenbird.backends.cpu.codegen.compiler import host
from ovenbird.backends.cpu.isa.arm import NeonDotprod
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.isa.x86 import Avx2, Avx512Vnni, AvxVnni
from ovenbird.base.errors import DeviceError

FASTEST_FIRST = (Avx512Vnni(), AvxVnni(), Avx2(), NeonDotprod(), Isa())


def candidates() -> list[Isa]:
    """Those that the host has, fastest first. OVENBIRD_ISA names the one to start from."""
    _, _, features = host()
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if __cpu_features__.get("ASIMDDP"):  # LLVM does not report Arm's dot product, and NumPy knows on every system
        present |= NeonDotprod.features
    usable = [isa for isa in FASTEST_FIRST if isa.features <= present]
    names = [isa.name for isa in usable]
    wanted = os.environ.get("OVENBIRD_ISA") or names[0]
    if wanted not in names:
        raise DeviceError(f"OVENBIRD_ISA is {wanted!r}, but this processor runs only {', '.join(names)}")
    return usable[names.index(wanted) :]
