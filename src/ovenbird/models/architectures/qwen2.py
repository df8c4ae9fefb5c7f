"""Qwen 1.5, 2 and 2.5, and the text part of their vision models."""

from typing import Any

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_window
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

MODEL_TYPES: dict[str, Any] = {
    "qwen2": {
        "max_position_embeddings": 32768,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    **{name: {"rope_theta": 1e6} for name in ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")},
}


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(), window=sliding_window(block))


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion)
    if conversion.config.flag("use_sliding_window", False):
        first = conversion.config.count("max_window_layers", 28, least=0)
        convert_window(conversion, [index >= first for index in range(conversion.layers)])


ARCHITECTURE = Architecture(
    "qwen2",
    build,
    convert,
    MODEL_TYPES,
    wrappers=("internvl", "llava_onevision", "qwen2_5_vl", "qwen2_audio", "qwen2_vl"),
)
