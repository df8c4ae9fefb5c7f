"""Routines that quantise a matrix: a search for each group's scale, and GPTQ's error feedback.

    weight = scale * level - minimum        a *group* of 16 or 32 columns shares a scale and a minimum
    scale = unit * factor                   in a K type, a *block* of 256 shares a float16 unit for each of the two

Rows never depend on each other, so they are taken 32 at a time, one in each lane, and every lane makes its own
choices without a branch. Such a *panel* is stored column by column, as [columns, 32].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import inf
from typing import NamedTuple

import numpy as np

from ovenbird.backends.cpu.codegen.control import Variable, loop, select
from ovenbird.backends.cpu.codegen.maths import ceil_div, clamp, fma, maximum, minimum, round_to_int, transposed
from ovenbird.backends.cpu.codegen.values import Index, Operand, Pointer, Value, constant, constant_array
from ovenbird.backends.cpu.compiler import Routine
from ovenbird.backends.cpu.kernels.float_matmul import Tile
from ovenbird.backends.shared.language import F32, I8, I32, I64, isa
from ovenbird.backends.shared.weights.blocks import Float

PANEL_ROWS = 32
_REFITS = 2
_ROUNDER = 1.5 * 2**23  # adding it and taking it away again leaves the nearest whole number

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Grid:
    """The values that a block type can hold. Without `factors`, a group's scale and minimum are float16 themselves."""

    levels: range | tuple[int, ...]
    group: int = 32
    factors: range | None = None
    has_minimum: bool = False

    @property
    def groups(self) -> int:
        """In a block."""
        return 256 // self.group if self.factors else 1

    def starts(self, density: int) -> Pairs:
        """The scalings that a search begins with. A higher `density` gives more of them.

        With a minimum, a pair has the levels on which a group's least and greatest values are to fall. Without one,
        its first number is the level for the value of the greatest magnitude. Past the last level, values are clipped.
        """
        low = self.levels[0]
        high = self.levels[-1]
        if self.has_minimum:
            clipped = np.linspace(-0.35, 0.65, 2 + 2 * density).tolist()
            return [(low - below, high + above) for below, above in product(clipped, clipped)]
        step = self.levels[1] - low
        slack = min(max(1.2, len(self.levels) / 16), 4)  # fine levels can afford to leave a few unused
        near_low = np.linspace(low + slack * step, low - 0.8 * step, 14 * density)
        near_high = np.linspace(high - 0.6 * step, high + 0.6 * step, 5 * density)
        return [(level, 0.0) for level in [*near_low.tolist(), *near_high.tolist()]]

    def neighbours(self, reach: int) -> Pairs:
        """The steps, in the scale and in the minimum, to the storable scalings around one."""
        steps = range(-reach, reach + 1)
        return [pair for pair in product(steps, steps if self.has_minimum else [0]) if any(pair)]


class Scaling(NamedTuple):
    """A scale and a minimum in each lane, or the units or the factors of the two."""

    scale: Value
    minimum: Value


class _Vectors:
    """An array of vectors that have a lane for each row of a panel."""

    def __init__(self, first: Pointer) -> None:
        self.first = first

    def __add__(self, count: Index) -> "_Vectors":
        return _Vectors(self.first + count * PANEL_ROWS)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).first.load(PANEL_ROWS)

    def __setitem__(self, index: Index, value: Value) -> None:
        (self + index).first.store(value)

    def scaling(self, index: Index) -> Scaling:
        return Scaling(self[index * 2], self[index * 2 + 1])

    def set_scaling(self, index: Index, scaling: Scaling) -> None:
        self[index * 2] = scaling.scale
        self[index * 2 + 1] = scaling.minimum


class _Best:
    """In each lane, the scaling with the least loss so far."""

    def __init__(self, first: Scaling) -> None:
        self._loss = Variable(_all(inf))
        self._scale = Variable(first.scale)
        self._minimum = Variable(first.minimum)

    @property
    def scaling(self) -> Scaling:
        return Scaling(self._scale.value, self._minimum.value)

    def offer(self, scaling: Scaling, loss: Value) -> None:
        is_better = loss < self._loss.value
        self._loss.value = select(is_better, loss, self._loss.value)
        self._scale.value = select(is_better, scaling.scale, self._scale.value)
        self._minimum.value = select(is_better, scaling.minimum, self._minimum.value)


