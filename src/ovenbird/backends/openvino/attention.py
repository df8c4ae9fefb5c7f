"""Attention: by the paged kernel, by the fused one over variables, or spelt out where neither can do it."""

import numpy as np

from ovenbird.backends.cache import FLOAT16_MAX
from ovenbird.backends.openvino import paged, ports
from ovenbird.backends.openvino.api import (
    Value,
    floats,
    gather,
    integers,
    length,
    matmul,
    narrow,
    opset,
    reshape,
    transpose,
    unsqueeze,
)
from ovenbird.backends.openvino.ports import Keeping
from ovenbird.backends.openvino.translation import Translation
from ovenbird.graph import Axis, Node, ops

Extras = dict[ops.AttentionInput, Value]


def attention(t: Translation, node: Node, op: ops.Attention, q: Value, k: Value, v: Value, *others: Value) -> Value:
    if "bounds" in op.extras:
        return _run_by_run(node, op, q, k, v, *others)
    if op.slot is None and node.inputs[1].dynamic_axis and not op.soft_cap:  # its scores might not fit in memory
        return _fused(node, op, q, _heads_first(k), _heads_first(v), floats(0))
    if op.slot is None:
        return _spelt_out(node, op, q, [transpose(k, 1, 0, 2)], [transpose(v, 1, 0, 2)], None, {})
    slot = op.slot
    extras = op.by_name(others)
    if t.form.keeping == Keeping.PAGES:
        out = paged.attention(t, slot, op.scale, q, _in_range(k), _in_range(v), extras.get("sinks"))
        return reshape(out, 0, node.dim(1), node.dim(2))
    mask = _mask(t, op, slot, extras)
    if within := op.within:
        mask += t.once((within, slot.window), lambda: _range_mask(t, slot, within))
    if op.chunked:
        mask += t.once(("chunks", slot.window), lambda: _chunk_mask(t, slot))
    if t.form.keeping == Keeping.VARIABLES and not (op.soft_cap or slot.latent or extras.keys() - {"lookahead"}):
        all_keys = _variable_rows(t, slot, "keys", k)
        all_values = _variable_rows(t, slot, "values", v)
        return _fused(node, op, q, all_keys, all_values, unsqueeze(mask, 0, 1))
    keys = _runs(t, slot, "keys", k)
    values = [narrow(run, 2, 0, slot.value_size) for run in keys] if slot.latent else _runs(t, slot, "values", v)
    if "index_keys" in extras:
        mask += _sparse_mask(t, op, extras["index_queries"], _runs(t, slot, "index", extras["index_keys"]))
    if "relative_bias" in extras:
        mask += _relative_bias(t, node, op, slot, extras["relative_bias"])
    return _spelt_out(node, op, q, keys, values, mask, extras)


def _in_range(x: Value) -> Value:
    return opset.clamp(x, -FLOAT16_MAX, FLOAT16_MAX)


def _key_count(t: Translation) -> int | None:
    return t.form.past + t.form.tokens if t.form.past and t.form.tokens else None


def _offsets(t: Translation, slot: ops.KVSlot) -> Value:
    return t.parameter(ports.offsets_port(slot.window), (Axis.TOKENS, _key_count(t)), "i32")


def _mask(t: Translation, op: ops.Attention, slot: ops.KVSlot, extras: Extras) -> Value:
    """[queries, keys]: 0 where the query sees the key, and minus infinity elsewhere."""
    mask = t.parameter(ports.mask_port(slot.window, op.causal), (Axis.TOKENS, _key_count(t)))
    if op.radius is not None:
        near = opset.less_equal(opset.absolute(_offsets(t, slot)), integers(op.radius))
        return t.once(("radius", op.radius), lambda: opset.select(near, mask, floats(-np.inf)))
    if "lookahead" in extras:
        reach = unsqueeze(opset.minimum(extras["lookahead"], integers(ports.FAR_AHEAD - 1)), 1)
        offsets = _offsets(t, slot)
        ahead = opset.logical_and(opset.greater(offsets, integers(0)), opset.less_equal(offsets, reach))
        return opset.select(ahead, floats(0), mask)
    return mask


