"""Granite 3 and the dense Granite 4: Llama, with a multiplier on its embeddings, scores, residuals and logits."""

from ovenbird.graph import Node
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, interleave_pairs
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm, scaled
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embed, outputs, pre_norm_layer, run_layers
from ovenbird.models.reader import Reader

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
MODEL_TYPES = {"granite": dict.fromkeys(_MULTIPLIERS.values(), 1.0)}


def build(model: Reader) -> Outputs:
    x = scaled(embed(model), model.number("embedding_scale", 0, least=0) or 1)
    x = run_layers(model, x, pre_norm_layer(attention, mlp))
    return outputs(model, rms_norm(model, "output_norm", x), scale=1 / model.number("logit_scale"))


def attention(block: Reader, x: Node) -> Node:
    rope = Rope(interleaved=True) if block.flag("rope.scaling.finetuned", True) else None  # Granite's switch for RoPE
    return _damped(block, self_attention(block, x, rope, scale=block.number("attention.scale", 0, least=0)))


def mlp(block: Reader, x: Node) -> Node:
    block.refuse("expert_count")
    return _damped(block, gated_feed_forward(block, x))


def _damped(block: Reader, x: Node) -> Node:
    return scaled(x, block.number("residual_scale", 0, least=0) or 1)


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion)
    interleave_pairs(conversion)
    conversion.copy_numbers(_MULTIPLIERS)
