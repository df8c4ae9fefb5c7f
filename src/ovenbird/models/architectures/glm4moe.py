"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts behind plain attention, with RoPE on half of each head."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import deepseek2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import SHARED_EXPERT_NAMES, convert_decoder
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.experts import SIGMOID
from ovenbird.models.layers.prediction import Prediction, predict
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
}


def build(model: Reader) -> Outputs:
    return decoder(model, _layer(model))


def build_drafter(model: Reader, target: Reader) -> Prediction:
    return predict(model, _layer(model))


def _layer(model: Reader) -> Part:
    model.assume({"expert_gating_func": SIGMOID})
    return pre_norm_layer(attention, deepseek2.mlp, second_norm="post_attention_norm")


def attention(block: Reader, x: Node) -> Node:
    """The larger models normalise their heads."""
    return self_attention(block, x, Rope(), head_norms=block.has("attn_q_norm.weight"))


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, SHARED_EXPERT_NAMES | {"post_attention_layernorm": "post_attention_norm"})
    deepseek2.convert_mixture(conversion, SIGMOID)
    conversion.check_switch("use_qk_norm", "attn_q_norm.weight")


ARCHITECTURE = Architecture("glm4moe", build, convert, {"glm4_moe": _DEFAULTS}, build_drafter=build_drafter)
