"""Kernels' arguments. The annotations of a kernel's `run` declare them, and a step gives them by name.

    in `run`                      in the step
    Value                         an int
    Code                          a Routine
    Floats, Ints, Doubles         a Buffer
    FloatRows, IntRows, ByteRows  a Buffer or an address, and a stride
    a NamedTuple of these         a dict
    Many[one of these]            a list; it must come last

They travel as an array of 64-bit words, which `write_arguments` fills and `read_arguments` takes apart.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value
from ovenbird.backends.cpu.compiler import Routine
from ovenbird.backends.shared.buffers import Buffer
from ovenbird.backends.shared.language import F32, F64, I8, I32

T = TypeVar("T")
Word = Buffer | Routine | int
StridedRows = tuple[Buffer | int, int]


class Rows(NamedTuple):
    """Evenly spaced rows."""

    first: Pointer
    stride: Index

    def at(self, row: Index) -> Pointer:
        return self.first + self.stride * row


Code = Annotated[Value, Routine]
Floats = Annotated[Pointer, F32]
Doubles = Annotated[Pointer, F64]
Ints = Annotated[Pointer, I32]
FloatRows = Annotated[Rows, F32]
IntRows = Annotated[Rows, I32]
ByteRows = Annotated[Rows, I8]


class Many(Generic[T]):
    """Any number of arguments of one type. The kernel knows how many."""

    def __init__(self, kind: Any, words: Pointer) -> None:
        self._kind = kind
        self._words = words

    def __getitem__(self, index: Index) -> T:
        return _read(self._kind, self._words + index * _word_count(self._kind))


def write_arguments(run: Callable[..., None], given: Mapping[str, Any]) -> list[Word]:
    """The words for a kernel's `run`. Raises TypeError unless the arguments are those that it declares."""
    return list(_write_fields(run, given))


def read_arguments(run: Callable[..., None], words: Pointer) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, kind in _declared(run).items():
        if get_origin(kind) is Many:
            arguments[name] = Many(get_args(kind)[0], words)
        else:
            arguments[name] = _read(kind, words)
            words += _word_count(kind)
    return arguments


@cache
def _declared(owner: Any) -> dict[str, Any]:
    hints = get_type_hints(owner, include_extras=True)
    return {name: kind for name, kind in hints.items() if name not in ("call", "return")}


def _write_fields(owner: Any, given: Mapping[str, Any]) -> Iterator[Word]:
    declared = _declared(owner)
    if declared.keys() != given.keys():
        raise TypeError(f"{owner.__qualname__} takes {', '.join(declared)}, and was given {', '.join(given)}")
    for name, kind in declared.items():
        yield from _write(kind, given[name], f"{name} of {owner.__qualname__}")


def _write(kind: Any, given: Any, name: str) -> Iterator[Word]:
    base = _base(kind)
    match given:
        case int() if kind is Value:
            yield given
        case Routine() if kind is Code:
            yield given
        case Buffer() if base is Pointer:
            yield given
        case (Buffer() | int(), int()) if base is Rows:
            yield from given
        case list() if get_origin(kind) is Many:
            for item in given:
                yield from _write(get_args(kind)[0], item, name)
        case dict() if hasattr(kind, "_fields") and base is not Rows:
            yield from _write_fields(kind, given)
        case _:
            raise TypeError(f"{name} cannot be of type {type(given).__name__}")


def _read(kind: Any, words: Pointer) -> Any:
    base = _base(kind)
    if base is Value:
        return words[0]
    if base is Pointer:
        return Pointer.at(words[0], get_args(kind)[1])
    if base is Rows:
        return Rows(Pointer.at(words[0], get_args(kind)[1]), words[1])
    return kind(**read_arguments(kind, words))


def _word_count(kind: Any) -> int:
    base = _base(kind)
    if base in (Value, Pointer):
        return 1
    return 2 if base is Rows else sum(map(_word_count, _declared(kind).values()))


def _base(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind
