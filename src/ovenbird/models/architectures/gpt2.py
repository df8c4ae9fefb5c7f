"""GPT-2: learned positions, layer norms and biases."""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import feed_forward, layer_norm
from ovenbird.models.layers.stack import Outputs, embed, learned_positions, outputs, run_layers
from ovenbird.models.reader import Reader

_DEFAULTS = {
    "add_cross_attention": False,
    "layer_norm_epsilon": 1e-5,
    "n_positions": 1024,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}
_MATRICES = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
_NAMES = _MATRICES | {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "ln_f": "output_norm",
    "lm_head": "output",
}


def build(model: Reader) -> Outputs:
    x = run_layers(model, g.add(embed(model), learned_positions(model)), layer)
    return outputs(model, layer_norm(model, "output_norm", x))


def layer(block: Reader, x: Node) -> Node:
    x = g.add(block.wanted(x), self_attention(block, layer_norm(block, "attn_norm", x), rope=None))
    return g.add(x, feed_forward(block, layer_norm(block, "ffn_norm", x), "gelu"))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    config.choice("activation_function", ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_new")
    conversion.copy_counts(
        {
            "context_length": config.spelling("max_position_embeddings", "n_positions"),
            "embedding_length": config.spelling("hidden_size", "n_embd"),
            "attention.head_count": config.spelling("num_attention_heads", "n_head"),
        }
    )
    conversion.copy_numbers({"attention.layer_norm_epsilon": "layer_norm_epsilon"})
    conversion.metadata["feed_forward_length"] = config.count("n_inner", 4 * conversion.metadata["embedding_length"])
    conversion.rename(_NAMES)
    for name in _MATRICES.values():
        conversion.transpose(f"{name}.weight")


ARCHITECTURE = Architecture("gpt2", build, convert, {"gpt2": _DEFAULTS})
