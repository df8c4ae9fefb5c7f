"""Loops, branches and variables, and a thread's place in its dispatch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from ovenbird.backends.gpu.wgsl.shader import GRID_WIDTH, shader
from ovenbird.backends.gpu.wgsl.values import Index, Operand, Value, as_value, emit
from ovenbird.backends.shared.language import I32


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Operand) -> None:
        self._first = as_value(initial)
        self._name = shader().name("variable")
        shader().line(f"var {self._name} = {self._first};")

    @property
    def value(self) -> Value:
        return emit(self._name, self._first.element, self._first.lanes, pure=False)

    @value.setter
    def value(self, value: Value) -> None:
        shader().line(f"{self._name} = {value};")


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """The kernel's `for index in range(start, stop, step)`, with no bound below zero. A loop in Python unrolls."""
    name = shader().name("index")
    with shader().block(f"for (var {name} = {as_value(start)}; {name} < {as_value(stop)}; {name} += {as_value(step)})"):
        yield emit(name, I32, pure=False)


def when(condition: Value) -> AbstractContextManager[None]:
    return shader().block(f"if {condition}")


def return_if(condition: Value) -> None:
    """Before a `barrier`, the condition must be the same for the whole workgroup."""
    with when(condition):
        shader().line("return;")


def barrier() -> None:
    """Wait for the workgroup's other threads, and see what they have written to its memory."""
    shader().line("workgroupBarrier();")


def storage_barrier() -> None:
    """Wait for the workgroup's other threads, and see what they have written to the device's buffers."""
    shader().line("storageBarrier();")


def thread() -> Value:
    """This thread's number in its workgroup."""
    return Value("local_invocation_index", I32)


def workgroup() -> Value:
    """This workgroup's number. A dispatch may have more of them than were asked for."""
    return emit(f"workgroup_id.y * {GRID_WIDTH}u + workgroup_id.x", I32)
