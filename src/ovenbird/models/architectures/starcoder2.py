"""StarCoder2: layer norms, biases, an MLP without a gate, and a window in every layer."""

from functools import partial
from typing import Any

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.qwen2 import attention
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import TANH_GELUS, convert_decoder, convert_window
from ovenbird.models.layers.basic import feed_forward, layer_norm
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = {"max_position_embeddings": 4096, "norm_epsilon": 1e-5, "tie_word_embeddings": True}
_WINDOW = 4096  # of every published size; llama.cpp's files leave it out


def build(model: Reader) -> Outputs:
    model.assume({"attention.sliding_window": _WINDOW})
    layer = pre_norm_layer(attention, partial(feed_forward, activation="gelu"), norm=layer_norm)
    return decoder(model, layer, norm=layer_norm)


def derived(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("attention_bias", "mlp_bias"), config.flag("use_bias", True))


def convert(conversion: Conversion) -> None:
    names = {"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
    convert_decoder(conversion, names, activations=TANH_GELUS, layer_norm_epsilon="norm_epsilon")
    convert_window(conversion)
    conversion.metadata.setdefault("attention.sliding_window", 0)


ARCHITECTURE = Architecture("starcoder2", build, convert, {"starcoder2": _DEFAULTS}, derived=derived)
