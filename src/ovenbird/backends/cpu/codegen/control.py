"""Loops, branches and variables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from ovenbird.backends.cpu.codegen.values import Index, Operand, Pointer, Value, alike, as_value, builder
from ovenbird.backends.shared.language import I64, Type


class Variable:
    """A value that loops and branches may change. It lives in a register while one is free."""

    def __init__(self, initial: Operand) -> None:
        first = as_value(initial)
        self._type = first.ir.type
        with builder().goto_entry_block():
            self._slot = builder().alloca(self._type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Operand) -> None:
        builder().store(as_value(value).ir, self._slot)


def local_array(element: Type, count: int) -> Pointer:
    """Memory on the stack. Keep it under 4 KiB: Windows would need a call to grow the stack by more."""
    with builder().goto_entry_block():
        array = builder().alloca(ir.ArrayType(element, count))
        array.align = 64
    return Pointer.at(Value(builder().ptrtoint(array, I64)), element)


class Loop:
    """An endless loop, for `repeat`."""

    def __init__(self) -> None:
        self.head = builder().append_basic_block()
        self.exit = builder().append_basic_block()

    def leave_if(self, condition: Value) -> None:
        rest = builder().append_basic_block()
        builder().cbranch(condition.ir, self.exit, rest)
        builder().position_at_end(rest)


@contextmanager
def repeat() -> Iterator[Loop]:
    forever = Loop()
    builder().branch(forever.head)
    builder().position_at_end(forever.head)
    yield forever
    builder().branch(forever.head)
    builder().position_at_end(forever.exit)


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """The kernel's `for index in range(start, stop, step)`. A loop in Python unrolls."""
    counter = Variable(start)
    with repeat() as counting:
        index = counter.value
        counting.leave_if(index >= stop)
        yield index
        counter.value = index + step


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


def tiles(start: Index, stop: Index, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover a range with as many tiles of each size as fit. The body is emitted once per size, for (first, size)."""
    for size in sizes:
        end = start + (as_value(stop) - start) // size * size
        with loop(start, end, size) as first:
            yield first, size
        start = end


def pieces(length: int, size: int) -> Iterator[tuple[Index, int]]:
    """`tiles` for a length that is known now: whole pieces in a loop, then what is left."""
    whole = length // size * size
    if whole:
        with loop(0, whole, size) as first:
            yield first, size
    if length > whole:
        yield whole, length - whole


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = (value.spread(condition.lanes) for value in alike(if_true, if_false))
    return Value(builder().select(condition.ir, a.ir, b.ir))


def call_address(address: Value, *arguments: Index | Pointer) -> Value:
    """Call native code that returns a 64-bit integer."""
    given = [each.ir if isinstance(each, Pointer) else as_value(each).ir for each in arguments]
    signature = ir.FunctionType(I64, [each.type for each in given])
    return Value(builder().call(builder().inttoptr(address.ir, signature.as_pointer()), given))


def return_early(condition: Value, result: Index) -> None:
    with when(condition):
        builder().ret(as_value(result).ir)


def load_acquire(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.ir, "acquire", 8, typ=I64))


def store_release(word: Pointer, value: Index) -> None:
    # llvmlite's atomic store takes only typed pointers.
    typed = builder().inttoptr(builder().ptrtoint(word.ir, I64), I64.as_pointer())
    builder().store_atomic(as_value(value).ir, typed, "release", 8)


def fetch_add(word: Pointer, amount: Index) -> Value:
    """Add atomically, and return what was there."""
    return Value(builder().atomic_rmw("add", word.ir, as_value(amount).ir, "acq_rel"))


def exchange(word: Pointer, value: Index) -> Value:
    """Store atomically, and return what was there."""
    return Value(builder().atomic_rmw("xchg", word.ir, as_value(value).ir, "acq_rel"))


def fence() -> None:
    """No load that follows is done before every earlier store can be seen."""
    builder().fence("seq_cst")
