"""Sums and maxima across a workgroup. Every one of its threads must take part, and each gets the result."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from ovenbird.backends.gpu.wgsl.arrays import Local
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, thread, when
from ovenbird.backends.gpu.wgsl.maths import LOWEST, maximum
from ovenbird.backends.gpu.wgsl.shader import SUBGROUPS, shader
from ovenbird.backends.gpu.wgsl.values import Value, emit
from ovenbird.backends.shared.language import F32, I32

_NARROWEST_SUBGROUP = 4
_FAN = 8


class Reduction(NamedTuple):
    """A way to combine floats, with its neutral value and the function that does it across a subgroup."""

    combine: Callable[[Value, Value], Value]
    neutral: float
    subgroup_function: str


SUM = Reduction(operator.add, 0.0, "subgroupAdd")
MAXIMUM = Reduction(maximum, LOWEST, "subgroupMax")


def across_workgroup(reduction: Reduction, values: Sequence[Value]) -> list[Value]:
    """Each of the values, combined with its counterparts in the other threads."""
    return (_by_subgroups if SUBGROUPS in shader().features else _through_memory)(reduction, values)


def across_team(reduction: Reduction, value: Value, size: int) -> Value:
    """The same among each `size` neighbouring threads."""
    threads = shader().threads
    if size == 1:
        return value
    if size == threads:
        return across_workgroup(reduction, [value])[0]
    given = Local(threads, shared=True)
    given[thread()] = value
    barrier()
    total = Variable(reduction.neutral)
    with loop(0, size) as member:
        total.value = reduction.combine(total.value, given[thread() // size * size + member])
    barrier()  # in a loop, the next round writes here again
    return total.value


def _by_subgroups(reduction: Reduction, values: Sequence[Value]) -> list[Value]:
    """It assumes neither a width of subgroups nor which threads they are made of."""
    names = ("subgroup_id", "subgroup_invocation_id", "num_subgroups")
    subgroup, lane, subgroups = (Value(shader().builtin(name), I32) for name in names)
    count = len(values)
    partials = Local(count * shader().threads // _NARROWEST_SUBGROUP, shared=True)
    combined = [emit(f"{reduction.subgroup_function}({value})", F32, pure=False) for value in values]
    with when(lane.equals(0)):
        for number, value in enumerate(combined):
            partials[subgroup * count + number] = value
    barrier()
    totals = [Variable(reduction.neutral) for _ in values]
    with loop(0, subgroups) as other:
        for number, total in enumerate(totals):
            total.value = reduction.combine(total.value, partials[other * count + number])
    barrier()  # in a loop, the next round writes here again
    return [total.value for total in totals]


def _through_memory(reduction: Reduction, values: Sequence[Value]) -> list[Value]:
    """A few threads each combine a share of the values, and then every thread combines their results."""
    threads = shader().threads
    given = Local(len(values) * threads, shared=True)
    partials = Local(len(values) * _FAN, shared=True)
    for number, value in enumerate(values):
        given[number * threads + thread()] = value
    barrier()
    with loop(thread(), len(values) * _FAN, threads) as partial:
        first = partial // _FAN * threads + partial % _FAN
        partials[partial] = reduce(reduction.combine, (given[first + at] for at in range(0, threads, _FAN)))
    barrier()
    return [
        reduce(reduction.combine, (partials[number * _FAN + part] for part in range(_FAN)))
        for number in range(len(values))
    ]
