"""EXAONE 4.0: a norm after each part, and normalised heads. In a model with windows, only they have positions."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import POST_NORM_NAMES, all_but_every, convert_decoder, convert_window
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, post_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096}
_PERIOD = 4


def build(model: Reader) -> Outputs:
    return decoder(model, post_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    window = sliding_window(block, _PERIOD)
    has_positions = window or not block.count("attention.sliding_window", 0, least=0)
    return self_attention(block, x, Rope() if has_positions else None, head_norms=True, window=window)


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, POST_NORM_NAMES)
    if window := conversion.config.count("sliding_window", 0, least=0):
        conversion.metadata["attention.sliding_window"] = window  # it takes the positions away even if no layer slides
        conversion.metadata["attention.sliding_window_pattern"] = [False] * conversion.layers
        convert_window(conversion, _pattern(conversion))


def _pattern(conversion: Conversion) -> list[bool]:
    """It is a period, or letters for the local and global layers, such as "LLLG"."""
    letters = conversion.config.values.get("sliding_window_pattern")
    if letters and isinstance(letters, str):
        return [letters[index % len(letters)] == "L" for index in range(conversion.layers)]
    return all_but_every(conversion, conversion.config.count("sliding_window_pattern", 0, least=0) or _PERIOD)


ARCHITECTURE = Architecture("exaone4", build, convert, {"exaone4": _DEFAULTS})
