"""Llama 1 to 3, Mistral and Mixtral."""

from typing import Any

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_experts, convert_window, interleave_pairs
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MODEL_TYPES: dict[str, Any] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "ministral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
}
_MIXTRAL_NAMES = {
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
}


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention, mlp))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(interleaved=True), window=sliding_window(block))


def mlp(block: Reader, x: Node) -> Node:
    return experts(block, x) if block.count("expert_count", 0, least=0) else gated_feed_forward(block, x)


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, _MIXTRAL_NAMES)
    interleave_pairs(conversion)
    model_type = conversion.config.values["model_type"]
    if model_type != "llama":
        convert_window(conversion)
    if model_type == "mixtral":
        convert_experts(conversion)


ARCHITECTURE = Architecture(
    "llama",
    build,
    convert,
    MODEL_TYPES,
    wrappers=("idefics3", "llava", "llava_next", "smolvlm", "voxtral"),
    interleaves_pairs=True,
)
