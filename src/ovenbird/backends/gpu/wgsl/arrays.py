"""The three kinds of memory: the device's buffers, a workgroup's shared memory, and a thread's own."""

from collections.abc import Sequence

from ovenbird.backends.gpu.wgsl.shader import Binding, shader
from ovenbird.backends.gpu.wgsl.values import Index, Operand, Value, as_value, emit, type_name
from ovenbird.backends.shared.buffers import Buffer
from ovenbird.backends.shared.language import F16, F32, I32, Type
from ovenbird.graph import Axis

Indices = tuple[Index, ...]


class Array:
    """A buffer, indexed by its axes. As in NumPy's broadcasting, it ignores leading indices that it has no axes for.

    With several `lanes`, one access takes that many adjacent values, and the last index counts such vectors.
    Items of float16 are packed, and so fill only the first half of their storage.
    """

    def __init__(self, buffer: Buffer, element: Type = F32, lanes: int = 1) -> None:
        assert is_aligned(buffer, lanes)
        self._buffer = buffer
        self._element = element
        self._stored = F16 if element is F16 else I32  # so that one binding serves floats and integers
        self._lanes = lanes

    def __getitem__(self, indices: Index | Indices) -> Value:
        binding, place = self._locate(indices)
        return emit(place, self._stored, self._lanes, pure=not binding.written).view(self._element)

    def __setitem__(self, indices: Index | Indices, value: Operand) -> None:
        binding, place = self._locate(indices)
        binding.written = True
        shader().line(f"{place} = {as_value(value).view(self._stored)};")

    def for_update(self) -> "Array":
        """Call this before reading what the kernel also writes."""
        self._bind().written = True
        return self

    def _bind(self) -> Binding:
        return shader().bind(self._buffer.storage, type_name(self._stored, self._lanes))

    def _locate(self, indices: Index | Indices) -> tuple[Binding, str]:
        *outer, last = self._buffer.strides
        strides = [*(stride // self._lanes for stride in outer), last]
        given = indices if isinstance(indices, tuple) else (indices,)
        terms = [index * stride for index, stride in zip(given[-len(strides) :], strides, strict=True) if stride]
        # With the numbers added last, neighbouring accesses share the rest of the sum.
        known = sum(term for term in terms if isinstance(term, int)) + self._buffer.offset // self._lanes
        position = sum(term for term in terms if isinstance(term, Value)) + known
        binding = self._bind()
        return binding, f"{binding.name}[{as_value(position)}]"


def is_aligned(buffer: Buffer, lanes: int) -> bool:
    """Whether the buffer's rows can be read in vectors of so many values."""
    *outer, last = buffer.strides
    return lanes == 1 or (last == 1 and all(each % lanes == 0 for each in (buffer.offset, *outer)))


def unravel(index: Index, shape: Sequence[int | Axis]) -> Indices:
    """The index on each axis of the item with this number, counted in row-major order."""
    indices: list[Index] = []
    for length in reversed(shape[1:]):
        assert isinstance(length, int)
        indices.insert(0, index % length if length > 1 else 0)
        index //= length
    return (index, *indices)


class Local:
    """An array of a thread's own, or one that is `shared` by its workgroup."""

    def __init__(self, length: int, element: Type = F32, lanes: int = 1, *, shared: bool = False) -> None:
        self._element = element
        self._lanes = lanes
        self._name = shader().name("shared" if shared else "local")
        space = "workgroup" if shared else "private"
        shader().declare(f"var<{space}> {self._name}: array<{type_name(element, lanes)}, {length}>;")

    def __getitem__(self, index: Index) -> Value:
        return emit(f"{self._name}[{as_value(index)}]", self._element, self._lanes, pure=False)

    def __setitem__(self, index: Index, value: Operand) -> None:
        shader().line(f"{self._name}[{as_value(index)}] = {as_value(value)};")
