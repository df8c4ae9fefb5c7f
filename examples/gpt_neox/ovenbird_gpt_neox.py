"""GPT-NeoX and Pythia, as an architecture from outside Ovenbird. docs/extending.md explains it.

pip install ./examples/gpt_neox
ovenbird run EleutherAI/pythia-70m "The capital of France is" --raw
"""

import numpy as np

from ovenbird import layers

# transformers' defaults for the fields of config.json that change the result.
DEFAULTS = {
    "attention_bias": True,
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "partial_rotary_factor": 0.25,
    "use_parallel_residual": True,
}
# The checkpoint's names, where they are not Llama's, and GGUF's.
NAMES = {
    "embed_in": "token_embd",
    "attention.query_key_value": "attn_qkv",
    "attention.dense": "attn_output",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
    "final_layer_norm": "output_norm",
    "embed_out": "output",
}
# transformers' activations, and the graph's. Pythia has the exact GELU, and GPT-NeoX-20B its approximation.
ACTIVATIONS = {"gelu": "gelu_erf", "gelu_fast": "gelu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}


def build(model):
    """The graph, from a GGUF file's settings and tensors."""
    frame = layers.parallel_layer if model.flag("use_parallel_residual", True) else layers.pre_norm_layer
    layer = frame(attention, mlp, norm=layers.layer_norm, second_norm="ffn_norm")
    return layers.decoder(model, layer, norm=layers.layer_norm)


def attention(block, x):
    return layers.self_attention(block, x, layers.Rope())


def mlp(block, x):
    return layers.feed_forward(block, x, ACTIVATIONS[block.choice("hidden_activation", ACTIVATIONS, "gelu")])


def derived(config):
    """The usual names for what the published configurations spell otherwise."""
    return {
        "rope_theta": config.number("rotary_emb_base", 10_000),
        "partial_rotary_factor": config.number("rotary_pct", 0.25),
        "mlp_bias": True,
    }


def convert(conversion):
    """The plan of that GGUF file, from a checkpoint."""
    config = conversion.config
    layers.convert_decoder(
        conversion,
        NAMES,
        activations=list(ACTIVATIONS),
        layer_norm_epsilon="layer_norm_eps",
        prefix="gpt_neox.",
        buffers=("attention.bias", "attention.masked_bias"),
    )
    conversion.metadata["hidden_activation"] = config.choice("hidden_act", ACTIVATIONS, "gelu")
    conversion.metadata["use_parallel_residual"] = config.flag("use_parallel_residual")

    # A checkpoint has each head's query, key and value together. GGUF has all queries, then all keys, then all values.
    width = config.count("hidden_size")
    heads = config.divisor("num_attention_heads", width)
    for name in ("attn_qkv.weight", "attn_qkv.bias"):
        conversion.reorder(name, 3 * width, lambda rows: np.arange(rows).reshape(heads, 3, -1).swapaxes(0, 1).ravel())


ARCHITECTURE = layers.Architecture(
    "gptneox", build, convert, {"gpt_neox": DEFAULTS}, derived=derived, changed_matrices=("attn_qkv",)
)
