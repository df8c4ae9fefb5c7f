"""Attention: by the paged kernel, by the fused one over variables, or spelt out where neither can do it."""

from ovenbird.backends.openvino import paged, ports
from ovenbird.backends.openvino.api import (
    Value,
    floats,
    gather,
    integers,
    matmul,
    opset,
    reshape,
    transpose,
    unsqueeze,
)
from ovenbird.backends.openvino.ports import Keeping
from ovenbird.backends.openvino.translation import Translation
from ovenbird.graph import Axis, Node, ops

_FLOAT16_MAX = 65504.0


def attention(t: Translation, node: Node, op: ops.Attention, q: Value, k: Value, v: Value) -> Value:
    if op.slot is None:
        return _spelt_out(node, op, q, [(transpose(k, 1, 0, 2), transpose(v, 1, 0, 2))], None)
    slot = op.slot
    k, v = (opset.clamp(x, -_FLOAT16_MAX, _FLOAT16_MAX) for x in (k, v))
    if t.form.keeping == Keeping.PAGES:
        return reshape(paged.attention(t, slot, op.scale, q, k, v), 0, node.dim(1), node.dim(2))
    seen = t.form.past + t.form.tokens if t.form.past and t.form.tokens else None
    mask = t.parameter(ports.mask_port(slot.window, op.causal), (Axis.TOKENS, seen))
    if t.form.keeping == Keeping.FED:
        return _spelt_out(node, op, q, t.once(slot, lambda: _fed_rows(t, slot, k, v)), mask)
    keys, values = t.once(slot, lambda: _variable_rows(t, slot, k, v))
    if op.soft_cap:
        return _spelt_out(
            node, op, q, [(opset.squeeze(keys, integers([0])), opset.squeeze(values, integers([0])))], mask
        )
    return _fused(node, op, q, keys, values, unsqueeze(mask, 0, 1))


def _arrays(slot: ops.KVSlot, k: Value, v: Value) -> list[tuple[str, int, Value]]:
    return [(f"{slot.key}.keys", slot.key_size, k), (f"{slot.key}.values", slot.value_size, v)]


def _fed_rows(t: Translation, slot: ops.KVSlot, k: Value, v: Value) -> list[tuple[Value, Value]]:
    """The earlier rows and the new ones, apart: joining them would copy the whole cache at each step."""
    rows = []
    for name, size, new in _arrays(slot, k, v):
        past = t.recall(name, (t.form.past, slot.heads, size), "f16")
        t.keep(name, new)
        rows.append((transpose(past, 1, 0, 2), transpose(new, 1, 0, 2)))
    return list(zip(*rows, strict=True))


def _variable_rows(t: Translation, slot: ops.KVSlot, k: Value, v: Value) -> list[Value]:
    """All rows as [1, heads, rows, size]. The plugins append in place only after a gather of beams."""
    rows = []
    for name, size, new in _arrays(slot, k, v):
        past = gather(t.recall(name, (1, slot.heads, None, size)), t.once("beam", lambda: integers([0])))
        rows.append(opset.concat([past, _heads_first(new)], 2))
        t.keep(name, rows[-1])
    return rows


def _heads_first(x: Value) -> Value:
    return transpose(unsqueeze(x, 0), 0, 2, 1, 3)


def _fused(node: Node, op: ops.Attention, q: Value, keys: Value, values: Value, mask: Value) -> Value:
    """The pattern that the plugins turn into one kernel with the variables, the repeat of the key heads included."""
    heads, (_, key, value) = node.dim(1), node.inputs

    def repeated(x: Value, size: int) -> Value:
        repeats = integers([1, 1, heads // key.dim(1), 1, 1])
        return reshape(opset.broadcast(unsqueeze(x, 2), repeats, broadcast_spec="BIDIRECTIONAL"), 1, heads, -1, size)

    if heads != key.dim(1):
        keys, values = repeated(keys, key.dim(2)), repeated(values, value.dim(2))
    out = opset.scaled_dot_product_attention(_heads_first(q), keys, values, mask, floats(op.scale))
    return reshape(transpose(out, 0, 2, 1, 3), -1, heads, node.dim(2))


def _spelt_out(node: Node, op: ops.Attention, q: Value, parts: list[tuple[Value, Value]], mask: Value | None) -> Value:
    """Attention over one or two runs of keys and values [key heads, rows, size].

    The query heads that share a key head become more rows of one product, so no key is repeated.
    """
    heads, key_heads = node.dim(1), node.inputs[1].dim(1)
    # Scaling first keeps the products within float16.
    q = reshape(transpose(q * floats(op.scale / (op.soft_cap or 1)), 1, 0, 2), key_heads, -1, node.inputs[0].dim(2))
    scores = opset.concat([matmul(q, keys, flip_b=True) for keys, _ in parts], 2)
    if op.soft_cap:
        scores = opset.tanh(scores) * floats(op.soft_cap)
    if mask is not None:
        scores = reshape(reshape(scores, heads, -1, 0) + mask, key_heads, -1, 0)
    weights = opset.softmax(scores, 2)
    if len(parts) == 1:
        out = matmul(weights, parts[0][1])
    else:
        lengths = opset.concat([gather(opset.shape_of(keys, "i32"), integers([1])) for keys, _ in parts], 0)
        past, new = opset.variadic_split(weights, integers(2), lengths).outputs()
        out = matmul(past, parts[0][1]) + matmul(new, parts[1][1])
    return transpose(reshape(out, heads, -1, node.dim(2)), 1, 0, 2)
