"""BERT encoders, such as MiniLM, BGE, E5 and GTE. They give embeddings and no logits."""

from collections.abc import Mapping
from functools import partial

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import SIZES
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import feed_forward, layer_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part, embed, learned_positions, run_layers
from ovenbird.models.reader import POOLINGS, Reader

DEFAULTS = {"layer_norm_eps": 1e-12, "type_vocab_size": 2}
MODEL_TYPES = {"bert": DEFAULTS}
_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}


def build(model: Reader) -> Outputs:
    x = g.add(embed(model), learned_positions(model))
    return encoder(model, x, None, partial(feed_forward, activation="gelu_erf"))


def encoder(model: Reader, x: Node, rope: Rope | None, mlp: Part) -> Outputs:
    model.assume({"attention.causal": False})
    if model.has("token_types.weight"):  # every token is of the first type
        first = model.tensor("token_types.weight", None, model.width).slice_rows(0, 1)
        x = g.add(x, g.constant(first.to_array()[0], name=first.name))

    def layer(block: Reader, x: Node) -> Node:
        x = layer_norm(block, "attn_output_norm", g.add(block.wanted(x), self_attention(block, x, rope)))
        return layer_norm(block, "layer_output_norm", g.add(x, mlp(block, x)))

    return {"hidden": run_layers(model, layer_norm(model, "token_embd_norm", x), layer)}


def convert(conversion: Conversion) -> None:
    conversion.config.choice("hidden_act", ("gelu",), "gelu")
    conversion.config.choice("position_embedding_type", ("absolute",), "absolute")
    conversion.config.refuse("is_decoder")
    convert_encoder(conversion)


def convert_encoder(conversion: Conversion, names: Mapping[str, str] = {}) -> None:
    conversion.copy_counts(SIZES | {"feed_forward_length": "intermediate_size"})
    conversion.copy_counts({"tokenizer.ggml.token_type_count": "type_vocab_size"})
    conversion.copy_numbers({"attention.layer_norm_epsilon": "layer_norm_eps"})
    # sentence-transformers takes the mean, too, where a checkpoint declares nothing.
    conversion.metadata |= {"attention.causal": False, "pooling_type": POOLINGS.index("mean")}
    conversion.rename({**_NAMES, **names})
