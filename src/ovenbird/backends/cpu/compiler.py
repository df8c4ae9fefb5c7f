"""From a routine to the address of its machine code, through the disk cache."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from ovenbird.backends.cpu.codegen.values import ADDRESS, Pointer, Value, current_builder
from ovenbird.backends.cpu.isa.choice import host
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.shared.language import I64, Type, current_isa
from ovenbird.base.code import code_digest
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.fork import Hooks, Rank, around_fork

log = logging.getLogger(__name__)

_EMITTING_PACKAGES = ("ovenbird.backends", "ovenbird.graph", "ovenbird.formats", "ovenbird.base")


class Routine(ABC):
    """A native function, as a frozen dataclass whose `repr` tells it from every other.

    `signature` has the element type of each pointer that it takes, and `int` for each 64-bit integer.
    """

    signature: ClassVar[Sequence[Type]]

    @abstractmethod
    def define(self, *arguments: Any) -> None:
        """Emit the body."""


def build_module(routine: Routine, name: str, isa: Isa, machine: Any) -> Any:
    """The routine as an optimised LLVM module for `machine`."""
    module = ir.Module()
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    kinds = routine.signature
    function = ir.Function(module, ir.FunctionType(I64, [I64 if kind is int else ADDRESS for kind in kinds]), name)
    function.attributes.add("nounwind")
    entry = function.append_basic_block()
    body = function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    current_builder.set(builder)
    current_isa.set(isa)
    routine.define(*(Value(a) if k is int else Pointer(a, k) for a, k in zip(function.args, kinds, strict=True)))
    builder.ret(I64(0))

    compiled = llvm.parse_assembly(str(module))
    compiled.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False  # kernels do their own
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(compiled, passes)
    return compiled


class _Loader:
    """The process's machine code. It is small, shared by all programs and never freed, so no thread can outlive it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.addresses: dict[tuple[Isa, Routine], int] = {}
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()[1:]))

    def load(self, name: str, code: bytes) -> int:
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        return self.engine.get_function_address(name)


_loaders: list[_Loader] = []


def _loader() -> _Loader:
    """Threads that come at once may each make one. All must use the same, or code would be freed while it runs."""
    if not _loaders:
        loader = _Loader()
        around_fork(Rank.COMPILER, Hooks(loader.lock.acquire, loader.lock.release, loader.lock.release))
        _loaders.append(loader)
    return _loaders[0]


def _target_machine(processor: tuple[str, str]) -> Any:
    return llvm.Target.from_triple(host()[0]).create_target_machine(*processor, opt=3, jit=True)


class Compiler:
    """The compiler for one instruction set. Machine code is keyed by the processor and by the code that emits it."""

    def __init__(self, isa: Isa, disk: DiskCache) -> None:
        self.isa = isa
        self.disk = disk
        self._processor = isa.processor(*host()[1:])
        self.key = cache_key(
            isa.name, host()[0], self._processor, llvmlite.__version__, code_digest(*_EMITTING_PACKAGES)
        )

    def address(self, routine: Routine) -> int:
        loader = _loader()
        with loader.lock:
            if (address := loader.addresses.get((self.isa, routine))) is None:
                key = cache_key(self.key, routine)
                name = f"{type(routine).__name__}_{key}"
                code = self.disk.remember("kernels", key, lambda: self._compile(routine, name))
                address = loader.addresses[self.isa, routine] = loader.load(name, code)
            return address

    def _compile(self, routine: Routine, name: str) -> bytes:
        started = time.perf_counter()
        machine = _target_machine(self._processor)
        code = machine.emit_object(build_module(routine, name, self.isa, machine))
        log.debug("compiled %.200r in %.2f s", routine, time.perf_counter() - started)
        return code
