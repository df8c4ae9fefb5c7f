"""Qwen 3: Qwen 2 with normalised queries and keys."""

from ovenbird.graph import Node
from ovenbird.models.architectures.qwen2 import convert
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

__all__ = ["MODEL_TYPES", "build", "convert"]

MODEL_TYPES = {"qwen3": {"head_dim": 128}}


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(), head_norms=True, window=sliding_window(block))
