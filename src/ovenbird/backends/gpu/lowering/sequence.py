"""Ops that look along a sequence."""

from dataclasses import replace

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.gpu.kernels import recurrent, sparse
from ovenbird.backends.gpu.kernels.attention import SEGMENTS, SPLIT_TOKENS, Attend, Context, Extras, JoinSegments
from ovenbird.backends.gpu.kernels.pages import Pages, StoreKeys
from ovenbird.backends.gpu.kernels.rope import Heads, RopeAngles, Rotate, rates_of
from ovenbird.backends.gpu.lowering.context import Lowering
from ovenbird.backends.shared.buffers import Buffer, Storage, dense_strides, extent_of
from ovenbird.graph import Axis, Node, ops

_RECURRENCES: dict[type[ops.Op], type[recurrent.Recurrence]] = {
    ops.SsmConv: recurrent.SsmConv,
    ops.SsmScan: recurrent.SsmScan,
    ops.GatedDeltaNet: recurrent.GatedDeltaNet,
}


def is_rotated_by_readers(lowering: Lowering, node: Node) -> bool:
    """Whether it is a rope of queries or keys, which attention's kernels do as they read them."""
    if not isinstance(node.op, ops.Rope) or node in lowering.graph.outputs.values():
        return False
    readers = lowering.graph.readers[node]
    return all(isinstance(reader.op, ops.Attention) and node not in reader.inputs[3:] for reader in readers)


def rope(lowering: Lowering, node: Node, op: ops.Rope) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(Rotate(out, _heads(lowering, node)))
    return out


def attention(lowering: Lowering, node: Node, op: ops.Attention) -> Buffer:
    q = _heads(lowering, node.inputs[0])  # before the keys are stored, so that their norms can be one dispatch
    given = op.by_name(node.inputs[3:])
    context = _cached(lowering, node, op, op.slot) if op.slot else _uncached(lowering, *node.inputs[1:3])
    buffers = {name: lowering.buffer(source) for name, source in given.items()}
    chosen = _choose_blocks(lowering, op, buffers["index_queries"]) if "index_queries" in buffers else None
    extras = Extras(
        buffers.get("sinks"), buffers.get("relative_bias"), buffers.get("lookahead"), chosen, buffers.get("bounds")
    )
    out = lowering.allocate(node.shape)
    partials = lowering.allocate((SPLIT_TOKENS, node.dim(1), SEGMENTS, node.dim(2) + 2))
    kernel = Attend(replace(op, slot=None), q, context, extras, out)  # so that layers share it
    lowering.add(kernel, replace(kernel, prompts=True), replace(kernel, partials=partials))
    lowering.add(JoinSegments(out, partials, context))
    return out


def store_keys(lowering: Lowering, node: Node, op: ops.StoreKeys) -> Buffer:
    _store(lowering, op.slot, list(node.inputs))
    return lowering.buffer(node.inputs[0])


def recurrence(
    lowering: Lowering, node: Node, op: ops.SsmConv | ops.SsmScan | ops.GatedDeltaNet | ops.NgramIds
) -> Buffer:
    # Each state is taken as [heads, depth, size].
    shape = (1, *(1,) * (len(op.slot.shape) < 3), *op.slot.shape, *(1,) * (len(op.slot.shape) < 2))
    states = Buffer(lowering.cache.storages[op.slot.key], shape, dense_strides(shape))
    out = lowering.allocate(node.shape)
    arguments = (states, lowering.cache.layout.group_of(op.slot), tuple(map(lowering.buffer, node.inputs)), out)
    if isinstance(op, ops.NgramIds):
        lowering.add(recurrent.NgramIds(*arguments, op))
    else:
        lowering.add(_RECURRENCES[type(op)](*arguments))
    return out


def _heads(lowering: Lowering, node: Node) -> Heads:
    op = node.op
    if not isinstance(op, ops.Rope) or node in lowering.buffers:
        return Heads(lowering.buffer(node))
    x, positions = node.inputs

    def angles() -> Buffer:
        given = lowering.buffer(positions)
        by_axis = given if op.axes else given.window((*given.shape, 1), (*given.strides, 0))
        with lowering.making(positions, label="rope"):
            table = lowering.allocate((positions.shape[0], len(op.frequencies), 2))
            lowering.add(RopeAngles(table, by_axis, Buffer.over(rates_of(op)), op.magnitude))
        return table

    return Heads(lowering.buffer(x), lowering.once((op, lowering.buffer(positions)), angles), op.interleaved)


def _cached(lowering: Lowering, node: Node, op: ops.Attention, slot: ops.KVSlot) -> Context:
    if op.stores:
        sources = list(node.inputs[1:2] if slot.latent else node.inputs[1:3])
        if slot.index_size:
            sources.append(op.by_name(node.inputs[3:])["index_keys"])
        lowering.once((slot, *node.inputs[1:3]), lambda: _store(lowering, slot, sources))
    keys = lowering.cache.pages[f"{slot.key}.keys"]
    values = keys if slot.latent else lowering.cache.pages[f"{slot.key}.values"]
    return Context(keys, values, lowering.cache.layout.group_of(slot), extent_of(node.shape[:1]), slot.window)


def _store(lowering: Lowering, slot: ops.KVSlot, sources: list[Node]) -> None:
    pairs = zip(sources, slot.arrays, strict=True)
    sections = tuple((_heads(lowering, source), lowering.cache.pages[name]) for source, name in pairs)
    with lowering.making(*sources, label="store keys"):
        lowering.add(StoreKeys(sections, lowering.cache.layout.group_of(slot)))


def _uncached(lowering: Lowering, k: Node, v: Node) -> Context:
    """Without a slot, keys and values get pages of their own."""
    rows = extent_of(k.shape[:1])
    count = -(-lowering.capacity(rows) // PAGE_TOKENS)

    def pages(source: Node, *, transposed: bool) -> Pages:
        unplaced = Pages(Storage(0), source.dim(1), source.dim(2), transposed)
        return unplaced._replace(storage=lowering.allocate((count, unplaced.page_words)).storage)

    def store() -> Context:
        with lowering.making(k, v, label="store keys"):
            context = Context(pages(k, transposed=True), pages(v, transposed=False), None, rows)
            lowering.add(StoreKeys(((_heads(lowering, k), context.keys), (_heads(lowering, v), context.values)), None))
        return context

    return lowering.once((k, v), store)


def _choose_blocks(lowering: Lowering, op: ops.Attention, queries: Buffer) -> Buffer:
    assert op.slot
    words = -(-lowering.limits.context // (32 * op.block_size))
    scores = lowering.allocate((sparse.WORKGROUPS, 32 * words))
    chosen = lowering.allocate((Axis.TOKENS, words))
    pages = lowering.cache.pages[f"{op.slot.key}.index"]
    group = lowering.cache.layout.group_of(op.slot)
    lowering.add(sparse.ChooseBlocks(Heads(queries), pages, group, op.block_size, op.blocks_kept, scores, chosen))
    return chosen
