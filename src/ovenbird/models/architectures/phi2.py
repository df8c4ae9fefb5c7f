"""Phi-1, Phi-1.5 and Phi-2: attention beside an MLP without a gate, with layer norms, biases and partial RoPE."""

from functools import partial

from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import TANH_GELUS, convert_decoder
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import feed_forward, layer_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, parallel_layer
from ovenbird.models.reader import Reader

_DEFAULTS = {
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "partial_rotary_factor": 0.5,
    "qk_layernorm": False,
}
_NAMES = {
    "self_attn.dense": "attn_output",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "final_layernorm": "output_norm",
}


def build(model: Reader) -> Outputs:
    attention = partial(self_attention, rope=Rope())
    mlp = partial(feed_forward, activation="gelu")
    return decoder(model, parallel_layer(attention, mlp, norm=layer_norm), norm=layer_norm)


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, _NAMES, activations=TANH_GELUS, layer_norm_epsilon="layer_norm_eps")


ARCHITECTURE = Architecture(
    "phi2",
    build,
    convert,
    {"phi": _DEFAULTS},
    derived=lambda config: {"attention_bias": True, "mlp_bias": True},  # whatever the configuration says
)
