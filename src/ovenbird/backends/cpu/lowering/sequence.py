"""Ops that look along a sequence."""

from ovenbird.backends.cpu.kernels import recurrent
from ovenbird.backends.cpu.kernels.arguments import StridedRows
from ovenbird.backends.cpu.kernels.kernel import Kernel
from ovenbird.backends.cpu.kernels.pages import StoreKeys
from ovenbird.backends.cpu.kernels.rope import Rope, RopeAngles, turns_per_position
from ovenbird.backends.cpu.lowering.context import Lowering
from ovenbird.backends.shared.buffers import Buffer, extent_of
from ovenbird.graph import Node, ops


def rope(lowering: Lowering, node: Node, op: ops.Rope) -> Buffer:
    x, positions = node.inputs
    extent = extent_of(positions.shape[:1])
    rotated = 2 * len(op.frequencies)

    def angles() -> Buffer:
        with lowering.making(positions, label="rope"):
            table = lowering.allocate((positions.shape[0], 2, rotated))
            turns = Buffer.over(turns_per_position(op, positions.row_size))
            kernel = RopeAngles(extent, rotated, op.magnitude, positions.row_size)
            lowering.add(kernel, positions=lowering.dense(positions), turns=turns, out=table)
        return table

    out = lowering.allocate(node.shape)
    kernel = Rope(extent, x.dim(1), x.dim(2), rotated, op.interleaved)
    lowering.add(kernel, x=lowering.rows(x, 2), angles=lowering.once((op, lowering.buffer(positions)), angles), out=out)
    return out


def store_keys(lowering: Lowering, node: Node, op: ops.StoreKeys) -> Buffer:
    cache = lowering.cache
    kernel = StoreKeys(extent_of(node.shape[:1]), cache.page_layout(op.slot), cache.layout.group_of(op.slot))
    lowering.add(kernel, pages=cache.rows_of(op.slot), sources=[lowering.rows(x, 2) for x in node.inputs])
    return lowering.buffer(node.inputs[0])


def ngram_ids(lowering: Lowering, node: Node, op: ops.NgramIds) -> Buffer:
    kernel = recurrent.NgramIds(lowering.cache.layout.group_of(op.slot), op)
    return _recur(lowering, node, op.slot, kernel, tokens=lowering.dense(*node.inputs))


def ssm_conv(lowering: Lowering, node: Node, op: ops.SsmConv) -> Buffer:
    x, filters = node.inputs
    channels = filters.dim(0)
    taps = filters.dim(1)
    stored = lowering.buffer(filters)
    with lowering.making(filters, label="copy"):
        by_tap = lowering.evaluate(
            stored.window((taps, channels), stored.strides[::-1]), lowering.allocate((taps, channels))
        )
    kernel = recurrent.SsmConv(lowering.cache.layout.group_of(op.slot), channels, taps)
    return _recur(lowering, node, op.slot, kernel, x=lowering.rows(x), filters=(by_tap, channels))


def ssm_scan(lowering: Lowering, node: Node, op: ops.SsmScan) -> Buffer:
    heads, depth, size = op.slot.shape
    kernel = recurrent.SsmScan(lowering.cache.layout.group_of(op.slot), heads, node.inputs[3].dim(1), depth, size)
    return _recur(lowering, node, op.slot, kernel, inputs=_token_rows(lowering, node))


def gated_delta_net(lowering: Lowering, node: Node, op: ops.GatedDeltaNet) -> Buffer:
    heads, depth, size = op.slot.shape
    kernel = recurrent.GatedDeltaNet(lowering.cache.layout.group_of(op.slot), heads, node.inputs[0].dim(1), depth, size)
    return _recur(lowering, node, op.slot, kernel, inputs=_token_rows(lowering, node))


def _token_rows(lowering: Lowering, node: Node) -> list[StridedRows]:
    """Each input with one row per token. A constant is the same row for all."""
    return [lowering.rows(x, len(x.shape) - bool(x.dynamic_axis)) for x in node.inputs]


def _recur(lowering: Lowering, node: Node, slot: ops.StateSlot, kernel: Kernel, **inputs: object) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(kernel, states=lowering.cache.rows_of(slot), out=out, **inputs)
    return out
