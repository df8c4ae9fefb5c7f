"""Attention: store the new keys, choose among them if it is sparse, attend, and join what threads did in pieces."""

import math
from dataclasses import replace

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.cpu.kernels.arguments import StridedRows
from ovenbird.backends.cpu.kernels.attention import SPLIT_TOKENS, Attend, AttentionShape, Extras, JoinSegments
from ovenbird.backends.cpu.kernels.pages import PageLayout, StoreKeys
from ovenbird.backends.cpu.kernels.sparse import ChooseBlocks
from ovenbird.backends.cpu.lowering.context import Lowering
from ovenbird.backends.shared.buffers import ITEM, Buffer, extent_of
from ovenbird.graph import Axis, Node, ops

_ABSENT = (0, 0)


def attention(lowering: Lowering, node: Node, op: ops.Attention) -> Buffer:
    q = node.inputs[0]
    extras = op.by_name(node.inputs[3:])
    shape = _shape(lowering, op, node)
    if op.slot and not op.stores:
        pages: StridedRows = lowering.cache.rows_of(op.slot)
    else:
        k, v = node.inputs[1:3]
        stored = [k] if shape.layout.latent else [k, v]
        if "index_keys" in extras:
            stored.append(extras["index_keys"])
        pages = lowering.once((op.slot, k, v), lambda: _store(lowering, op, shape, stored))

    kernel = Attend(shape, op.scale, op.soft_cap)
    variants: dict[str, StridedRows] = dict.fromkeys(Extras._fields, _ABSENT)
    if sinks := extras.get("sinks"):
        variants["sinks"] = lowering.rows(sinks)
    if bias := extras.get("relative_bias"):
        kernel = replace(kernel, bias_start=op.bias_start, bias_entries=bias.dim(-1))
        variants["bias"] = lowering.once(("padded", bias), lambda: _padded_bias(lowering, bias))
    if lookahead := extras.get("lookahead"):
        variants["lookahead"] = lowering.rows(lookahead, 0)
    if bounds := extras.get("bounds"):
        variants["bounds"] = lowering.rows(bounds)
    if index_queries := extras.get("index_queries"):
        variants["chosen"] = _choose_blocks(lowering, op, shape, index_queries, pages)

    out = lowering.allocate(node.shape)
    segments = shape.most_segments(shape.keys or max(lowering.limits.context, lowering.limits.tokens))
    partials = lowering.allocate((SPLIT_TOKENS, q.dim(1), segments, shape.partial_floats))
    lowering.add(kernel, q=lowering.rows(q, 2), pages=pages, out=out, partials=partials, variants=variants)
    lowering.add(JoinSegments(shape), out=out, partials=partials, variants=variants)
    return out


def _shape(lowering: Lowering, op: ops.Attention, node: Node) -> AttentionShape:
    q = node.inputs[0]
    extent = extent_of(q.shape[:1])
    if not op.slot:
        k, v = node.inputs[1:3]
        group_size = q.dim(1) // k.dim(1)
        layout = PageLayout.of(ops.KVSlot("", k.dim(1), k.dim(2), v.dim(2)))
        return AttentionShape(
            extent, layout, group_size, None, keys=0 if k.dynamic_axis else k.dim(0), extras=op.extras
        )
    return AttentionShape(
        extent,
        lowering.cache.page_layout(op.slot),
        q.dim(1) // op.slot.heads,
        lowering.cache.layout.group_of(op.slot),
        causal=op.causal,
        window=op.slot.window,
        radius=op.radius,
        extras=op.extras,
        within=op.within,
        chunked=op.chunked,
    )


def _store(lowering: Lowering, op: ops.Attention, shape: AttentionShape, sections: list[Node]) -> StridedRows:
    """Put the new rows in the cache's pages, or without a slot in pages of their own."""
    with lowering.making(*sections, label="store keys"):
        pages: StridedRows
        if op.slot:
            pages = lowering.cache.rows_of(op.slot)
        else:
            keys = shape.keys or lowering.limits.tokens
            memory = lowering.allocate((math.ceil(keys / PAGE_TOKENS), shape.layout.bytes // ITEM))
            pages = memory, shape.layout.bytes
        sources = [lowering.rows(section, 2) for section in sections]
        kernel = StoreKeys(extent_of(sections[0].shape[:1]), shape.layout, shape.group)
        lowering.add(kernel, pages=pages, sources=sources)
    return pages


def _padded_bias(lowering: Lowering, bias: Node) -> StridedRows:
    """The bias with its first and last entries repeated for a page more."""
    source = lowering.buffer(bias)
    entries = bias.dim(-1)
    edge = (*bias.shape[:-1], PAGE_TOKENS)
    with lowering.making(bias, label="copy"):
        out = lowering.allocate((*bias.shape[:-1], entries + 2 * PAGE_TOKENS))
        lowering.evaluate(source, out.window(bias.shape, out.strides, PAGE_TOKENS))
        for entry, start in (0, 0), (entries - 1, PAGE_TOKENS + entries):
            repeated = source.window(edge, (*source.strides[:-1], 0), entry * source.strides[-1])
            lowering.evaluate(repeated, out.window(edge, out.strides, start))
    return out, out.strides[0] if bias.dynamic_axis else 0


def _choose_blocks(
    lowering: Lowering, op: ops.Attention, shape: AttentionShape, queries: Node, pages: StridedRows
) -> StridedRows:
    assert shape.group is not None
    max_pages = math.ceil(lowering.limits.context / PAGE_TOKENS)
    chosen = lowering.allocate((Axis.TOKENS, max_pages))
    kernel = ChooseBlocks(shape.layout, shape.group, queries.dim(1), op.block_size, op.blocks_kept, max_pages)
    lowering.add(kernel, queries=lowering.rows(queries, 2), pages=pages, out=(chosen, max_pages))
    return chosen, max_pages
