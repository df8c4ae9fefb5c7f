"""ERNIE 4.5 21B-A3B and 300B-A47B: ERNIE with a corrected softmax router, and by size shared experts."""

from typing import Any

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import ernie4_5, llama
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import SHARED_EXPERT_NAMES, convert_decoder, convert_experts
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import has_router, routed_and_shared
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = ernie4_5.DEFAULTS | {
    "moe_k": 6,
    "moe_num_experts": 64,
    "moe_num_shared_experts": 2,
    "moe_norm_min": 1e-12,
    "num_key_value_heads": 4,
}
_NAMES = SHARED_EXPERT_NAMES | {
    f"{owner}.moe_statics.e_score_correction_bias": "exp_probs_b.bias" for owner in ("mlp", "mlp.gate")
}


def build(model: Reader) -> Outputs:
    # The count comes first, since llama.cpp's converter gets the shared width right only for the published sizes.
    shared_size = model.count("expert_shared_feed_forward_length", 0, least=0)
    model.assume({"expert_shared_count": shared_size // model.count("expert_feed_forward_length")})
    return decoder(model, pre_norm_layer(llama.attention, mlp))


def mlp(block: Reader, x: Node) -> Node:
    return routed_and_shared(block, x) if has_router(block) else gated_feed_forward(block, x)


def derived(config: Config) -> dict[str, Any]:
    aliases = {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"}
    return ernie4_5.derived(config) | {key: config.count(config.spelling(key, own)) for key, own in aliases.items()}


def convert(conversion: Conversion) -> None:
    config = conversion.config
    convert_decoder(conversion, _NAMES)
    convert_experts(conversion)
    shared = config.count("moe_num_shared_experts", least=0)
    conversion.metadata |= {
        "expert_shared_count": shared,
        "expert_shared_feed_forward_length": shared * config.count("moe_intermediate_size"),
        "interleave_moe_layer_step": config.count("moe_layer_interval", 1),
        "leading_dense_block_count": config.count("moe_layer_start_index", 1, least=0),
    }


ARCHITECTURE = Architecture(
    "ernie4_5-moe",
    build,
    convert,
    {"ernie4_5_moe": _DEFAULTS},
    derived=derived,
    custom_code=("modeling_ernie4_5_moe.Ernie4_5_Moe",),
)
