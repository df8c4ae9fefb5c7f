"""From a graph to the steps of a plan: `context` holds the state, and the other modules one function for each op."""

from collections.abc import Callable

from ovenbird.backends.gpu.lowering import indexing, matmul, sequence
from ovenbird.backends.gpu.lowering.context import Lowering
from ovenbird.backends.shared import views
from ovenbird.backends.shared.buffers import Buffer
from ovenbird.graph import ops

LOWERINGS: dict[type[ops.Op], Callable[..., Buffer]] = {
    **views.LOWERINGS,
    ops.MulMat: matmul.mul_mat,
    ops.MulMatId: matmul.mul_mat_id,
    ops.Conv: matmul.conv,
    ops.Im2col: matmul.im2col,
    ops.GetRows: indexing.get_rows,
    ops.TopK: indexing.top_k,
    ops.Take: indexing.take,
    ops.Rope: sequence.rope,
    ops.Attention: sequence.attention,
    ops.StoreKeys: sequence.store_keys,
    ops.NgramIds: sequence.recurrence,
    ops.SsmConv: sequence.recurrence,
    ops.SsmScan: sequence.recurrence,
    ops.GatedDeltaNet: sequence.recurrence,
}


def lower(lowering: Lowering) -> dict[str, Buffer]:
    """Fill in the steps, and return the buffers of the graph's outputs, all dense."""
    for node in lowering.graph.nodes:
        left_to_reader = node in lowering.buffers or sequence.is_rotated_by_readers(lowering, node)
        if node.inputs and not left_to_reader and not lowering.defer(node):
            with lowering.making(node):
                lower_op = LOWERINGS.get(type(node.op))
                lowering.buffers[node] = lower_op(lowering, node, node.op) if lower_op else lowering.buffer(node)
    return {key: lowering.dense(node) for key, node in lowering.graph.outputs.items()}
