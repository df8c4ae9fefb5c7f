"""OLMo 2 and Olmo 3: a norm after each part, and over all query heads and all key heads at once.

Olmo 3 has a window in three layers of four, and scales RoPE only in the others.
"""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import (
    POST_NORM_NAMES,
    all_but_every,
    convert_decoder,
    convert_local_rope,
    convert_window,
)
from ovenbird.models.layers.attention import attend, project, project_out, read_heads, sliding_window
from ovenbird.models.layers.basic import flatten, heads, rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, post_norm_layer
from ovenbird.models.reader import Reader

_OLMO2 = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_OLMO3 = _OLMO2 | {"rope_theta": 5e5, "sliding_window": 4096}
_PERIOD = 4


def build(model: Reader) -> Outputs:
    model.assume({"rope.freq_base_swa": model.number("rope.freq_base", 10_000)})
    return decoder(model, post_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    sizes = read_heads(block)
    window = sliding_window(block, _PERIOD)
    q, k, v = project(block, x, sizes)
    q = heads(rms_norm(block, "attn_q_norm", flatten(q)), sizes.key_size)
    k = heads(rms_norm(block, "attn_k_norm", flatten(k)), sizes.key_size)
    q, k = Rope(local=bool(window)).apply(block, q, k)
    return project_out(block, attend(block, q, k, v, window=window))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    convert_decoder(conversion, POST_NORM_NAMES)
    if config.values["model_type"] == "olmo3":
        convert_window(conversion, all_but_every(conversion, _PERIOD))
        convert_local_rope(conversion, config.number("rope_theta"))


ARCHITECTURE = Architecture("olmo2", build, convert, {"olmo2": _OLMO2, "olmo3": _OLMO3})
