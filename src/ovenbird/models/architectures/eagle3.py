"""EAGLE-3: a drafter of one Llama layer, trained for a given model of any family. It reads three of its layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.tensor import TensorType
from ovenbird.graph import Axis, Node
from ovenbird.graph.passes.drafter import PREVIOUS, Features
from ovenbird.models.architecture import ANY, Architecture
from ovenbird.models.architectures import llama
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, interleave_pairs
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm
from ovenbird.models.layers.prediction import Prediction, shared_head
from ovenbird.models.layers.stack import Outputs, embedding_table
from ovenbird.models.reader import Reader

_NAMES = {"fc": "fc", "d2t": "d2t", "input_norm": "enc.output_norm", "hidden_norm": "attn_norm_2"}
_FEATURE_LAYERS = 3


def build(model: Reader) -> Outputs:
    raise model.unsupported("an EAGLE-3 drafter without its model")


def build_drafter(model: Reader, target: Reader) -> Prediction:
    """A file that has no embeddings, or no head, uses the model's."""
    block = model.block(0)
    size = embedding_table(target).dim(0)
    table = (model if model.has("token_embd.weight") else target).weight("token_embd.weight", size, model.width)
    previous = g.input(PREVIOUS, (Axis.TOKENS, model.width))
    normed = rms_norm(block, "attn_norm_2", previous)
    joined = g.concat([rms_norm(block, "attn_norm", g.get_rows(table, model.tokens)), normed], -1)
    x = block.wanted(normed if model.flag("norm_before_residual", False) else previous)
    x = g.add(x, llama.attention(block, joined))
    x = g.add(x, gated_feed_forward(block, rms_norm(block, "ffn_norm", x)))

    hidden = rms_norm(model, "output_norm", x)
    tokens = _head_tokens(model, size) if model.has("d2t") else None
    if tokens is None and not model.has("output.weight"):
        return Prediction(shared_head(target, hidden), x, _features(model, target))
    head = model.weight("output.weight", size if tokens is None else len(tokens), model.width)
    return Prediction(g.mul_mat(head, hidden), x, _features(model, target), tokens)


def _features(model: Reader, target: Reader) -> Features:
    """A projection of what enters a low, a middle and a high layer of the model."""
    layers = [2, target.layers // 2, target.layers - 3]
    if "target_layers" in model:
        layers = model.counts("target_layers", _FEATURE_LAYERS)
    projection = model.weight("fc.weight", model.width, _FEATURE_LAYERS * target.width)

    def fuse(parts: list[Node]) -> Node:
        joined = g.concat(parts, -1)
        if model.flag("norm_before_fc", False):
            joined = rms_norm(model, "enc.output_norm", joined)
        return g.mul_mat(projection, joined)

    return Features(tuple(f"blk.{layer - 1}.out" for layer in layers), fuse)


def _head_tokens(model: Reader, size: int) -> np.ndarray:
    """Its head has only the commonest tokens. These are their ids in the model."""
    tokens = model.integers("d2t")
    if not 0 <= tokens.min() <= tokens.max() < size:
        raise model.damaged(f"d2t names tokens that are not among the model's {size:,}")
    return tokens


def convert(conversion: Conversion) -> None:
    """A checkpoint has no tokenizer, and often does not say which layers it reads. The model supplies both."""
    config = conversion.config
    convert_decoder(conversion, _NAMES)
    interleave_pairs(conversion)
    conversion.metadata["norm_before_residual"] = config.flag("norm_before_residual", False)
    conversion.metadata["norm_before_fc"] = config.flag("norm_before_fc", False)
    for section in (config.section("eagle_config"), config):
        if "eagle_aux_hidden_state_layer_ids" in section:
            conversion.metadata["target_layers"] = section.counts("eagle_aux_hidden_state_layer_ids", _FEATURE_LAYERS)
    if "d2t" in conversion.tensors:  # it has each token's distance from its row
        offsets = conversion.take("d2t", None)
        if offsets.type != TensorType.I64:
            raise config.damaged("the tensor d2t must hold 64-bit integers")
        conversion.add("d2t", offsets.data.view("<i8") + np.arange(offsets.shape[0]))


def _has_draft_vocabulary(config: Mapping[str, Any]) -> bool:
    return "draft_vocab_size" in config and config.get("num_hidden_layers") == 1


ARCHITECTURE = Architecture(
    "eagle3",
    build,
    convert,
    claims=_has_draft_vocabulary,
    integer_tensors=("d2t",),
    build_drafter=build_drafter,
    drafts_for=ANY,
)
