"""Qwen 3: Qwen 2 with normalised queries and keys."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.qwen2 import convert
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_RANKING_QUESTION = (  # word for word what Qwen3-Reranker was trained on
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def build(model: Reader) -> Outputs:
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    return self_attention(block, x, Rope(), head_norms=True, window=sliding_window(block))


ARCHITECTURE = Architecture("qwen3", build, convert, {"qwen3": {"head_dim": 128}}, ranking_question=_RANKING_QUESTION)
