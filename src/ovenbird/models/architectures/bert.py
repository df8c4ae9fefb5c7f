"""BERT encoders, such as MiniLM, BGE and E5, and their relatives DistilBERT, RoBERTa and XLM-RoBERTa.

They differ in their checkpoints and tokenizers alone. They give embeddings or, as cross-encoders, scores.
"""

from collections.abc import Mapping
from functools import partial

from ovenbird import graph as g
from ovenbird.graph import Axis, Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.classifier import convert_classifier
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.convert.mapping import SIZES
from ovenbird.models.head import TOKEN_TYPES, is_reranker
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import feed_forward, layer_norm
from ovenbird.models.layers.stack import Outputs, Part, embed, learned_positions, run_layers
from ovenbird.models.reader import Reader

DEFAULTS = {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "is_decoder": False}
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
MODEL_TYPES = {"bert": DEFAULTS, "distilbert": DEFAULTS} | dict.fromkeys(_ROBERTAS, DEFAULTS | {"pad_token_id": 1})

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
_DISTILBERT_NAMES = {
    "attention.q_lin": "attn_q",
    "attention.k_lin": "attn_k",
    "attention.v_lin": "attn_v",
    "attention.out_lin": "attn_output",
    "sa_layer_norm": "attn_output_norm",
    "ffn.lin1": "ffn_up",
    "ffn.lin2": "ffn_down",
    "output_layer_norm": "layer_output_norm",
}
_DISTILBERT_FIELDS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}
_MASKED_WORD_HEADS = ("cls.", "lm_head.", "vocab_")
BERT_CLASSIFIER = {"pooler.dense": "cls", "classifier": "cls.output"}
ROBERTA_CLASSIFIER = {"classifier.dense": "cls", "classifier.out_proj": "cls.output"}
_DISTILBERT_CLASSIFIER = {"pre_classifier": "cls", "classifier": "cls.output"}

mlp = partial(feed_forward, activation="gelu_erf")


def build(model: Reader) -> Outputs:
    x = g.add(embed(model), learned_positions(model))
    return encoder(model, x, partial(self_attention, rope=None), mlp)


def encoder(model: Reader, x: Node, attention: Part, mlp: Part) -> Outputs:
    """Layers in which every token sees the whole text, and a norm follows each residual sum."""
    model.assume({"attention.causal": False})
    if model.has("token_types.weight"):
        x = g.add(x, _token_types(model))

    def layer(block: Reader, x: Node) -> Node:
        x = layer_norm(block, "attn_output_norm", g.add(block.wanted(x), attention(block, x)))
        return layer_norm(block, "layer_output_norm", g.add(x, mlp(block, x)))

    return {"hidden": run_layers(model, layer_norm(model, "token_embd_norm", x), layer)}


def _token_types(model: Reader) -> Node:
    """Only a pair of texts has tokens of the second type."""
    table = model.tensor("token_types.weight", None, model.width)
    if is_reranker(model) and table.rows > 1:
        return g.get_rows(g.weight(table), g.input(TOKEN_TYPES, (Axis.TOKENS,), "int32"))
    first = table.slice_rows(0, 1)
    return g.constant(first.to_array()[0], name=first.name)


def convert(conversion: Conversion) -> None:
    config = conversion.config
    model_type = config.values["model_type"]
    if model_type == "distilbert":
        respell(conversion, _DISTILBERT_FIELDS)
        names = {**_DISTILBERT_NAMES, **convert_classifier(conversion, _DISTILBERT_CLASSIFIER, activation="relu")}
    else:
        names = {**convert_classifier(conversion, BERT_CLASSIFIER if model_type == "bert" else ROBERTA_CLASSIFIER)}
    config.choice("hidden_act", ("gelu",), "gelu")
    config.choice("position_embedding_type", ("absolute",), "absolute")
    convert_encoder(conversion, names)
    if model_type in _ROBERTAS:
        drop_padding_positions(conversion, config.count("pad_token_id", least=0))


def convert_encoder(conversion: Conversion, names: Mapping[str, str]) -> None:
    conversion.copy_counts(SIZES | {"feed_forward_length": "intermediate_size"})
    conversion.copy_counts({"tokenizer.ggml.token_type_count": "type_vocab_size"})
    conversion.copy_numbers({"attention.layer_norm_epsilon": "layer_norm_eps"})
    declare_encoder(conversion)
    conversion.rename({**_NAMES, **names}, _MASKED_WORD_HEADS)


def declare_encoder(conversion: Conversion) -> None:
    conversion.config.skip("is_causal")
    conversion.metadata["attention.causal"] = False


def respell(conversion: Conversion, fields: Mapping[str, str]) -> None:
    """Give the configuration's fields the names that BERT has for them."""
    config = conversion.config
    config.update({new: config.values[old] for old, new in fields.items() if old in config})


def drop_padding_positions(conversion: Conversion, padding_id: int) -> None:
    """RoBERTa counts positions from one past the id of its padding token, and GGUF from zero."""
    unused = padding_id + 1
    table = conversion.tensors.get("position_embd.weight")
    if table is None or len(table.shape) != 2 or table.shape[0] <= unused:
        raise conversion.config.damaged(f"position_embeddings must have more than pad_token_id + 1 = {unused} rows")
    conversion.tensors["position_embd.weight"] = Planned.of(table.sources[0].slice_rows(unused, table.shape[0]))
    conversion.metadata["context_length"] -= unused


ARCHITECTURE = Architecture("bert", build, convert, MODEL_TYPES, has_cross_encoders=True)