@dataclass(frozen=True)
class ToPanels(Routine):
    """The routine that turns rows of any float type into panels of float32. The last row fills up the last panel."""

    encoding: Float
    signature = (I8, int, int, F32)

    def define(self, source: Pointer, rows: Value, columns: Value, panels: Pointer) -> None:
        lanes = isa().lanes
        source = source.view(self.encoding.element)
        with loop(0, ceil_div(rows, PANEL_ROWS) * PANEL_ROWS, lanes) as first:
            starts = [source + minimum(first + lane, rows - 1) * columns for lane in range(lanes)]
            target = panels + first // PANEL_ROWS * PANEL_ROWS * columns + first % PANEL_ROWS
            with loop(0, columns, lanes) as column:
                square = transposed([self.encoding.widen((start + column).load(lanes)) for start in starts])
                for offset, values in enumerate(square):
                    (target + (column + offset) * PANEL_ROWS).store(values)


@dataclass(frozen=True)
class RoundPanels(Routine):
    """The routine that rounds panels to a grid, so that the sum of `importance` times squared error is least.

    Columns are rounded in `order`, which keeps each group together, and `importance` is in that order too. With
    `feeds_back`, the j-th column's error times `feedback[k // group, j, k % group]` is added to each later column k
    before that is rounded.

    Each panel gets `levels` [columns], `factors` [groups, 2], `units` [blocks, 2] and one of `losses`, all as vectors.
    `scratch` has room for a vector for each column and 96 more.
    """

    grid: Grid
    feeds_back: bool
    signature = (F32, int, int, I32, F32, F32, F32, I8, F32, F32, F32)

    def define(
        self,
        panels: Pointer,
        count: Value,
        columns: Value,
        order: Pointer,
        importance: Pointer,
        feedback: Pointer,
        scratch: Pointer,
        levels: Pointer,
        factors: Pointer,
        units: Pointer,
        losses: Pointer,
    ) -> None:
        grid = self.grid
        groups = columns // grid.group
        blocks = groups // grid.groups
        with loop(0, count) as panel:
            weights = _Vectors(panels) + panel * columns
            scalings = _Vectors(factors) + panel * groups * 2  # fitted ones, until their factors take their place
            panel_units = _Vectors(units) + panel * blocks * 2

            def each_group() -> Iterator[_Group]:
                with loop(0, columns, grid.group) as start:
                    group = _Group(grid, start, order, importance, _Vectors(scratch))
                    group.read(weights)
                    yield group

            if grid.factors or not self.feeds_back:
                for group in each_group():
                    scalings.set_scaling(group.number, group.fit())
            with loop(0, blocks) as block:
                panel_units.set_scaling(block, _units_for(grid, scalings + block * grid.groups * 2))

            loss = Variable(_all(0))
            for group in each_group():
                unit = panel_units.scaling(group.number // grid.groups)
                if self.feeds_back:
                    group.take_feedback(feedback + group.start * columns)
                    chosen = group.choose_with_feedback(unit)
                else:
                    chosen = group.choose_near(scalings.scaling(group.number), unit)
                scalings.set_scaling(group.number, chosen)
                loss.value += group.round(_times(chosen, unit), _Vectors(levels) + panel * columns, weights)
            _Vectors(losses)[panel] = loss.value


def _units_for(grid: Grid, fitted: _Vectors) -> Scaling:
    """The units with which a block's largest scale and minimum just reach the largest factor."""
    if not grid.factors:
        return Scaling(_all(1), _all(1))
    scale = Variable(_all(0))
    most = Variable(_all(0))
    with loop(0, grid.groups) as index:
        each = fitted.scaling(index)
        scale.value = select(abs(each.scale) > abs(scale.value), each.scale, scale.value)
        most.value = maximum(each.minimum, most.value)
    largest = grid.factors[0] or grid.factors[-1]
    return Scaling(_as_half(scale.value / largest), _as_half(most.value / largest))


class _Group:
    """The group that is being rounded: the one whose columns are `order[start:]`."""

    def __init__(self, grid: Grid, start: Value, order: Pointer, importance: Pointer, scratch: _Vectors) -> None:
        self.start = start
        self.number = order[start].to(I64) // grid.group
        self._grid = grid
        self._order = order + start
        self._importance = importance + start
        self._targets = scratch
        self._trial = scratch + 32  # the targets, as one candidate's own errors move them
        self._sums = scratch + 64
        self._errors = scratch + 96  # of all the columns so far
        self._feedback: Pointer | None = None  # among its own columns

    def read(self, weights: _Vectors) -> None:
        with loop(0, self._grid.group) as index:
            self._targets[index] = weights[self._column(index)]

    def take_feedback(self, feedback: Pointer) -> None:
        """Move the targets to where they best make up for the errors of the earlier groups."""
        size = self._grid.group
        tile_size = next(count for count in (8, 4, 2, 1) if count <= isa().float_tiles[0])
        with loop(0, size, tile_size) as first:
            tile = Tile(tile_size, PANEL_ROWS)
            with loop(0, self.start) as earlier:
                shares = feedback + earlier * size + first
                errors = (self._errors + earlier).first
                tile.add([shares[index] for index in range(tile_size)], lambda lane, count: (errors + lane).load(count))
            tile.store([(self._sums + (first + index)).first for index in range(tile_size)])
        self._feedback = feedback + self.start * size
        with loop(0, size) as index:
            shift = self._sums[index]
            self._targets[index] += shift
            self._feed(index, -shift, self._sums)  # leaving its weight is an error too, for the later columns

    def fit(self) -> Scaling:
        """The best scaling that is found, storable or not. Each start gives levels, and least squares fits to those."""
        grid = self._grid
        total = Variable(_all(0))
        total_x = Variable(_all(0))
        with loop(0, grid.group) as index:
            total.value += self._importance[index]
            total_x.value = fma(self._importance[index], self._targets[index], total_x.value)

        extremes = self._extremes()
        best = _Best(self._start(extremes, *grid.starts(1)[0]))
        for pair in _each(grid.starts(1)):
            best.offer(*self._refit(self._start(extremes, *pair), total.value, total_x.value))
        with loop(0, _REFITS):
            best.offer(*self._refit(best.scaling, total.value, total_x.value))
        return best.scaling

    def choose_near(self, fitted: Scaling, unit: Scaling) -> Scaling:
        """The best factors around a fitted scaling."""
        nearest = self._factors(fitted, unit)
        return self._best_around(nearest, unit, 1).scaling if self._grid.factors else nearest

    def choose_with_feedback(self, unit: Scaling) -> Scaling:
        """Feedback moves a group's later values, so each candidate is judged by rounding the whole group with it."""
        best = self._best_around(self._factors(self.fit(), unit), unit, 1 if self._grid.has_minimum else 3)
        extremes = self._extremes()
        for pair in _each(self._grid.starts(2)):
            factors = self._factors(self._start(extremes, *pair), unit)
            best.offer(factors, self._loss(_times(factors, unit)))
        return best.scaling

    def round(self, scaling: Scaling, levels: _Vectors, weights: _Vectors) -> Value:
        """Write the levels, note the errors for the groups to come, and return the loss."""
        loss = Variable(_all(0))
        for index, level, value in self._rounded(scaling, loss):
            levels[self._column(index)] = round_to_int(level).to(I8)
            if self._feedback:
                self._errors[self.start + index] = weights[self._column(index)] - value
        return loss.value

    def _column(self, index: Value) -> Value:
        return self._order[index].to(I64)

    def _feed(self, index: Value, error: Value, values: _Vectors) -> None:
        assert self._feedback
        shares = self._feedback + index * self._grid.group
        with loop(index + 1, self._grid.group) as later:
            values[later] = fma(error, shares[later], values[later])

    def _rounded(self, scaling: Scaling, loss: Variable) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the columns, for each one's index, level and rounded value. It adds to `loss`."""
        size = self._grid.group
        values = self._targets
        if self._feedback:
            values = self._trial
            with loop(0, size) as index:
                values[index] = self._targets[index]
        inverse = _inverse(scaling.scale)
        with loop(0, size) as index:
            x = values[index]
            level = self._level(x, inverse, scaling.minimum)
            value = fma(level, scaling.scale, -scaling.minimum)
            miss = x - value
            loss.value = fma(miss * self._importance[index], miss, loss.value)
            yield index, level, value
            if self._feedback:
                self._feed(index, self._targets[index] - value, values)

    def _loss(self, scaling: Scaling) -> Value:
        loss = Variable(_all(0))
        for _ in self._rounded(scaling, loss):
            pass
        return loss.value

    def _level(self, x: Value, inverse: Value, offset: Value) -> Value:
        """The nearest level, as a float."""
        levels = self._grid.levels
        x = (x + offset if self._grid.has_minimum else x) * inverse
        if isinstance(levels, range):
            return _whole(x, levels)
        level = _all(levels[0])
        for below, above in pairwise(levels):
            level = select(x > (below + above) / 2, _all(above), level)
        return level

    def _extremes(self) -> tuple[Value, Value]:
        low = Variable(_all(0 if self._grid.factors else inf))  # a K type's minimum cannot be negative
        high = Variable(_all(-inf))
        with loop(0, self._grid.group) as index:
            low.value = minimum(self._targets[index], low.value)
            high.value = maximum(self._targets[index], high.value)
        return low.value, high.value

    def _start(self, extremes: tuple[Value, Value], first: Operand, second: Operand) -> Scaling:
        """The scaling that a pair of `Grid.starts` stands for."""
        low, high = extremes
        if not self._grid.has_minimum:
            return Scaling(select(high > -low, high, low) / first, _all(0))
        scale = (high - low) / (second - first)
        return Scaling(scale, scale * first - low)

    def _refit(self, scaling: Scaling, total: Value, total_x: Value) -> tuple[Scaling, Value]:
        """The least-squares scaling for the levels that this one gives, and its loss less that of all zeros."""
        grid = self._grid
        inverse = _inverse(scaling.scale)
        levels, squares, products = (Variable(_all(0)) for _ in range(3))
        with loop(0, grid.group) as index:
            x = self._targets[index]
            level = self._level(x, inverse, scaling.minimum)
            weighted = level * self._importance[index]
            levels.value += weighted
            squares.value = fma(weighted, level, squares.value)
            products.value = fma(weighted, x, products.value)

        offset = _all(0)
        if grid.has_minimum:
            spread = total * squares.value - levels.value * levels.value
            fitted = (levels.value * products.value - squares.value * total_x) / spread
            offset = select(spread > total * squares.value * 1e-5, fitted, scaling.minimum)  # or all are one level
            if grid.factors:
                offset = maximum(offset, 0.0)
        along = fma(offset, levels.value, products.value)
        scale = along * _inverse(squares.value)
        return Scaling(scale, offset), offset * fma(offset, total, total_x * 2.0) - scale * along

    def _factors(self, scaling: Scaling, unit: Scaling) -> Scaling:
        """The storable factors that come nearest to a scaling."""
        if not (factors := self._grid.factors):
            return Scaling(*map(_as_half, scaling))
        return Scaling(*(_whole(part * _inverse(size), factors) for part, size in zip(scaling, unit, strict=True)))

    def _best_around(self, centre: Scaling, unit: Scaling, reach: int) -> _Best:
        best = _Best(centre)
        for up, across in _each([(0, 0), *self._grid.neighbours(reach)]):
            if limits := self._grid.factors:
                factors = Scaling(_whole(centre.scale + up, limits), _whole(centre.minimum + across, limits))
            else:  # steps that move the outermost level by a twentieth of its distance from the next
                step = centre.scale * (0.1 / len(self._grid.levels))
                moved = Scaling(fma(step, up, centre.scale), fma(centre.scale * 0.05, across, centre.minimum))
                factors = self._factors(moved, unit)
            best.offer(factors, self._loss(_times(factors, unit)))
        return best


def _each(pairs: Pairs) -> Iterator[tuple[Value, Value]]:
    """A loop over pairs of constants."""
    content = np.array(pairs, np.float32).tobytes()
    table = constant_array(f"pairs_{content.hex()}", content, F32)
    with loop(0, len(pairs)) as index:
        yield table[index * 2], table[index * 2 + 1]


def _all(number: float) -> Value:
    return constant(number, F32, PANEL_ROWS)


def _whole(x: Value, limits: range) -> Value:
    return clamp(x, limits[0], limits[-1]) + _ROUNDER - _ROUNDER


def _inverse(x: Value) -> Value:
    return select(abs(x) > 1e-30, 1.0 / x, 0.0)


def _as_half(x: Value) -> Value:
    return isa().from_half(isa().to_half(x))


def _times(factors: Scaling, unit: Scaling) -> Scaling:
    return Scaling(factors.scale * unit.scale, factors.minimum * unit.minimum)
