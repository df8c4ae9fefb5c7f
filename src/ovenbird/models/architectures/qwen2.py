"""Qwen 1.5, 2 and 2.5."""

from collections.abc import Mapping

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_window
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

WINDOW_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}
DEFAULTS = WINDOW_DEFAULTS | {"max_position_embeddings": 32768}
MODEL_TYPES = {"qwen2": DEFAULTS | {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}}


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(), window=sliding_window(block))


def convert(conversion: Conversion, names: Mapping[str, str] = {}) -> None:
    convert_decoder(conversion, names)
    config = conversion.config
    config.skip(*WINDOW_DEFAULTS)  # unless they are switched on
    if config.flag("use_sliding_window", False):
        first = config.count("max_window_layers", 28, least=0)
        convert_window(conversion, [index >= first for index in range(conversion.layers)])


ARCHITECTURE = Architecture(
    "qwen2",
    build,
    convert,
    MODEL_TYPES,
    derived=lambda config: {"attention_bias": True},  # whatever the configuration says
    wrappers=("internvl", "llava_onevision", "qwen2_audio"),
)
