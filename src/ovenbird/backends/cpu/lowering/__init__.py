"""From a graph to the steps of a plan: `context` holds the state, and the other modules one function for each op."""

from collections.abc import Callable

from ovenbird.backends.cpu.lowering import attention, indexing, matmul, sequence
from ovenbird.backends.cpu.lowering.context import Lowering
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
    ops.Attention: attention.attention,
    ops.StoreKeys: sequence.store_keys,
    ops.NgramIds: sequence.ngram_ids,
    ops.SsmConv: sequence.ssm_conv,
    ops.SsmScan: sequence.ssm_scan,
    ops.GatedDeltaNet: sequence.gated_delta_net,
}


def lower(lowering: Lowering) -> dict[str, Buffer]:
    """Fill in the steps, and return the buffers of the graph's outputs."""
    for node in lowering.graph.nodes:
        if node.inputs and node not in lowering.buffers and not lowering.defer(node):
            with lowering.making(node):
                lower_op = LOWERINGS.get(type(node.op))
                lowering.buffers[node] = lower_op(lowering, node, node.op) if lower_op else lowering.buffer(node)
    return {key: lowering.buffer(node) for key, node in lowering.graph.outputs.items()}
