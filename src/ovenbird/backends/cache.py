"""The seam between the runtime, which holds page numbers, and a program, which holds the memory behind them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ovenbird.base.errors import OptionError
from ovenbird.base.host import reserve
from ovenbird.base.memory import BUDGET
from ovenbird.graph.ops import KVSlot, Slot, StateSlot

PAGE_TOKENS = 32
NULL_PAGE = 0  # never handed out: it stands in tables for pages that a window has left behind
FLOAT16_MAX = 65504.0  # keys and values are clamped to it
_USUAL_CONTEXT = 8192
_USUAL_STATES = 8
_MAX_SEQUENCES = 1024


@dataclass(frozen=True)
class Group:
    """A cache group: the slots that share a page table. They have full attention, one window, or recurrent states."""

    slots: tuple[Slot, ...]
    # The program can keep a recurrent state after each token of a draft: see `Span`.
    rolls_back: bool = field(default=False, kw_only=True)

    @cached_property
    def recurrent(self) -> bool:
        return isinstance(self.slots[0], StateSlot)

    @cached_property
    def window(self) -> int | None:
        return getattr(self.slots[0], "window", None)

    @cached_property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        """The canonical layout: each array's name, and the shape of one token's row or of the whole state."""
        shapes: dict[str, tuple[int, ...]] = {}
        for slot in self.slots:
            if isinstance(slot, KVSlot):
                shapes |= slot.arrays
            else:
                shapes[slot.key] = slot.shape
        return shapes

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.recurrent else np.float16)

    @cached_property
    def page_bytes(self) -> int:
        values = sum(math.prod(shape) for shape in self.arrays.values())
        return values * self.dtype.itemsize * (1 if self.recurrent else PAGE_TOKENS)

    def pack(self, arrays: Mapping[str, np.ndarray]) -> list[memoryview]:
        """The bytes of each array in turn, little-endian and in C order."""
        stored = self.dtype.newbyteorder("<")
        return [np.ascontiguousarray(arrays[name], stored).data.cast("B") for name in self.arrays]

    def unpack(self, content: bytes | memoryview, rows: int) -> dict[str, np.ndarray]:
        """The arrays, of so many positions, whose packed bytes were joined to make `content`."""
        shapes = {name: shape if self.recurrent else (rows, *shape) for name, shape in self.arrays.items()}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split(np.frombuffer(content, self.dtype.newbyteorder("<")), ends[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def pages_needed(self, length: int, chunk: int) -> int:
        """The most pages that a sequence holds on its way to `length` tokens, `chunk` at a time."""
        if self.recurrent:
            return 1
        whole = math.ceil(length / PAGE_TOKENS)
        return min(whole, math.ceil((self.window + chunk) / PAGE_TOKENS) + 1) if self.window else whole


@dataclass(frozen=True)
class CacheLayout:
    """The groups, and how many pages each has, NULL_PAGE included."""

    groups: tuple[Group, ...]
    capacities: tuple[int, ...]

    @classmethod
    def plan(
        cls,
        slots: Iterable[Slot],
        *,
        context: int,
        chunk: int,
        memory: int | None,
        kv_share: float = 1.0,
        rolls_back: bool = False,
    ) -> "CacheLayout":
        """Share `memory` between the groups as a usual sequence would. K/V pages take `kv_share` of float16's size."""
        groups = group_slots(slots, rolls_back=rolls_back)
        sizes = [group.page_bytes * (1 if group.recurrent else kv_share) for group in groups]
        usual = [_USUAL_STATES if g.recurrent else g.pages_needed(min(context, _USUAL_CONTEXT), chunk) for g in groups]
        budget = (BUDGET.cache_share(0) if memory is None else memory) - sum(sizes)
        if budget < 0:
            raise OptionError(f"cache_memory must be at least {math.ceil(sum(sizes)):,} bytes for this model")
        sequences = min(budget / (np.dot(sizes, usual) or 1), _MAX_SEQUENCES)
        return cls(groups, tuple(2 + int(sequences * pages) for pages in usual))

    def group_of(self, slot: Slot) -> int:
        return next(index for index, group in enumerate(self.groups) if slot in group.slots)

    def restricted_to(self, slots: Iterable[Slot]) -> "CacheLayout":
        """The layout of a part of the graph: groups that it does not use are dropped, and the rest keep their size."""
        groups = group_slots(slots)
        return CacheLayout(groups, tuple(self.capacities[self.group_of(group.slots[0])] for group in groups))


def group_slots(slots: Iterable[Slot], *, rolls_back: bool = False) -> tuple[Group, ...]:
    members: dict[float, list[Slot]] = {}
    for slot in slots:
        members.setdefault((slot.window or 0) if isinstance(slot, KVSlot) else math.inf, []).append(slot)
    return tuple(Group(tuple(members[kind]), rolls_back=rolls_back and kind == math.inf) for kind in sorted(members))


class Cache(Protocol):
    """A program's cache memory. The runtime builds fork, truncate, export and import on these three calls.

    `table` is a page table as in `Span`. Arrays are in the canonical layout of `Group.arrays`: float16 with one row
    per position from `start` to `stop`, or a float32 state, for which the range means nothing. `write` also rounds
    float32 rows.
    """

    layout: CacheLayout

    def copy(self, group: int, source: int, target: int) -> None:
        """Make page `target` equal to page `source`."""

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]: ...

    def write(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None: ...


class HostCache:
    """A paged cache in this process's memory, which is taken as pages are first written.

    `pages[name]` is [page, token, heads, size] for K/V and [page, *shape] for a state. A subclass may order the
    memory behind those axes as its kernels like, by overriding `_allocate`.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.pages = {
            name: self._allocate(
                name, group, (capacity, *shape) if group.recurrent else (capacity, PAGE_TOKENS, *shape)
            )
            for group, capacity in zip(layout.groups, layout.capacities, strict=True)
            for name, shape in group.arrays.items()
        }

    def _allocate(self, name: str, group: Group, shape: tuple[int, ...]) -> np.ndarray:
        # Faults for small pages would take a tenth of a prompt's time.
        memory = reserve(math.prod(shape) * group.dtype.itemsize, huge_pages=True)
        return memory.view(group.dtype).reshape(shape)

    def copy(self, group: int, source: int, target: int) -> None:
        for name in self.layout.groups[group].arrays:
            self.pages[name][target] = self.pages[name][source]

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        described = self.layout.groups[group]
        if described.recurrent:
            # One large copy gets huge pages, and so takes a fraction of the time of one for each layer.
            states = np.concatenate([self.pages[name][table[0]] for name in described.arrays], axis=None)
            return described.unpack(states.data, 1)
        rows = page_rows(table, start, stop)
        return {name: self.rows(name, rows) for name in described.arrays}

    def write(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None:
        described = self.layout.groups[group]
        if described.recurrent:
            for name in described.arrays:
                self.pages[name][table[0]] = arrays[name]
            return
        count = len(arrays[next(iter(described.arrays))])
        rows = page_rows(table, start, start + count)
        for name in described.arrays:
            self.set_rows(name, rows, arrays[name])

    def rows(self, name: str, index: Any) -> np.ndarray:
        """A copy of the keys or values at an index of the axes [page, token]."""
        return self.pages[name][index]

    def set_rows(self, name: str, index: Any, values: np.ndarray) -> None:
        self.pages[name][index] = values


def page_rows(table: Sequence[int], start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """The page of each position from `start` to `stop`, and its row in that page."""
    entries, rows = np.divmod(np.arange(start, stop), PAGE_TOKENS)
    return np.asarray(table, np.intp)[entries], rows
