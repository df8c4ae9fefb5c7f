"""Qwen1.5-MoE and Qwen2-57B-A14B: Qwen 2 with routed experts, and a shared one behind a gate of its own."""

from typing import Any

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen2
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_experts, convert_window, layers_of_type
from ovenbird.models.layers.basic import gated, gated_feed_forward
from ovenbird.models.layers.experts import experts, has_router
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

NAMES = {
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def build(model: Reader) -> Outputs:
    shared_size = model.count("feed_forward_length")  # for the first files, which have no key of its own
    model.assume({"expert_weights_norm": False, "expert_shared_feed_forward_length": shared_size})
    return decoder(model, pre_norm_layer(qwen2.attention, mlp))


def mlp(block: Reader, x: Node) -> Node:
    if not has_router(block):
        return gated_feed_forward(block, x)
    shared = gated_feed_forward(block, x, size=block.count("expert_shared_feed_forward_length"), suffix="_shexp")
    share = g.mul_mat(block.weight("ffn_gate_inp_shexp.weight", 1, block.width), x)
    return g.add(experts(block, x), gated("sigmoid", share, shared))


def derived(config: Config) -> dict[str, Any]:
    return {
        "attention_bias": config.flag("qkv_bias", True),
        "sliding_window": config.values.get("sliding_window", 4096),
    }


def convert(conversion: Conversion) -> None:
    config = conversion.config
    convert_decoder(conversion, NAMES)
    convert_mixture(conversion)
    if config.flag("use_sliding_window", False):
        end = config.count("max_window_layers", 28, least=0)
        convert_window(conversion, [index % 2 == 0 and index < end for index in range(conversion.layers)])
    elif any(layers_of_type(conversion, "sliding_attention", ())):
        raise config.damaged("layer_types has sliding layers, but use_sliding_window is not set")


def convert_mixture(conversion: Conversion) -> None:
    convert_experts(conversion)
    conversion.copy_counts({"expert_shared_feed_forward_length": "shared_expert_intermediate_size"})
    if "norm_topk_prob" in conversion.config.defaults:
        conversion.metadata["expert_weights_norm"] = conversion.config.flag("norm_topk_prob")


ARCHITECTURE = Architecture(
    "qwen2moe",
    build,
    convert,
    {"qwen2_moe": {"max_position_embeddings": 32768, "norm_topk_prob": False}},
    derived=derived,
)
