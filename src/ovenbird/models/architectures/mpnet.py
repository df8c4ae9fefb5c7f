"""MPNet, as in all-mpnet-base-v2: RoBERTa plus T5's relative position bias, which all layers share."""

from functools import partial

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import bert
from ovenbird.models.convert.classifier import convert_classifier
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.stack import Outputs, embed, learned_positions
from ovenbird.models.reader import Reader

# transformers has these three fixed, whatever the configuration says.
_PADDING_ID = 1
_BUCKETS = 32
_MAX_DISTANCE = 128

_NAMES = {
    "encoder.relative_attention_bias": "attn_rel_b",
    "attention.attn.q": "attn_q",
    "attention.attn.k": "attn_k",
    "attention.attn.v": "attn_v",
    "attention.attn.o": "attn_output",
    "attention.LayerNorm": "attn_output_norm",
}


def build(model: Reader) -> Outputs:
    attention = partial(self_attention, rope=None, relative_bias=_relative_bias(model))
    return bert.encoder(model, g.add(embed(model), learned_positions(model)), attention, bert.mlp)


def _relative_bias(model: Reader) -> Node:
    """What each head adds to a score, by the key's offset from the query: [heads, 2 * _MAX_DISTANCE + 1]."""
    table = model.tensor("attn_rel_b.weight", None, model.count("attention.head_count"))  # [buckets, heads]
    if table.rows < _BUCKETS:
        raise model.damaged(f"the tensor {table.name} has {table.rows} rows, and needs {_BUCKETS}")
    offsets = np.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
    return g.constant(np.ascontiguousarray(table.to_array()[_bucket(offsets)].T), name=table.name)


def _bucket(offsets: np.ndarray) -> np.ndarray:
    """Each direction has half of the buckets: one for each short distance, then ever wider ones."""
    per_direction = _BUCKETS // 2
    exact = per_direction // 2
    distances = np.abs(offsets)
    fraction = np.log2(np.maximum(distances, exact) / exact) / np.log2(_MAX_DISTANCE / exact)
    far = np.minimum(exact + (fraction * (per_direction - exact)).astype(int), per_direction - 1)
    return np.where(distances < exact, distances, far) + np.where(offsets > 0, per_direction, 0)


def convert(conversion: Conversion) -> None:
    conversion.config.choice("hidden_act", ("gelu",), "gelu")
    bert.convert_encoder(conversion, {**_NAMES, **convert_classifier(conversion, bert.ROBERTA_CLASSIFIER)})
    bert.drop_padding_positions(conversion, _PADDING_ID)


ARCHITECTURE = Architecture(
    "mpnet", build, convert, {"mpnet": bert.DEFAULTS}, has_cross_encoders=True, float32_tensors=("rel_b.",)
)
