"""Qwen 3: Qwen 2 with normalised queries and keys."""

from typing import Any

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen2
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.custom_code import names_class
from ovenbird.models.head import FIRST_DENSE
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


def derived(config: Config) -> dict[str, Any]:
    """voyage-4-nano has a flag of its own for attention in both directions, and a class of its own."""
    is_encoder = config.flag("use_bidirectional_attention", False) or names_class(config, "Qwen3Bidirectional")
    return {"is_causal": False} if is_encoder else {}


def convert(conversion: Conversion) -> None:
    """That class projects each token before they are pooled, which is the same as projecting the result."""
    is_encoder = not conversion.config.flag("is_causal", True)
    qwen2.convert(conversion, {"linear": f"dense_{FIRST_DENSE}"} if is_encoder else {})


ARCHITECTURE = Architecture(
    "qwen3",
    build,
    convert,
    {"qwen3": qwen2.DEFAULTS | {"head_dim": 128}},
    wrappers=("qwen3_asr",),
    derived=derived,
    custom_code=("modeling_qwen3_bidirectional.Qwen3Bidirectional",),
    ranking_question=_RANKING_QUESTION,
)
