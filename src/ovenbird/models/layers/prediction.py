"""Multi-token prediction, as DeepSeek-V3 introduced it: one more layer, trained to guess the token after the next.

GGUF calls it "nextn", and numbers it after the model's layers. Of several, the first serves for every guess.
"""

from typing import NamedTuple

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Axis, Node
from ovenbird.graph.passes.drafter import PREVIOUS, Features
from ovenbird.models.layers.basic import linear, rms_norm
from ovenbird.models.layers.stack import Part, embed, embedding_table
from ovenbird.models.reader import Reader


class Prediction(NamedTuple):
    """The outputs of a drafter, and what it reads. A head with only some of the model's `tokens` lists them."""

    logits: Node
    hidden: Node
    features: Features = Features()
    tokens: np.ndarray | None = None


def predict(model: Reader, layer: Part) -> Prediction:
    block = model.block(model.layers)
    previous = rms_norm(block, "nextn.hnorm", g.input(PREVIOUS, (Axis.TOKENS, model.width)))
    joined = g.concat([next_token(block), previous], -1)
    x = layer(block, linear(block, "nextn.eh_proj", joined, model.width))
    if block.has("nextn.shared_head_norm.weight"):
        hidden = rms_norm(block, "nextn.shared_head_norm", x)
    else:
        hidden = rms_norm(model, "output_norm", x)
    return Prediction(shared_head(model, hidden), hidden)


def next_token(block: Reader) -> Node:
    """Its normalised embedding. Some files repeat the model's table and head in the layer; the model's own serve."""
    return rms_norm(block, "nextn.enorm", embed(block.block(None)))


def shared_head(model: Reader, hidden: Node) -> Node:
    table = embedding_table(model)
    head = model.weight("output.weight", table.dim(0), model.width) if model.has("output.weight") else table
    return g.mul_mat(head, hidden)
