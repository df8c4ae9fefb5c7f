"""LFM2: most layers mix tokens with a short gated convolution, and the rest with Qwen 3's attention."""

from typing import Any

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.qwen3 import attention
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.custom_code import names_class
from ovenbird.models.convert.mapping import convert_decoder, drop_channel_axis, key_heads, layer_types
from ovenbird.models.layers.attention import project_out
from ovenbird.models.layers.basic import convolve, gated_feed_forward, linear, split
from ovenbird.models.layers.centred import convolve_centred
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

MODEL_TYPES = {
    "lfm2": {
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "tie_word_embeddings": True,
        "max_position_embeddings": 128000,
    }
}
NAMES = {
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
KINDS = ("conv", "full_attention")


def build(model: Reader) -> Outputs:
    if model.has("output_norm.weight"):  # Ollama's files, whose feed_forward_length is the one before LFM2 shrinks it
        size = model.block(0).tensor("ffn_up.weight", None, model.width).shape[0]
        return decoder(model, pre_norm_layer(mixer, lambda block, x: gated_feed_forward(block, x, size=size)))
    return decoder(model, pre_norm_layer(mixer), last_norm="token_embd_norm")


def mixer(block: Reader, x: Node) -> Node:
    return attention(block, x) if block.count("attention.head_count_kv", least=0) else short_convolution(block, x)


def short_convolution(block: Reader, x: Node) -> Node:
    width = block.width
    taps = block.count("shortconv.l_cache", least=2)
    before, after, x = split(linear(block, "shortconv.in_proj", x, 3 * width), width, width, width)
    is_centred = block.flag("shortconv.centred", not block.flag("attention.causal", True))
    x = (convolve_centred if is_centred else convolve)(block, "shortconv.conv", g.mul(before, x), taps)
    return project_out(block, g.mul(after, x), "shortconv.out_proj")


def derived(config: Config) -> dict[str, Any]:
    """The class of LFM2.5-Embedding looks both ways, in its convolutions too. `is_causal` concerns attention alone."""
    return {"is_causal": False, "centred_convolutions": True} if names_class(config, "Lfm2Bidirectional") else {}


def convert(conversion: Conversion, names: dict[str, str] = NAMES, kinds: tuple[str, ...] = KINDS) -> None:
    config = conversion.config
    convert_decoder(conversion, names)
    conversion.check_switch("conv_bias", "shortconv.conv.bias", "shortconv.in_proj.bias")
    drop_channel_axis(conversion, "shortconv.conv.weight")
    conversion.copy_counts({"shortconv.l_cache": "conv_L_cache"})
    conversion.copy_numbers({"attention.layer_norm_rms_epsilon": "norm_eps"})
    conversion.metadata["shortconv.centred"] = config.flag("centred_convolutions", False)
    convolves = [f"blk.{index}.shortconv.conv.weight" in conversion.tensors for index in range(conversion.layers)]
    if "layer_types" in config:
        convolves = [kind == "conv" for kind in layer_types(conversion, kinds)]
    conversion.metadata["attention.head_count_kv"] = [0 if conv else key_heads(config) for conv in convolves]
    # The configuration has the size before a chain of adjustments; the matrices have it after.
    if up := conversion.tensors.get("blk.0.ffn_up.weight"):
        conversion.metadata["feed_forward_length"] = up.shape[0]


ARCHITECTURE = Architecture(
    "lfm2",
    build,
    convert,
    MODEL_TYPES,
    wrappers=("lfm2_vl",),
    derived=derived,
    custom_code=("modeling_lfm2.Lfm2", "modeling_lfm2_vl.Lfm2Vl", "modeling_lfm2_bidirectional.Lfm2Bidirectional"),
)
