"""Command R7B and Command A: attention beside the MLP, and positions only in the layers with a window."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import all_but_every, convert_decoder, convert_window
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.basic import layer_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embed, outputs, parallel_layer, run_layers
from ovenbird.models.reader import Reader

_DEFAULTS = {
    "layer_norm_eps": 1e-5,
    "logit_scale": 0.0625,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_PERIOD = 4


def build(model: Reader) -> Outputs:
    model.assume({"attention.sliding_window": _DEFAULTS["sliding_window"]})
    x = run_layers(model, embed(model), parallel_layer(attention, norm=layer_norm))
    return outputs(model, layer_norm(model, "output_norm", x), scale=model.number("logit_scale"))


def attention(block: Reader, x: Node) -> Node:
    window = sliding_window(block, _PERIOD)
    return self_attention(block, x, Rope(interleaved=True) if window else None, window=window)


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, layer_norm_epsilon="layer_norm_eps")
    convert_window(conversion, all_but_every(conversion, conversion.config.count("sliding_window_pattern", _PERIOD)))
    conversion.metadata.setdefault("attention.sliding_window", 0)
    conversion.copy_numbers({"logit_scale": "logit_scale"})


ARCHITECTURE = Architecture("cohere2", build, convert, {"cohere2": _DEFAULTS})
