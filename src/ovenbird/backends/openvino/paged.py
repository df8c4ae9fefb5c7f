"""All that touches OpenVINO's paged attention, whose Python binding is experimental."""

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout
from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import Value, floats, integers, opset, ov, reshape
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.translation import Translation
from ovenbird.graph import Graph, Node, ops

_HEAD_SIZE_STEP = 16  # the kernels are written for whole vectors


def can_page(graph: Graph) -> bool:
    """Whether the kernel does all of the graph's cached attention."""
    return all(_can_page(node, node.op) for node in graph.nodes if isinstance(node.op, ops.Attention) and node.op.slot)


def _can_page(node: Node, op: ops.Attention) -> bool:
    assert op.slot
    fixed_sinks = op.extras == ("sinks",) and isinstance(node.inputs[3].op, ops.Weight)
    plain_slot = ops.KVSlot(op.slot.key, op.slot.heads, op.slot.key_size, op.slot.value_size, op.slot.window)
    plain = op == ops.Attention(op.scale, plain_slot, causal=True, extras=op.extras if fixed_sinks else ())
    return plain and not (op.slot.key_size | op.slot.value_size) % _HEAD_SIZE_STEP


def attention(
    t: Translation, slot: ops.KVSlot, scale: float, q: Value, k: Value, v: Value, sinks: Value | None
) -> Value:
    """[tokens, heads * size]. Layers that share a slot each write the same rows to it."""
    # The plugin decides the pools' type and shape.
    pools = [t.parameter(ports.pool_port(f"{slot.key}.{x}"), [None] * 4, "dynamic") for x in ("keys", "values")]
    tables = ("past_lengths", "row_starts", _blocks_port(slot.window), "block_starts")
    zero, no_floats, no_integers, no_bytes = t.once(
        "unused", lambda: (integers(0), floats([]), integers([]), opset.constant(np.zeros(0, np.uint8)))
    )
    inputs = [
        *(reshape(x, 0, -1) for x in (q, k, v)),
        *pools,
        *(t.parameter(port, [None], "i32") for port in tables),
        floats(scale),
        integers(slot.window or 0),
        no_floats,  # ALiBi
        t.parameter("longest", [], "i32"),
        no_integers,  # scores
        *(no_integers, no_integers, no_floats),  # rotation of the cache
        *(no_floats, zero, zero),  # sparse attention
        no_floats if sinks is None else reshape(sinks, 1, -1, 1, 1),
        *(zero, no_integers, no_integers, no_integers),  # eviction
        no_integers,  # token types
        *(no_bytes, no_integers),  # bias between queries
    ]
    node = ov.op._PagedAttentionExtension([value.output(0) for value in inputs])
    sizes = {"num_k_heads": slot.heads, "k_head_size": slot.key_size}
    for name, size in (sizes | {"num_v_heads": slot.heads, "v_head_size": slot.value_size}).items():
        node.get_rt_info()[name] = size
    node.set_friendly_name(f"attention#{node.get_instance_id()}")
    return node.output(0)


def tables(batch: Batch, layout: CacheLayout, device: Device) -> dict[str, np.ndarray]:
    """The kernel's view of a batch whose page tables have been checked: it checks nothing itself."""
    per_page = PAGE_TOKENS // device.block_tokens
    counts = [-(-span.stop // device.block_tokens) for span in batch.spans]
    arrays = {
        "past_lengths": [span.start for span in batch.spans],
        "row_starts": batch.row_starts,
        "block_starts": np.cumsum([0, *counts]),
        "longest": max(span.stop for span in batch.spans),
    }
    for index, group in enumerate(layout.groups):
        if not group.recurrent:
            blocks = (np.add.outer(np.multiply(s.tables[index], per_page), range(per_page)) for s in batch.spans)
            arrays[_blocks_port(group.window)] = np.concatenate(
                [table.ravel()[:count] for table, count in zip(blocks, counts, strict=True)]
            )
    return {port: np.asarray(values, np.int32) for port, values in arrays.items()}


def _blocks_port(window: int | None) -> str:
    return f"blocks.{window or 'all'}"
