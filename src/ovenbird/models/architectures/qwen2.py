"""Qwen 2."""

from ovenbird.graph import Node
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope())


MODEL_TYPES: dict = {}
