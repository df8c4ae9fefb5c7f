"""Llama 4's text: attention within chunks, and in every fourth layer over everything, with no positions.

A token goes through one routed expert, whose share weighs its input and not its result, and through a shared one.
"""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import (
    all_but_every,
    convert_decoder,
    convert_experts,
    layers_of_type,
    transpose_experts,
)
from ovenbird.models.layers.attention import attend, project, project_out, query_growth, read_heads, sliding_window
from ovenbird.models.layers.basic import gated_feed_forward, heads, rms_norm, sum_heads
from ovenbird.models.layers.experts import SIGMOID, expert_mlps, expert_size, has_router, route
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_CHUNK = 8192
_GROWTH = 0.1
_PERIOD = 4
_EXPERTS_OF_MAVERICK = 128
_DEFAULTS = {
    "attention_chunk_size": _CHUNK,
    "attn_scale": _GROWTH,
    "attn_temperature_tuning": True,
    "floor_scale": _CHUNK,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 1,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "use_qk_norm": True,
}
_NAMES = {
    "feed_forward.router": "ffn_gate_inp",
    "feed_forward.experts.gate_up_proj": "ffn_gate_up_transposed",
    "feed_forward.experts.down_proj": "ffn_down_transposed",
}
for _part in ("gate", "up", "down"):
    _NAMES[f"feed_forward.{_part}_proj"] = f"ffn_{_part}"
    _NAMES[f"feed_forward.shared_expert.{_part}_proj"] = f"ffn_{_part}_shexp"
    _NAMES[f"feed_forward.experts.{_part}_proj.weight"] = f"ffn_{_part}_exps.weight"  # in quantised checkpoints


def build(model: Reader) -> Outputs:
    model.assume(
        {
            "attention.sliding_window": _CHUNK,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": False,
            "use_qk_norm": model.count("expert_count", 0, least=0) != _EXPERTS_OF_MAVERICK,
        }
    )
    strength = model.number("attention.temperature_scale", _GROWTH, least=0)
    growth = query_growth(model, strength, model.count("attention.temperature_length", _CHUNK), first=1)

    def attention(block: Reader, x: Node) -> Node:
        q, k, v = project(block, x, read_heads(block))
        has_positions = block.flag("attention.rope_pattern", not block.ends_period(_PERIOD))
        if has_positions:
            q, k = Rope(interleaved=True).apply(block, q, k)
            if block.flag("use_qk_norm"):
                q = rms_norm(block, None, q)
                k = rms_norm(block, None, k)
        elif growth:
            q = g.mul(q, growth)
        is_chunked = has_positions or "attention.sliding_window_pattern" in block
        chunk = sliding_window(block) if is_chunked else None
        return project_out(block, attend(block, q, k, v, window=chunk, chunked=True))

    return decoder(model, pre_norm_layer(attention, mlp))


def mlp(block: Reader, x: Node) -> Node:
    if not has_router(block):
        return gated_feed_forward(block, x)
    ids, shares = route(block, x)
    routed = sum_heads(expert_mlps(block, g.mul(heads(x, block.width), heads(shares, 1)), ids))
    return g.add(routed, gated_feed_forward(block, x, size=expert_size(block), suffix="_shexp"))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    if not config.flag("is_causal", True):
        raise config.unsupported("is_causal = false")
    convert_decoder(conversion, _NAMES)
    for parts in (("gate", "up"), ("down",)):
        for name in conversion.named(f"ffn_{'_'.join(parts)}_transposed"):
            transpose_experts(conversion, name, parts)
    convert_experts(conversion)
    conversion.copy_counts(
        {
            "feed_forward_length": "intermediate_size_mlp",
            "expert_feed_forward_length": "intermediate_size",
            "attention.temperature_length": "floor_scale",
        }
    )
    turns = all_but_every(conversion, config.count("no_rope_layer_interval", _PERIOD))
    if config.values.get("no_rope_layers"):  # despite its name, 1 marks a layer that has positions
        turns = [entry.flag("") for entry in config.entries("no_rope_layers", conversion.layers)]
    strength = config.number("attn_scale", least=0)
    conversion.metadata |= {
        "attention.rope_pattern": turns,
        "attention.sliding_window": config.count("attention_chunk_size", 0, least=0),
        "attention.sliding_window_pattern": layers_of_type(conversion, "chunked_attention", turns),
        "attention.temperature_scale": strength if config.values["attn_temperature_tuning"] else 0.0,
        "interleave_moe_layer_step": config.count("interleave_moe_layer_step", 1, least=0),
        "use_qk_norm": config.flag("use_qk_norm"),
    }


ARCHITECTURE = Architecture("llama4", build, convert, {"llama4_text": _DEFAULTS}, wrappers=("llama4",))
