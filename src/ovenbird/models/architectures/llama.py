"""Llama 1 to 3, Mistral and Mixtral."""

from ovenbird.graph import Node
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention, network))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(interleaved=True), window=sliding_window(block))


def network(block: Reader, x: Node) -> Node:
    return experts(block, x) if block.count("expert_count", 0, least=0) else gated_feed_forward(block, x)
