"""The language model of Qwen2-VL and Qwen2.5-VL: Qwen 2, with a position on three axes for the tokens of a picture."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_rope_sections
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = qwen2.DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_SECTIONS = (16, 24, 24)


def build(model: Reader) -> Outputs:
    model.assume({"rope.dimension_sections": [*_SECTIONS, 0]})
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(axes_in_runs=True), window=sliding_window(block))


def convert(conversion: Conversion) -> None:
    qwen2.convert(conversion)
    convert_rope_sections(conversion, _SECTIONS)


ARCHITECTURE = Architecture(
    "qwen2vl",
    build,
    convert,
    dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _DEFAULTS),
    derived=qwen2.ARCHITECTURE.derived,
    wrappers=("qwen2_vl", "qwen2_5_vl"),
)
