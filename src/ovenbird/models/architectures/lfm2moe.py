"""LFM2 and LFM2.5 with experts, in all but the first layers."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import lfm2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_experts, convert_router
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import SIGMOID, experts, is_dense
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = lfm2.MODEL_TYPES["lfm2"] | {"norm_topk_prob": True, "num_dense_layers": 2, "use_expert_bias": True}
_NAMES = lfm2.NAMES | {
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.experts.w1": "ffn_gate_exps",
    "feed_forward.experts.w2": "ffn_down_exps",
    "feed_forward.experts.w3": "ffn_up_exps",
    "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "feed_forward.experts.down_proj": "ffn_down_exps.weight",
}


def build(model: Reader) -> Outputs:
    model.assume({"expert_gating_func": SIGMOID})
    last_norm = "output_norm" if model.has("output_norm.weight") else "token_embd_norm"  # Ollama's name first
    return decoder(model, pre_norm_layer(lfm2.mixer, mlp), last_norm=last_norm)


def mlp(block: Reader, x: Node) -> Node:
    return gated_feed_forward(block, x) if is_dense(block) else experts(block, x)


def convert(conversion: Conversion) -> None:
    lfm2.convert(conversion, _NAMES)
    conversion.check_switch("use_expert_bias", "exp_probs_b.bias")
    convert_experts(conversion)
    convert_router(conversion, SIGMOID)
    conversion.metadata["leading_dense_block_count"] = conversion.config.count("num_dense_layers", least=0)


ARCHITECTURE = Architecture(
    "lfm2moe", build, convert, {"lfm2_moe": _DEFAULTS}, custom_code=("modeling_lfm2_moe.Lfm2Moe",)
)
