"""Gemma 4: Gemma 3 with wider global heads and, by size, per-layer embeddings, shared K/V, or experts."""

from collections.abc import Mapping

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma, gemma2, gemma3
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import all_but_every, convert_rope, convert_window, head_size, key_heads
from ovenbird.models.layers.attention import attend, project, project_out, read_heads, sliding_window
from ovenbird.models.layers.basic import flatten, gated, heads, linear, rms_norm, scaled
from ovenbird.models.layers.experts import mix, route
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embedding_table
from ovenbird.models.reader import MAX_HEAD_SIZE, Reader

_DEFAULTS = gemma3.MODEL_TYPES["gemma3_text"] | {
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
PER_LAYER_NAMES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_NAMES = {
    **gemma2.NAMES,
    **PER_LAYER_NAMES,
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def build(model: Reader) -> Outputs:
    x = gemma.scaled_embeddings(model)
    size = model.count("embedding_length_per_layer_input", 0, least=0)
    extras = per_layer_inputs(model, x, size) if size else None
    attention = SharingAttention(model, model.count("attention.shared_kv_layers", 0, least=0))
    sandwich = gemma2.sandwich_layer(attention, _mlp)

    def layer(block: Reader, x: Node) -> Node:
        x = sandwich(block, x)
        if extras:
            x = g.add(x, own_input(block, x, extras))
        has_scale = block.has("layer_output_scale.weight")
        return g.mul(x, block.weight("layer_output_scale.weight", 1)) if has_scale else x

    return gemma.gemma_decoder(model, x, layer)


def per_layer_inputs(model: Reader, x: Node, size: int) -> Node:
    """`size` more values for each layer, side by side: a second embedding plus a projection of the first."""
    table = model.weight("per_layer_token_embd.weight", embedding_table(model).dim(0), model.layers * size)
    projected = scaled(linear(model, "per_layer_model_proj", x, model.layers * size), model.width**-0.5)
    projected = flatten(rms_norm(model, "per_layer_proj_norm", heads(projected, size)))
    return scaled(g.add(projected, scaled(g.get_rows(table, model.tokens), size**0.5)), 0.5**0.5)


def own_input(block: Reader, x: Node, extras: Node) -> Node:
    """What a layer takes from its part of the per-layer inputs, through a gate computed from `x`."""
    size = extras.dim(1) // block.layers
    own = block.wanted(g.narrow(extras, 1, block.layer * size, (block.layer + 1) * size))
    taken = linear(block, "proj", gated("gelu", linear(block, "inp_gate", x, size), own), block.width)
    return rms_norm(block, "post_norm", taken)


class SharingAttention:
    """Attention whose last layers have no keys and values, but read those of the latest with the same window."""

    def __init__(self, model: Reader, sharers: int) -> None:
        self.first_sharer = model.layers - sharers
        # llama.cpp's files do not say. The small models, which have per-layer embeddings, see a picture causally.
        is_small = model.count("embedding_length_per_layer_input", 0, least=0) > 0
        self.two_way_images = model.flag("attention.two_way_images", not is_small)
        self.latest: dict[int | None, tuple[Reader, Node, Node]] = {}

    def __call__(self, block: Reader, x: Node) -> Node:
        window = sliding_window(block, gemma3.PERIOD)
        rope = gemma3.LOCAL_ROPE if window else Rope()
        sizes = read_heads(block, "_swa" if window else "")
        if block.layer < self.first_sharer:
            q, k, v = project(block, x, sizes, keys_as_values=not block.has("attn_v.weight"))
            (k,) = rope.apply(block, rms_norm(block, "attn_k_norm", k))
            self.latest[window] = block, k, rms_norm(block, None, v)
        else:
            q = heads(linear(block, "attn_q", x, sizes.queries * sizes.key_size), sizes.key_size)
            block.skip("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
        if window not in self.latest:
            raise block.damaged(f"{block.prefix}attention.shared_kv_layers leaves layer {block.layer} nothing to share")
        owner, k, v = self.latest[window]
        (q,) = rope.apply(block, rms_norm(block, "attn_q_norm", q))
        lookahead = block.media.lookahead if block.media and window and self.two_way_images else None
        return project_out(block, attend(owner, q, k, v, scale=1, window=window, lookahead=lookahead))


def _mlp(block: Reader, x: Node) -> Node:
    dense = gemma2.normed_mlp(block, x)
    if not block.has("ffn_gate_inp.weight"):
        return dense
    routed = g.mul(scaled(rms_norm(block, None, x), block.width**-0.5), block.weight("ffn_gate_inp.scale", block.width))
    sparse = mix(block, rms_norm(block, "pre_ffw_norm_2", x), *route(block, routed), "gelu")
    return g.add(rms_norm(block, "post_ffw_norm_1", dense), rms_norm(block, "post_ffw_norm_2", sparse))


def convert(conversion: Conversion, names: Mapping[str, str] = {}) -> None:
    config = conversion.config
    metadata = conversion.metadata
    layers = conversion.layers
    two_way = config.values.get("use_bidirectional_attention")
    if two_way and two_way != "vision":
        raise config.unsupported(f"use_bidirectional_attention = {two_way!r:.40}")
    gemma.convert(conversion, {**_NAMES, **names}, norms_from_zero=False)
    convert_window(conversion, [*all_but_every(conversion, gemma3.PERIOD)[:-1], False])
    slides = metadata.setdefault("attention.sliding_window_pattern", [False] * layers)
    wide_size, wide_heads = _global_heads(config, slides.index(False) if False in slides else 0)
    if config.flag("attention_k_eq_v", False):
        global_values = [f"blk.{index}.attn_v.weight" for index in range(layers) if not slides[index]]
        if conversion.tensors.keys() & global_values:
            raise config.damaged("attention_k_eq_v is set, but a layer with full attention has a v_proj")
    convert_rope(conversion, wide_size)
    gemma3.convert_local_rope(conversion)
    shared = config.count("num_kv_shared_layers", 0, least=0)
    doubled = shared if config.flag("use_double_wide_mlp", False) else 0
    inner = config.count("intermediate_size")
    metadata |= {
        "attention.head_count_kv": [key_heads(config) if local else wide_heads for local in slides],
        "attention.shared_kv_layers": shared,
        "attention.two_way_images": two_way == "vision",
        "embedding_length_per_layer_input": config.count("hidden_size_per_layer_input", 0, least=0),
        "feed_forward_length": [inner * (2 if index >= layers - doubled else 1) for index in range(layers)],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: wide_size, f"{key}_swa": head_size(config)}
    if config.flag("enable_moe_block", False):
        size = config.spelling("expert_intermediate_size", "moe_intermediate_size")
        conversion.copy_counts(
            {"expert_count": "num_experts", "expert_used_count": "top_k_experts", "expert_feed_forward_length": size}
        )


def _global_heads(config: Fields, layer: int) -> tuple[int, int]:
    """The size and number of a global layer's key heads, which newer configurations give layer by layer."""
    usual = key_heads(config)
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        own = listed.section(f"{layer:02}" if f"{layer:02}" in listed else str(layer))
        return own.count("head_dim", head_size(config), most=MAX_HEAD_SIZE), own.count("num_key_value_heads", usual)
    count = config.count("num_global_key_value_heads", usual) if config.flag("attention_k_eq_v", False) else usual
    return config.count("global_head_dim", 512, most=MAX_HEAD_SIZE), count


ARCHITECTURE = Architecture(
    "gemma4",
    build,
    convert,
    {"gemma4_text": _DEFAULTS, "gemma4_unified_text": _UNIFIED_DEFAULTS},
    wrappers=("gemma4", "gemma4_unified"),
    two_way_tokens=280,
)
