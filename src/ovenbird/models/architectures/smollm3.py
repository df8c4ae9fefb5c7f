"""SmolLM3: Llama, with no positions in every fourth layer."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import all_but_every, convert_decoder, convert_window, interleave_pairs
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_PERIOD = 4


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    turns = block.flag("attention.rope_pattern", not block.ends_period(_PERIOD))
    return self_attention(block, x, Rope(interleaved=True) if turns else None, window=sliding_window(block))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    convert_decoder(conversion)
    interleave_pairs(conversion)
    turns = all_but_every(conversion, config.count("no_rope_layer_interval", _PERIOD))
    if "no_rope_layers" in config:  # despite its name, 1 marks a layer that has positions
        turns = [entry.flag("") for entry in config.entries("no_rope_layers", conversion.layers)]
    conversion.metadata["attention.rope_pattern"] = turns
    convert_window(conversion, [config.flag("use_sliding_window", False) and not turn for turn in turns])


ARCHITECTURE = Architecture(
    "smollm3", build, convert, {"smollm3": {"rope_theta": 2e6, "tie_word_embeddings": True}}, interleaves_pairs=True
)