def _range_mask(t: Translation, slot: ops.KVSlot, within: range) -> Value:
    positions = _offsets(t, slot) + unsqueeze(t.parameter("positions", (Axis.TOKENS,), "i32"), 1)
    started = opset.greater_equal(positions, integers(within.start))
    inside = opset.logical_and(started, opset.less(positions, integers(within.stop)))
    return opset.select(inside, floats(0), floats(-np.inf))


def _chunk_mask(t: Translation, slot: ops.KVSlot) -> Value:
    assert slot.window
    positions = unsqueeze(t.parameter("positions", (Axis.TOKENS,), "i32"), 1)
    in_chunk = _offsets(t, slot) + opset.floor_mod(positions, integers(slot.window))
    return opset.select(opset.greater_equal(in_chunk, integers(0)), floats(0), floats(-np.inf))


def _relative_bias(t: Translation, node: Node, op: ops.Attention, slot: ops.KVSlot, entries: Value) -> Value:
    """[heads, queries, keys]"""
    bias = op.by_name(node.inputs[3:])["relative_bias"]

    def looked_up() -> Value:
        places = opset.maximum(_offsets(t, slot) - integers(op.bias_start), integers(0))
        places = opset.minimum(places, integers(bias.dim(-1) - 1))
        if bias.dynamic_axis:
            return transpose(opset.gather(entries, places, integers(2), batch_dims=1), 1, 0, 2)
        return gather(entries, places, 1)

    return t.once((bias, op.bias_start, slot.window), looked_up)


def _sparse_mask(t: Translation, op: ops.Attention, queries: Value, keys: list[Value]) -> Value:
    """[queries, keys]: minus infinity for the keys of the complete blocks that are not among a query's best."""
    key_count = _key_count(t)
    blocks = key_count and ports.block_count(op, key_count)
    shapes: list[list[int | Axis | None]] = [[blocks], [key_count], [Axis.TOKENS, blocks]]
    ends, key_blocks, unfinished = (
        t.parameter(*each, "i32") for each in zip(ports.block_ports(op), shapes, strict=True)
    )
    products = matmul(queries, gather(opset.concat(keys, 1), ends, 1), flip_b=True)  # [queries, heads, blocks]
    scores = opset.reduce_sum(opset.relu(products), integers([1]))
    scores = opset.select(opset.equal(unfinished, integers(1)), floats(-1), scores)
    best = opset.topk(scores, integers(op.blocks_kept), 1, "max", "value", "i32", stable=True).output(1)
    ones = opset.broadcast(integers(1), opset.shape_of(best))
    seen = opset.scatter_elements_update(unfinished, best, ones, integers(1))
    return opset.select(opset.equal(gather(seen, key_blocks, 1), integers(1)), floats(0), floats(-np.inf))


def _runs(t: Translation, slot: ops.KVSlot, array: str, new: Value) -> list[Value]:
    """All rows of one of the slot's arrays, in runs of [heads, rows, size].

    Fed rows stay apart from the new ones: joining them would copy the whole cache at each step.
    """
    if t.form.keeping == Keeping.VARIABLES:
        return [opset.squeeze(_variable_rows(t, slot, array, new), integers([0]))]
    name = f"{slot.key}.{array}"

    def fed() -> list[Value]:
        past = t.recall(name, (t.form.past, *slot.arrays[name]), "f16")
        rows = _in_range(new)
        t.keep(name, rows)
        return [transpose(past, 1, 0, 2), transpose(rows, 1, 0, 2)]

    runs: list[Value] = t.once(name, fed)
    return runs


def _variable_rows(t: Translation, slot: ops.KVSlot, array: str, new: Value) -> Value:
    """All rows as [1, heads, rows, size]. The plugins append in place only after a gather of beams."""
    name = f"{slot.key}.{array}"
    heads, size = slot.arrays[name]

    def appended() -> Value:
        past = gather(t.recall(name, (1, heads, None, size)), t.once("beam", lambda: integers([0])))
        rows = opset.concat([past, _heads_first(_in_range(new))], 2)
        t.keep(name, rows)
        return rows

    return t.once(name, appended)


