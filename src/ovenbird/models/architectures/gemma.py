"""Gemma 1 and CodeGemma, and what every Gemma has."""

from collections.abc import Mapping
from functools import partial

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part, embed, outputs, pre_norm_layer, run_layers
from ovenbird.models.reader import Reader

DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "use_bidirectional_attention": False,
}

mlp = partial(gated_feed_forward, activation="gelu")


def build(model: Reader) -> Outputs:
    return gemma_decoder(model, scaled_embeddings(model), pre_norm_layer(partial(self_attention, rope=Rope()), mlp))


def scaled_embeddings(model: Reader) -> Node:
    return embed(model, model.width**0.5)


def gemma_decoder(model: Reader, x: Node, layer: Part, *, capped: bool = True) -> Outputs:
    soft_cap = model.number("final_logit_softcapping", 0, least=0) if capped else 0
    return outputs(model, rms_norm(model, "output_norm", run_layers(model, x, layer)), soft_cap=soft_cap)


def convert(conversion: Conversion, names: Mapping[str, str] = {}, *, norms_from_zero: bool = True) -> None:
    """The first releases call their activation "gelu", but were trained with its tanh approximation."""
    convert_decoder(conversion, names, activations=("gelu_pytorch_tanh", "gelu_new", "gelu"))
    if "final_logit_softcapping" in conversion.config.defaults:
        conversion.metadata["final_logit_softcapping"] = conversion.config.number("final_logit_softcapping", 0, least=0)
    if norms_from_zero:
        conversion.update("norm.weight", lambda values: values + 1)


ARCHITECTURE = Architecture("gemma", build, convert, {"gemma": DEFAULTS})
