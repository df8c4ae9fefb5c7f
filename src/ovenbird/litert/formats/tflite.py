"""What Python needs from a TFLite flatbuffer: its signatures and operators, or its named weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import FileRange
from ovenbird.litert.formats.flat import UINT8, UINT64, Record, damaged, reading
from ovenbird.litert.formats.sections import Section

MAGIC = b"TFL3"
FLOATS = ("float32", "float16")

_TYPES = {0: "float32", 1: "float16", 2: "int32", 4: "int64", 6: "bool", 7: "int16", 9: "int8", 17: "int4"}
_LOOPS = {119, 200}  # WHILE and STABLEHLO_WHILE
_MAX_OPERATOR_KINDS = 1024
_MAX_SIGNATURES = 128
_MAX_PORTS = 512
_MAX_WEIGHTS = 1 << 14
_MAX_ENTRIES = 256


class Port(NamedTuple):
    """An input or output of a signature. An axis whose length the caller chooses is -1."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Resize(NamedTuple):
    """The `length` that is to replace a graph's `placeholder`, in every size that is a multiple of that."""

    placeholder: int
    length: int

    def of(self, size: int) -> int:
        return size if size % self.placeholder else size // self.placeholder * self.length


class Signature(NamedTuple):
    """An entry point of a TFLite model."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]


class Weight(NamedTuple):
    """A named tensor of a TFLite model, not yet read."""

    dtype: str
    shape: tuple[int, ...]
    data: FileRange


@dataclass(frozen=True, eq=False)
class FlatModel:
    """A TFLite model inside a bundle. A file of weights alone has no signatures.

    With `resize`, the signatures are those that the graph will have once that is done.
    """

    section: Section
    signatures: Mapping[str, Signature]
    custom_operators: frozenset[str]
    has_loops: bool
    resize: Resize | None = None

    @classmethod
    def read(cls, section: Section) -> "FlatModel":
        if section.data[4:8].read() != MAGIC:
            raise damaged(section.file.path, f"its section {section.name} is not a TFLite model")
        with reading(section.file.path, f"its section {section.name}"):
            model = Record(section.data)
            operators = model.children(1, _MAX_OPERATOR_KINDS)
            return cls(
                section,
                {entry.text(2): _signature(model, entry) for entry in model.children(7, _MAX_SIGNATURES)},
                frozenset(operator.text(1) for operator in operators) - {""},
                any({operator.number(0, UINT8), operator.number(3)} & _LOOPS for operator in operators),
            )

    def resized(self, placeholder: int, length: int) -> "FlatModel":
        resize = Resize(placeholder, length)

        def resized(ports: Mapping[str, Port]) -> dict[str, Port]:
            return {name: Port(dtype, tuple(map(resize.of, shape))) for name, (dtype, shape) in ports.items()}

        signatures = {key: Signature(*map(resized, signature)) for key, signature in self.signatures.items()}
        return replace(self, signatures=signatures, resize=resize)

    def check_ends(self) -> None:
        if self.has_loops:
            raise self.unsupported("a loop, which might never end")

    def check_ports(self, key: str) -> None:
        inputs, outputs = self.signatures[key]
        for name, (dtype, shape) in (*inputs.items(), *outputs.items()):
            if dtype not in (*FLOATS, "int32", "int16", "int8", "bool") or min(shape, default=0) < 1:
                raise self.unsupported(f"{name} of type {dtype} and shape {list(shape)} in {key}")

    def unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"{self.section.file.path}: the graph {self.section.name} cannot be run, as it has {what}; "
            "export the model with the default options of `litert-torch export_hf`, or use a GGUF of it"
        )

    def entries(self) -> dict[str, int]:
        """The metadata: each name, and the number of the buffer that holds its value."""
        with reading(self.section.file.path, "its metadata"):
            return {entry.text(0): entry.number(1) for entry in Record(self.section.data).children(6, _MAX_ENTRIES)}

    def buffer(self, index: int, name: str) -> FileRange:
        whole = self.section.data
        with reading(self.section.file.path, name):
            buffer = Record(whole).children(4)[index]
            start = buffer.number(1, UINT64)
            size = buffer.number(2, UINT64)
            if start + size > len(whole):
                raise ValueError(f"it should end at byte {start + size:,} of {len(whole):,}")
            return whole[start : start + size] if size else buffer.content(0)

    def weights(self) -> dict[str, Weight]:
        tensors: list[Record] = []
        with reading(self.section.file.path, "its list of weights"):
            for subgraph in Record(self.section.data).children(2, _MAX_ENTRIES):
                tensors += subgraph.children(0, _MAX_WEIGHTS - len(tensors))
            named = {tensor.text(3): tensor for tensor in tensors}
            return {
                name: Weight(_dtype(tensor), tensor.shape(0), self.buffer(tensor.number(2), name))
                for name, tensor in named.items()
            }


def _signature(model: Record, entry: Record) -> Signature:
    tensors = model.children(2)[entry.number(4)].children(0)
    return Signature(_ports(entry.children(0, _MAX_PORTS), tensors), _ports(entry.children(1, _MAX_PORTS), tensors))


def _ports(entries: Sequence[Record], tensors: Sequence[Record]) -> dict[str, Port]:
    named = {entry.text(0): tensors[entry.number(1)] for entry in entries}
    return {name: Port(_dtype(tensor), tensor.shape(7) or tensor.shape(0)) for name, tensor in named.items()}


def _dtype(tensor: Record) -> str:
    number = tensor.number(1, UINT8)
    return _TYPES.get(number, f"type {number}")
