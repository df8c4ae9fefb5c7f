"""Inkling 2 Mini: Inkling 2 whose middle layers run several times, each pass with a cache of its own.

Every pass starts from the same input. What the pass before it found reaches it as messages, through gates.
"""

from functools import partial
from typing import Any

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import inkling2
from ovenbird.models.architectures.inkling2 import Depth, Stack, mix_depth
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.basic import gated, linear, rms_norm
from ovenbird.models.layers.stack import Outputs
from ovenbird.models.reader import MAX_LAYERS, Reader

_RECEIVERS = {"q": "attn", "k": "k", "v": "v", "ffn": "mlp"}  # in GGUF's order, with their names in a checkpoint
_GATE_PARTS = ("down", "forget", "gain")
_NAMES = inkling2.NAMES | {
    "middle_cycle_cross_pass_queries": "loop_queries",
    "middle_cycle_cross_pass_kv_queries": "loop_kv_queries",
    **{
        f"controllers.{module}.{part}_weight": f"loop_{receiver}_ctrl_{part}.weight"
        for receiver, module in _RECEIVERS.items()
        for part in _GATE_PARTS
    },
}
_LOOP_KEYS = {
    "loop.start": ("core_start", "loop_layer_index_start"),
    "loop.end": ("core_end", "loop_layer_index_end"),
    "loop.count": ("num_passes", "loop_num_passes"),
    "loop.gate_rank": ("gate_rank", "loop_gate_rank"),
}


def build(model: Reader) -> Outputs:
    end = model.count("loop.end", most=model.layers)
    start = model.count("loop.start", most=end - 1)
    block_size = model.count("attn_res.block_size")
    if start % block_size or end % block_size:
        raise model.damaged(f"{model.prefix}loop.start and loop.end must be multiples of attn_res.block_size")
    passes = model.count("loop.count", most=MAX_LAYERS // (end - start))

    stack = Stack.of(model)
    entry = stack.run(stack.start(), range(start))
    depth = stack.run(entry, range(start, end))
    for number in range(1, passes):
        found = Depth(depth.finished[len(entry.finished) + 1 :], depth.current)  # without the pass's input
        depth = entry
        for block in map(model.block, range(start, end)):
            with g.in_layer(block.layer):
                messages = dict(
                    zip(_RECEIVERS, mix_depth(block, "loop_msg_query", len(_RECEIVERS), found), strict=True)
                )
                depth = stack.layer(block, depth, partial(_receive, block, messages), f".pass{number}")
    if passes == 1:
        for block in map(model.block, range(start, end)):
            block.skip("loop_msg_query.weight", *(name for name in _NAMES.values() if "_ctrl_" in name))
    return stack.finish(stack.run(depth, range(end, model.layers)))


def _receive(block: Reader, messages: dict[str, Node], receiver: str, x: Node) -> Node:
    """(1 - forget) * x + gain * message"""
    message = messages[receiver]
    both = g.concat([rms_norm(block, None, x), rms_norm(block, None, message)], 1)
    low_rank = linear(block, f"loop_{receiver}_ctrl_down", both, block.count("loop.gate_rank"))
    forget = linear(block, f"loop_{receiver}_ctrl_forget", low_rank, block.width)
    gain = linear(block, f"loop_{receiver}_ctrl_gain", low_rank, block.width)
    return g.add(g.sub(x, gated("tanh", forget, x)), gated("tanh", gain, message))


def derived(config: Fields) -> dict[str, Any]:
    """The published checkpoints describe the loop in an object of its own."""
    loop = config.section("loop_config")
    return inkling2.derived(config) | {field: loop.count(key) for key, field in _LOOP_KEYS.values() if key in loop}


def convert(conversion: Conversion) -> None:
    inkling2.convert(conversion, _NAMES)
    conversion.copy_counts({key: field for key, (_, field) in _LOOP_KEYS.items()})
    conversion.metadata["loop.varying"] = conversion.config.section("loop_config").flag("is_varloop", False)
    layers = range(conversion.metadata["loop.start"], conversion.metadata["loop.end"])
    # Each has two rows for each layer: for its queries and its MLP, and for its keys and its values.
    shape = 2 * len(layers), conversion.metadata["embedding_length"]
    outer = conversion.take("loop_queries", *shape).to_array()
    inner = conversion.take("loop_kv_queries", *shape).to_array()
    for index, queries in zip(layers, np.stack([outer[::2], inner[::2], inner[1::2], outer[1::2]], 1), strict=True):
        conversion.add(f"blk.{index}.loop_msg_query.weight", queries)


ARCHITECTURE = Architecture(
    "inkling2_loop",
    build,
    convert,
    {"inkling2_loop_text": inkling2.MODEL_TYPES["inkling2_text"]},
    derived=derived,
    wrappers=("inkling2_loop",),
    float32_tensors=(*inkling2.FLOAT32_TENSORS, "_ctrl_"),
)
