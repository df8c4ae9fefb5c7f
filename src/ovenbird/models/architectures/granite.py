"""Granite 3 and the dense Granite 4: Llama, with a multiplier on its embeddings, scores, residuals and logits."""

from collections.abc import Mapping

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, interleave_pairs
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm, scaled
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part, embed, outputs, pre_norm_layer, run_layers
from ovenbird.models.reader import Reader

MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
DEFAULTS = dict.fromkeys(MULTIPLIERS.values(), 1.0)


def build(model: Reader) -> Outputs:
    return granite_decoder(model, pre_norm_layer(attention, mlp))


def granite_decoder(model: Reader, layer: Part) -> Outputs:
    x = scaled(embed(model), model.number("embedding_scale", 0, least=0) or 1)
    x = run_layers(model, x, layer)
    return outputs(model, rms_norm(model, "output_norm", x), scale=1 / model.number("logit_scale"))


def attention(block: Reader, x: Node) -> Node:
    rope = Rope(interleaved=True) if block.flag("rope.scaling.finetuned", True) else None  # Granite's switch for RoPE
    return damped(block, self_attention(block, x, rope, scale=block.number("attention.scale", 0, least=0)))


def mlp(block: Reader, x: Node) -> Node:
    block.refuse("expert_count")
    return damped(block, gated_feed_forward(block, x))


def damped(block: Reader, x: Node) -> Node:
    return scaled(x, block.number("residual_scale", 0, least=0) or 1)


def convert(conversion: Conversion, names: Mapping[str, str] = {}) -> None:
    convert_decoder(conversion, names)
    interleave_pairs(conversion)
    conversion.copy_numbers(MULTIPLIERS)


ARCHITECTURE = Architecture("granite", build, convert, {"granite": DEFAULTS}, interleaves_pairs=True)
