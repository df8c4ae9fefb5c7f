"""Ops that look along a sequence."""

import math
from dataclasses import replace

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.cpu.buffers import ITEM, Buffer
from ovenbird.backends.cpu.kernels import recurrent
from ovenbird.backends.cpu.kernels.attention import SPLIT_TOKENS, Attend, AttentionShape, JoinSegments
from ovenbird.backends.cpu.kernels.kernel import Kernel
from ovenbird.backends.cpu.kernels.pages import PageLayout, StoreKeys
from ovenbird.backends.cpu.kernels.rope import Rope, RopeAngles, turns_per_position
from ovenbird.backends.cpu.lowering.context import Lowering, extent_of
from ovenbird.backends.cpu.plan import Argument
from ovenbird.graph import Node, ops


def rope(lowering: Lowering, node: Node, op: ops.Rope) -> Buffer:
    x, positions = node.inputs
    extent, rotated = extent_of(positions.shape), 2 * len(op.frequencies)

    def angles() -> Buffer:
        with lowering.making(positions, label="rope"):
            table, turns = lowering.allocate((*positions.shape, 2, rotated)), Buffer.over(turns_per_position(op))
            lowering.add(RopeAngles(extent, rotated, op.magnitude), lowering.dense(positions), turns, table)
        return table

    out = lowering.allocate(node.shape)
    kernel = Rope(extent, x.dim(1), x.dim(2), rotated, op.interleaved)
    lowering.add(kernel, *lowering.rows(x, 2), lowering.once((op, lowering.buffer(positions)), angles), out)
    return out


def attention(lowering: Lowering, node: Node, op: ops.Attention) -> Buffer:
    q, k, v = node.inputs
    shape = AttentionShape(
        extent_of(q.shape[:1]), PageLayout.of(k.dim(1), k.dim(2), v.dim(2)), q.dim(1) // k.dim(1), None
    )
    if op.slot:
        layout, group = lowering.cache.page_layout(op.slot), lowering.cache.layout.group_of(op.slot)
        shape = replace(shape, layout=layout, group=group, causal=op.causal, window=op.slot.window)
    else:
        shape = replace(shape, keys=k.dim(0))

    def store() -> tuple[Argument, int]:
        with lowering.making(k, v, label="store keys"):
            pages: tuple[Argument, int]
            if op.slot:
                pages = lowering.cache.rows_of(op.slot)
            else:
                pages = (
                    lowering.allocate((math.ceil(shape.keys / PAGE_TOKENS), shape.layout.bytes // ITEM)),
                    shape.layout.bytes,
                )
            kernel = StoreKeys(extent_of(k.shape[:1]), shape.layout, shape.group)
            lowering.add(kernel, *lowering.rows(k, 2), *lowering.rows(v, 2), *pages)
        return pages

    pages, out = lowering.once((op.slot, k, v), store), lowering.allocate(node.shape)
    segments = shape.most_segments(shape.keys or lowering.limits.context)
    partials = lowering.allocate((SPLIT_TOKENS, q.dim(1), segments, shape.partial_floats))
    lowering.add(Attend(shape, op.scale, op.soft_cap), *lowering.rows(q, 2), *pages, out, partials)
    lowering.add(JoinSegments(shape), out, partials)
    return out


def ssm_conv(lowering: Lowering, node: Node, op: ops.SsmConv) -> Buffer:
    x, filters = node.inputs
    channels, taps = filters.dim(0), filters.dim(1)
    stored = lowering.buffer(filters)
    with lowering.making(filters, label="copy"):
        by_tap = lowering.evaluate(
            stored.window((taps, channels), stored.strides[::-1]), lowering.allocate((taps, channels))
        )
    kernel = recurrent.SsmConv(lowering.cache.layout.group_of(op.slot), channels, taps)
    return _recur(lowering, node, op.slot, kernel, [*lowering.rows(x), by_tap, channels])


def ssm_scan(lowering: Lowering, node: Node, op: ops.SsmScan) -> Buffer:
    heads, depth, size = op.slot.shape
    kernel = recurrent.SsmScan(lowering.cache.layout.group_of(op.slot), heads, node.inputs[3].dim(1), depth, size)
    return _recur(lowering, node, op.slot, kernel, _token_rows(lowering, node))


def gated_delta_net(lowering: Lowering, node: Node, op: ops.GatedDeltaNet) -> Buffer:
    heads, depth, size = op.slot.shape
    kernel = recurrent.GatedDeltaNet(lowering.cache.layout.group_of(op.slot), heads, node.inputs[0].dim(1), depth, size)
    return _recur(lowering, node, op.slot, kernel, _token_rows(lowering, node))


def _token_rows(lowering: Lowering, node: Node) -> list[Argument]:
    """Each input with one row per token. A constant is the same row for all."""
    return [word for x in node.inputs for word in lowering.rows(x, len(x.shape) - bool(x.dynamic_axis))]


def _recur(lowering: Lowering, node: Node, slot: ops.StateSlot, kernel: Kernel, inputs: list[Argument]) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(kernel, *lowering.cache.rows_of(slot), out, *inputs)
    return out
