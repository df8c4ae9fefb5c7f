"""A graph to an OpenVINO model, op by op through one table."""

from collections.abc import Callable
from typing import Any

from ovenbird.backends.openvino import attention, lowerings, ports, recurrence
from ovenbird.backends.openvino.api import Value, opset, ov
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.ports import Form
from ovenbird.backends.openvino.translation import Translation
from ovenbird.backends.openvino.weights import Weights
from ovenbird.graph import Graph, Node, ops

# A lowering takes the translation, the node, its op and the values of its inputs.
LOWERINGS: dict[type[ops.Op], Callable[..., Value]] = {
    ops.Input: lowerings.given,
    ops.BatchInput: lowerings.batch_field,
    ops.Unary: lowerings.unary,
    ops.Binary: lowerings.binary,
    ops.Scale: lowerings.scale,
    ops.Clamp: lowerings.clamp,
    ops.RmsNorm: lowerings.rms_norm,
    ops.Norm: lowerings.norm,
    ops.SoftMax: lowerings.soft_max,
    ops.SumRows: lowerings.sum_rows,
    ops.MulMat: lowerings.mul_mat,
    ops.MulMatId: lowerings.mul_mat_id,
    ops.Im2col: lowerings.im2col,
    ops.Conv: lowerings.conv,
    ops.GetRows: lowerings.get_rows,
    ops.TopK: lowerings.top_k,
    ops.Take: lowerings.take,
    ops.HeadIds: lowerings.head_ids,
    ops.Rope: lowerings.rope,
    ops.Attention: attention.attention,
    ops.SsmConv: recurrence.ssm_conv,
    ops.SsmScan: recurrence.ssm_scan,
    ops.GatedDeltaNet: recurrence.gated_delta_net,
    ops.Reshape: lowerings.reshaped,
    ops.Permute: lowerings.permuted,
    ops.Slice: lowerings.sliced,
    ops.View: lowerings.view,
    ops.Concat: lowerings.concat,
    ops.Write: lowerings.write,
}


def translate(graph: Graph, form: Form, device: Device, weights: Weights) -> Any:
    """The model's results are the graph's outputs and then `ports.new_arrays`."""
    translation = Translation(graph, form, device)
    values: dict[Node, Value] = {}

    def value_of(node: Node) -> Value:
        return weights.value(node.op.tensor) if isinstance(node.op, ops.Weight) else values[node]

    for number, node in enumerate(graph.nodes):
        if not isinstance(node.op, ops.Weight):
            values[node] = LOWERINGS[type(node.op)](translation, node, node.op, *map(value_of, node.inputs))
            if node.inputs:
                values[node].set_friendly_name(f"{node.op.name}#{number} {node.name}".strip())
    results = [opset.result(value_of(node), key) for key, node in graph.outputs.items()]
    results += [opset.result(translation.new_arrays[name], name) for name in ports.new_arrays(graph, form.keeping)]
    return ov.Model(results, translation.assignments, list(translation.parameters.values()), "ovenbird")
