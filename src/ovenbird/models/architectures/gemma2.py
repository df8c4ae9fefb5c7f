"""Gemma 2: norms on both sides of each part, a window in every other layer, and soft caps."""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import all_but_every, convert_window
from ovenbird.models.layers.attention import read_heads, self_attention, sliding_window
from ovenbird.models.layers.basic import rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part
from ovenbird.models.reader import Reader

DEFAULTS = gemma.DEFAULTS | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": None,
}
_OWN_DEFAULTS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_PERIOD = 2
_LAYERS_OF_27B = 46


def build(model: Reader) -> Outputs:
    model.assume({"attention.sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30})
    return gemma.gemma_decoder(model, gemma.scaled_embeddings(model), sandwich_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    window = sliding_window(block, _PERIOD)
    soft_cap = block.number("attn_logit_softcapping", least=0) or None
    return self_attention(block, x, Rope(), scale=query_scale(block, _LAYERS_OF_27B), window=window, soft_cap=soft_cap)


def query_scale(block: Reader, layers_of_27b: int) -> float:
    """The 27B models scale by width / heads, not by their heads' size. Most files show it only by their depth."""
    sizes = read_heads(block)
    usual = block.width / sizes.queries if block.layers == layers_of_27b else sizes.key_size
    return block.number("attention.scale", usual**-0.5)


def normed_mlp(block: Reader, x: Node) -> Node:
    return gemma.mlp(block, rms_norm(block, "ffn_norm", x))


def sandwich_layer(mixer: Part, mlp: Part = normed_mlp) -> Part:
    def layer(block: Reader, x: Node) -> Node:
        mixed = mixer(block, rms_norm(block, "attn_norm", x))
        x = g.add(block.wanted(x), rms_norm(block, "post_attention_norm", mixed))
        return g.add(x, rms_norm(block, "post_ffw_norm", mlp(block, x)))

    return layer


def convert(conversion: Conversion, period: int = _PERIOD) -> None:
    config = conversion.config
    gemma.convert(conversion, NAMES)
    convert_window(conversion, all_but_every(conversion, period))
    conversion.metadata |= {
        "attention.scale": config.number("query_pre_attn_scalar", 256) ** -0.5,
        "attn_logit_softcapping": config.number("attn_logit_softcapping", 0, least=0),
    }
    conversion.metadata.setdefault("attention.sliding_window", 0)


ARCHITECTURE = Architecture("gemma2", build, convert, {"gemma2": DEFAULTS | _OWN_DEFAULTS})
