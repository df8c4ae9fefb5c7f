"""Giving a graph the cache length that is wanted, in place of the placeholder that it was exported with.

The placeholder is a prime, so any size that it divides stands for a multiple of the length. LiteRT can replace it as it
loads a graph, but its Python API has no way to ask for that.
"""

import mmap
import struct
from collections.abc import Iterator

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from ovenbird.litert.formats.tflite import Resize

_OPERATORS = schema.BuiltinOperator
# Which input of an operator is a list of sizes.
_SIZES_INPUT = {
    _OPERATORS.FILL: 0,
    _OPERATORS.RESHAPE: 1,
    _OPERATORS.BROADCAST_TO: 1,
    _OPERATORS.RANGE: 1,
    _OPERATORS.SLICE: 2,
}
_INTEGERS = {schema.TensorType.INT32: "<i4", schema.TensorType.INT64: "<i8"}
_BUFFER_SIZE_SLOT = 8  # in the vtable of a buffer whose data lies outside the flatbuffer

Writable = bytearray | mmap.mmap


def resize_graph(content: Writable, resize: Resize) -> None:
    """Change a TFLite model in place. The schema's arrays are views of `content`."""
    model = schema.Model.GetRootAs(content, 0)
    codes = [model.OperatorCodes(index) for index in range(model.OperatorCodesLength())]
    kinds = [max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) for code in codes]
    subgraphs = [model.Subgraphs(index) for index in range(model.SubgraphsLength())]
    shortened = {0}  # buffers, which tensors may share; the first is always empty
    for subgraph in subgraphs:
        for tensor in _tensors(subgraph):
            shape = tensor.ShapeAsNumpy()
            if not (shape % resize.placeholder == 0).any():
                continue
            if tensor.Buffer() not in shortened:
                shortened.add(tensor.Buffer())
                _shorten(content, model.Buffers(tensor.Buffer()), shape.tolist(), resize)
            _replace(shape, resize)
            if tensor.ShapeSignatureLength():
                _replace(tensor.ShapeSignatureAsNumpy(), resize)
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            kind = kinds[operator.OpcodeIndex()]
            if kind == _OPERATORS.STABLEHLO_COMPOSITE:
                _replace_attributes(operator, resize)
            elif kind in _SIZES_INPUT and _SIZES_INPUT[kind] < operator.InputsLength():
                sizes = subgraph.Tensors(operator.Inputs(_SIZES_INPUT[kind]))
                if sizes.Type() in _INTEGERS:
                    _replace(_data(content, model.Buffers(sizes.Buffer())).view(_INTEGERS[sizes.Type()]), resize)


def _tensors(subgraph: schema.SubGraph) -> Iterator[schema.Tensor]:
    """Those that have axes."""
    return (tensor for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())) if tensor.ShapeLength())


def _replace(sizes: np.ndarray, resize: Resize) -> None:
    sizes[:] = [resize.of(size) for size in sizes.tolist()]


def _data(content: Writable, buffer: schema.Buffer) -> np.ndarray:
    if buffer.DataLength():
        return buffer.DataAsNumpy()
    return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())


def _shorten(content: Writable, buffer: schema.Buffer, shape: list[int], resize: Resize) -> None:
    """A constant with a value for each position, such as the positions themselves, keeps its first ones."""
    data = _data(content, buffer)
    if not data.size:
        return
    kept = data.reshape(*shape, -1)[tuple(slice(resize.of(size)) for size in shape)].flatten()
    data[: kept.size] = kept
    table = buffer._tab
    if buffer.DataLength():  # a vector's length comes just before its values
        struct.pack_into("<I", content, table.Vector(table.Offset(4)) - 4, kept.size)
    else:
        struct.pack_into("<Q", content, table.Pos + table.Offset(_BUFFER_SIZE_SLOT), kept.size)


def _replace_attributes(operator: schema.Operator, resize: Resize) -> None:
    table = operator.BuiltinOptions2()
    options = schema.StableHLOCompositeOptions()
    options.Init(table.Bytes, table.Pos)
    if options.Name() == b"odml.cache_update":
        stored = options.CompositeAttributesAsNumpy()
        edited = bytearray(stored)
        for value in flexbuffers.GetRoot(edited).AsMap.Values:
            if value.IsInt:
                value.MutateInt(resize.of(value.AsInt))
        stored[:] = np.frombuffer(edited, np.uint8)
