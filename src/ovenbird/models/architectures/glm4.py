"""GLM-4-0414 and GLM-Z1: norms on both sides of each part, and RoPE on the first half of each head."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder
from ovenbird.models.reader import Reader

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1.5625e-7,
}
_NAMES = {
    "post_self_attn_layernorm": "post_attention_norm",
    "mlp.gate_up_proj": "ffn_up",
    "post_mlp_layernorm": "post_ffw_norm",
}


def build(model: Reader) -> Outputs:
    head_size = model.count("attention.key_length", model.width // model.count("attention.head_count"))
    model.assume({"rope.dimension_count": head_size // 2})
    return decoder(model, gemma2.sandwich_layer(attention, mlp))


def attention(block: Reader, x: Node) -> Node:
    """llama.cpp's converter moves the pairs apart in GLM-4.1V, whose positions have sections."""
    return self_attention(block, x, Rope(interleaved="rope.dimension_sections" not in block))


def mlp(block: Reader, x: Node) -> Node:
    return gated_feed_forward(block, rms_norm(block, "ffn_norm", x))


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, _NAMES)


ARCHITECTURE = Architecture("glm4", build, convert, {"glm4": _DEFAULTS})