def _heads_first(x: Value) -> Value:
    return transpose(unsqueeze(x, 0), 0, 2, 1, 3)


def _fused(node: Node, op: ops.Attention, q: Value, keys: Value, values: Value, mask: Value) -> Value:
    """The pattern that the plugins turn into one kernel with the variables, the repeat of the key heads included."""
    heads = node.dim(1)
    key, value = node.inputs[1:3]

    def repeated(x: Value, size: int) -> Value:
        repeats = integers([1, 1, heads // key.dim(1), 1, 1])
        return reshape(opset.broadcast(unsqueeze(x, 2), repeats, broadcast_spec="BIDIRECTIONAL"), 1, heads, -1, size)

    if heads != key.dim(1):
        keys = repeated(keys, key.dim(2))
        values = repeated(values, value.dim(2))
    out = opset.scaled_dot_product_attention(_heads_first(q), keys, values, mask, floats(op.scale))
    return reshape(transpose(out, 0, 2, 1, 3), -1, heads, node.dim(2))


def _run_by_run(node: Node, op: ops.Attention, q: Value, k: Value, v: Value, bounds: Value) -> Value:
    """Each run of rows is one entry of a batch, padded to the longest. A mask over all rows might not fit in memory."""

    def count_to(stop: Value) -> Value:
        return opset.range(integers(0), opset.squeeze(stop), integers(1), "i32")

    starts, stops = (gather(bounds, integers(side), 1) for side in (0, 1))
    in_run = count_to(length(q)) - starts
    is_first = opset.equal(in_run, integers(0))
    firsts = reshape(opset.non_zero(is_first, "i32"), -1, 1)  # [runs, 1]
    longest = opset.reduce_max(stops - starts, integers([0]))
    rows = firsts + count_to(longest)  # [runs, longest]
    ends = gather(stops, firsts)
    mask = opset.select(opset.less(rows, ends), floats(0), floats(-np.inf))
    rows = opset.minimum(rows, ends - integers(1))
    q, k, v = (transpose(gather(x, rows), 0, 2, 1, 3) for x in (q, k, v))
    out = opset.scaled_dot_product_attention(q, k, v, unsqueeze(mask, 1, 2), floats(op.scale))
    runs = opset.cum_sum(opset.convert(is_first, "i32"), integers(0)) - integers(1)
    return gather(reshape(transpose(out, 0, 2, 1, 3), -1, node.dim(1), node.dim(2)), runs * longest + in_run)


def _spelt_out(
    node: Node, op: ops.Attention, q: Value, keys: list[Value], values: list[Value], mask: Value | None, extras: Extras
) -> Value:
    """Attention over one or two runs of keys and values [key heads, rows, size].

    The query heads that share a key head become more rows of one product, so no key is repeated.
    """
    heads = node.dim(1)
    key_heads = node.inputs[1].dim(1)
    # Scaling first keeps the products within float16.
    q = reshape(transpose(q * floats(op.scale / (op.soft_cap or 1)), 1, 0, 2), key_heads, -1, node.inputs[0].dim(2))
    scores = opset.concat([matmul(q, run, flip_b=True) for run in keys], 2)
    if op.soft_cap:
        scores = opset.tanh(scores) * floats(op.soft_cap)
    scores = reshape(scores, heads, -1, 0)  # [heads, queries, keys]
    if mask is not None:
        scores += mask
    if "sinks" in extras:
        sinks = transpose(reshape(extras["sinks"], -1, heads, 1), 1, 0, 2)
        sinks = opset.broadcast(sinks, opset.concat([integers([heads]), length(scores, 1), integers([1])], 0))
        weights = narrow(opset.softmax(opset.concat([sinks, scores], 2), 2), 2, 1)
    else:
        weights = opset.softmax(scores, 2)
    weights = reshape(weights, key_heads, -1, 0)
    if len(values) == 1:
        out = matmul(weights, values[0])
    else:
        lengths = opset.concat([length(run, 1) for run in keys], 0)
        past, new = opset.variadic_split(weights, integers(2), lengths).outputs()
        out = matmul(past, values[0]) + matmul(new, values[1])
    return transpose(reshape(out, heads, -1, node.dim(2)), 1, 0, 2)
