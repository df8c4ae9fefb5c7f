"""Muse Glimmer: gated attention, norms on both sides of each part, and positions only in the windowed layers."""

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_window, head_size, interleave_pairs
from ovenbird.models.layers.attention import gated_attention, sliding_window
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embed, outputs, run_layers
from ovenbird.models.reader import Reader

_POST_NORM_EPSILON = 1e-8
_PERIOD = 4
MODEL_TYPES = {
    "muse_glimmer_text": {
        "head_dim": 128,
        "hidden_activation": "silu",
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": _POST_NORM_EPSILON,
        "sliding_window": 2048,
        "final_logit_softcapping": 20,
        "qk_scale_factor": 3.87,
        "output_multiplier": 26**-0.5,
    }
}


def build(model: Reader) -> Outputs:
    x = run_layers(model, rms_norm(model, None, embed(model)), layer)
    soft_cap = model.number("final_logit_softcapping", 0, least=0)
    return outputs(model, rms_norm(model, "output_norm", x), scale=model.number("logit_scale"), soft_cap=soft_cap)


def layer(block: Reader, x: Node) -> Node:
    epsilon = block.number("attention.post_norm_epsilon", _POST_NORM_EPSILON)
    window = sliding_window(block, _PERIOD)
    rope = Rope(interleaved=True, local="rope.freq_base_swa" in block) if window else None
    y = gated_attention(block, rms_norm(block, "attn_norm", x), rope, window=window, gate_per_head=False)
    x = g.add(block.wanted(x), rms_norm(block, "post_attention_norm", y, epsilon))
    y = gated_feed_forward(block, rms_norm(block, "ffn_norm", x))
    return g.add(x, rms_norm(block, "post_ffw_norm", y, epsilon))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    convert_decoder(conversion, gemma2.NAMES | {"self_attn.gate_proj": "attn_gate"})
    interleave_pairs(conversion)
    counted_from_last = [index % _PERIOD > 0 for index in reversed(range(conversion.layers))]
    convert_window(conversion, counted_from_last)
    rotates = counted_from_last
    if "layer_rope_theta" in config:
        rotates = [each.number("", least=0) > 0 for each in config.entries("layer_rope_theta", conversion.layers)]
    if rotates != conversion.metadata.get("attention.sliding_window_pattern"):
        raise config.unsupported("a layer_rope_theta that does not follow the sliding layers")
    conversion.copy_numbers({"logit_scale": "output_multiplier", "attention.post_norm_epsilon": "post_norm_eps"})
    conversion.metadata["final_logit_softcapping"] = config.number("final_logit_softcapping", 0, least=0)
    for norm in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
        conversion.update(f".{norm}.weight", lambda values: values + 1)
    # The checkpoint's norms of queries and keys have no weights. GGUF's carry the queries' factor.
    ones = np.ones(head_size(config))
    for index in range(conversion.layers):
        conversion.add(f"blk.{index}.attn_q_norm.weight", ones * config.number("qk_scale_factor"))
        conversion.add(f"blk.{index}.attn_k_norm.weight", ones)


ARCHITECTURE = Architecture(
    "muse-glimmer", build, convert, MODEL_TYPES, wrappers=("muse_glimmer",), interleaves_pairs=True
)
