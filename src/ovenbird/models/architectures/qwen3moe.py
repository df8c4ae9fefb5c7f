"""Qwen3-MoE: Qwen 3 with experts."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.qwen3 import attention
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_experts, convert_window
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import experts, has_router
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = {"norm_topk_prob": False, "max_position_embeddings": 32768, "sliding_window": 4096}


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention, mlp))


def mlp(block: Reader, x: Node) -> Node:
    return experts(block, x) if has_router(block) else gated_feed_forward(block, x)


def convert(conversion: Conversion) -> None:
    config = conversion.config
    config.skip("sliding_window")  # unless it is switched on
    convert_decoder(conversion)
    convert_experts(conversion)
    conversion.metadata["expert_weights_norm"] = config.flag("norm_topk_prob")
    if config.flag("use_sliding_window", False):
        convert_window(conversion)


ARCHITECTURE = Architecture("qwen3moe", build, convert, {"qwen3_moe": _DEFAULTS})
