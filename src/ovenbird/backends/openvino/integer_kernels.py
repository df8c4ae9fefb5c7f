"""Which weights the CPU plugin multiplies in integers. No property tells, so a tiny product is tried."""

import math
from dataclasses import replace

import numpy as np

from ovenbird.backends.openvino.api import core, device_errors, floats, matmul, opset, ov, reshape
from ovenbird.backends.openvino.devices import Device
from ovenbird.formats.quants import FORMATS
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Graph, ops

_GROUP_PROPERTY = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
_GROUP = 32  # the plugin's default
_BREAK_EVEN = 2 / 3  # on Zen 5
_ROWS = 32
_GROUPS = 8


def fit_activation_groups(device: Device, graph: Graph) -> Device:
    """The plugin has one size of group for a whole model. Groups of 16 slow the other types, so most must need them."""
    tensors = _quantised_matrices(graph)
    in_sixteens = sum(math.prod(tensor.shape) for tensor in tensors if FORMATS[tensor.type].group == 16)
    if in_sixteens <= _BREAK_EVEN * sum(math.prod(tensor.shape) for tensor in tensors):
        return device
    return replace(device, properties={_GROUP_PROPERTY: "16", **device.properties})


def integer_types(device: Device, graph: Graph) -> set[TensorType]:
    """Weights whose groups are smaller than the activations' stay on the float kernels."""
    if not (_quantised_matrices(graph) and _multiplies_in_integers(device)):
        return set()
    group = int(device.properties.get(_GROUP_PROPERTY, _GROUP))
    return {kind for kind, block in FORMATS.items() if block.group % group == 0}


def _quantised_matrices(graph: Graph) -> list[Tensor]:
    weights = [node.inputs[0].op for node in graph.nodes if isinstance(node.op, ops.MulMat)]
    return [op.tensor for op in weights if isinstance(op, ops.Weight) and op.tensor.type in FORMATS]


def _multiplies_in_integers(device: Device) -> bool:
    """It does with VNNI, unless a property forbids it. It then rounds small activations beside a large one to 0."""
    weights = np.ones((_ROWS, _GROUPS, _GROUP), np.int8)
    weights[..., 0] = 0
    activations = np.ones((1, _GROUPS * _GROUP), np.float32)
    activations[:, ::_GROUP] = 1000
    scales = floats(np.linspace(1, 2, _ROWS * _GROUPS).reshape(_ROWS, _GROUPS, 1))
    matrix = reshape(opset.convert(opset.constant(weights), "f32") * scales, _ROWS, _GROUPS * _GROUP)
    x = opset.parameter(activations.shape, np.float32)
    model = ov.Model(matmul(x, matrix, flip_b=True), [x])
    with device_errors(f"compile the model for {device.name}"):
        compiled = core().compile_model(model, device.name, dict(device.properties))
        return not compiled(activations)[0].any()
