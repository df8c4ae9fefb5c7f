"""LFM3: LFM2 with a gate on each head, windowed layers, and norms on both sides of each part."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma2, lfm2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import layer_types
from ovenbird.models.layers.attention import gated_attention, self_attention, sliding_window
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = {
    "conv_L_cache": 7,
    "head_dim": 128,
    "sliding_window": 256,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4},
    },
    "use_attention_gate": True,
    "use_sandwich_norm": True,
}
_NAMES = lfm2.NAMES | {
    "embedding_norm": "output_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.gate_proj": "attn_gate",
}
_KINDS = (*lfm2.KINDS, "sliding_attention")


def build(model: Reader) -> Outputs:
    if not model.flag("attention.causal", True):
        raise model.unsupported(f"a decision model ({model.prefix}attention.causal = false)")
    if model.block(0).has("post_attention_norm.weight"):
        return decoder(model, gemma2.sandwich_layer(mixer, _normed_mlp))
    return decoder(model, pre_norm_layer(mixer))


def mixer(block: Reader, x: Node) -> Node:
    if not block.count("attention.head_count_kv", least=0):
        return lfm2.short_convolution(block, x)
    window = sliding_window(block)
    rope = Rope(local=bool(window))
    if block.has("attn_gate.weight"):
        return gated_attention(block, x, rope, window=window, gate_per_head=True)
    return self_attention(block, x, rope, head_norms=True, window=window)


def _normed_mlp(block: Reader, x: Node) -> Node:
    return gated_feed_forward(block, rms_norm(block, "ffn_norm", x))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    lfm2.convert(conversion, _NAMES, _KINDS)
    conversion.check_switch("use_attention_gate", "attn_gate.weight")
    conversion.check_switch("use_sandwich_norm", "post_attention_norm.weight")
    conversion.copy_numbers({"attention.layer_norm_rms_epsilon": config.spelling("rms_norm_eps", "norm_eps")})
    local = config.section("rope_parameters").section("sliding_attention")
    local.choice("rope_type", ("default",), "default")
    conversion.copy_counts({"attention.sliding_window": "sliding_window"})
    conversion.metadata |= {
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in layer_types(conversion, _KINDS)],
        "rope.freq_base_swa": local.number("rope_theta", config.number("rope_theta", 1e6)),
    }


ARCHITECTURE = Architecture(
    "lfm3",
    build,
    convert,
    {"lfm3": lfm2.MODEL_TYPES["lfm2"] | _DEFAULTS},
    wrappers=("lfm3_vl",),
    custom_code=("modeling_lfm3.Lfm3", "modeling_lfm3_vl.Lfm3Vl"),
)
