"""Which weights the CPU plugin multiplies in integers. No property tells, so a tiny product is tried."""

import numpy as np

from ovenbird.backends.openvino.api import core, device_errors, floats, matmul, opset, ov, reshape
from ovenbird.backends.openvino.devices import Device
from ovenbird.formats.quants import FORMATS
from ovenbird.formats.tensor import TensorType

_ROWS, _GROUPS, _GROUP = 32, 8, 32


def integer_types(device: Device) -> set[TensorType]:
    """The plugin rounds activations in groups of 32, so weights in smaller groups stay on its float kernels."""
    if not _multiplies_in_integers(device):
        return set()
    return {kind for kind, block in FORMATS.items() if block.group % _GROUP == 0}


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
