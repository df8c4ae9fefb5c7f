"""BERT encoders, such as MiniLM, BGE, E5 and GTE. They give embeddings and no logits."""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.conversion import Conversion
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import feed_forward, layer_norm
from ovenbird.models.layers.stack import Outputs, embed, learned_positions, run_layers
from ovenbird.models.mapping import SIZES
from ovenbird.models.reader import POOLINGS, Reader

MODEL_TYPES = {"bert": {"layer_norm_eps": 1e-12, "type_vocab_size": 2}}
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
    model.assume({"attention.causal": False})
    x = g.add(embed(model), learned_positions(model))
    if model.has("token_types.weight"):  # every token is of the first type
        first = model.tensor("token_types.weight", None, model.width).slice_rows(0, 1)
        x = g.add(x, g.constant(first.to_array()[0], name=first.name))
    return {"hidden": run_layers(model, layer_norm(model, "token_embd_norm", x), layer)}


def layer(block: Reader, x: Node) -> Node:
    x = layer_norm(block, "attn_output_norm", g.add(block.wanted(x), self_attention(block, x, rope=None)))
    return layer_norm(block, "layer_output_norm", g.add(x, feed_forward(block, x, "gelu_erf")))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    config.choice("hidden_act", ("gelu",), "gelu")
    config.choice("position_embedding_type", ("absolute",), "absolute")
    config.refuse("is_decoder")
    conversion.copy_counts(SIZES | {"feed_forward_length": "intermediate_size"})
    conversion.copy_counts({"tokenizer.ggml.token_type_count": "type_vocab_size"})
    conversion.copy_numbers({"attention.layer_norm_epsilon": "layer_norm_eps"})
    # sentence-transformers takes the mean, too, where a checkpoint declares nothing.
    conversion.metadata |= {"attention.causal": False, "pooling_type": POOLINGS.index("mean")}
    conversion.rename(_NAMES)
