"""ModernBERT: norms before each part, RoPE, a gated MLP, and a two-way window in two of every three layers."""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import bert
from ovenbird.models.convert.classifier import convert_classifier
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import SIZES, layers_of_type
from ovenbird.models.head import ACTIVATIONS
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.basic import gated_feed_forward, layer_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embed, run_layers
from ovenbird.models.reader import POOLINGS, Reader

_PERIOD = 3
MODEL_TYPES = {
    "modernbert": {
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_attn_every_n_layers": _PERIOD,
        "global_rope_theta": 160_000,
        "local_rope_theta": 10_000,
        "rope_scaling": None,
    }
}

_NAMES = {
    "embeddings.tok_embeddings": "token_embd",
    "embeddings.norm": "token_embd_norm",
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
    "final_norm": "output_norm",
}
_CLASSIFIER = {"head.dense": "cls", "head.norm": "cls.norm", "classifier": "cls.output"}
_ACTIVATIONS: dict[str, UnaryFunction] = {"gelu": "gelu_erf", "gelu_pytorch_tanh": "gelu", "silu": "silu"}


def build(model: Reader) -> Outputs:
    model.assume({"attention.causal": False})
    model.assume({"classifier.pooling_type": POOLINGS.index("mean"), "classifier.activation": "gelu"})
    # llama.cpp's converter takes `norm_eps` for an RMS norm's.
    model.assume({"attention.layer_norm_epsilon": model.number("attention.layer_norm_rms_epsilon", 1e-5)})
    x = layer_norm(model, "token_embd_norm", embed(model))
    return {"hidden": layer_norm(model, "output_norm", run_layers(model, x, layer))}


def layer(block: Reader, x: Node) -> Node:
    normed = layer_norm(block, "attn_norm", x) if block.layer else x  # the embeddings have just been normed
    window = _window(block)
    x = g.add(block.wanted(x), self_attention(block, normed, Rope(local=bool(window)), window=window))
    activation = _ACTIVATIONS[block.choice("hidden_activation", _ACTIVATIONS, "gelu")]
    return g.add(x, gated_feed_forward(block, layer_norm(block, "ffn_norm", x), activation))


def _window(block: Reader) -> int | None:
    """Here the first layer of each period sees everything, not the last."""
    key = "attention.sliding_window_pattern"
    if block.is_list(key):
        return sliding_window(block)
    period = block.count(key, _PERIOD, least=0)
    if period and block.layer % period == 0:
        return None
    return block.count("attention.sliding_window", 0, least=0) or None


def convert(conversion: Conversion) -> None:
    config = conversion.config
    conversion.copy_counts(SIZES | {"feed_forward_length": "intermediate_size"})
    conversion.copy_counts({"attention.sliding_window": "local_attention"})
    conversion.copy_numbers({"attention.layer_norm_epsilon": "norm_eps"})
    period = config.count("global_attn_every_n_layers")
    slides = layers_of_type(conversion, "sliding_attention", [index % period > 0 for index in range(conversion.layers)])
    base = _rope_base(conversion, "full_attention", config.number("global_rope_theta"))
    conversion.metadata |= {
        "attention.sliding_window_pattern": slides,
        "hidden_activation": config.choice("hidden_activation", _ACTIVATIONS, "gelu"),
        "rope.freq_base": base,
        "rope.freq_base_swa": _rope_base(conversion, "sliding_attention", config.number("local_rope_theta", base)),
    }
    classifier = convert_classifier(
        conversion,
        _CLASSIFIER,
        activation=config.choice("classifier_activation", ACTIVATIONS, "gelu"),
        pooling=config.choice("classifier_pooling", ("cls", "mean"), "cls"),
    )
    bert.declare_encoder(conversion)
    conversion.rename({**_NAMES, **classifier}, unused_heads=("head.", "decoder."))
    conversion.check_switch("attention_bias", "attn_qkv.bias")
    conversion.check_switch("mlp_bias", "ffn_up.bias")
    conversion.check_switch("norm_bias", "norm.bias")
    conversion.check_switch("classifier_bias", "cls.bias")


def _rope_base(conversion: Conversion, layer_type: str, otherwise: float) -> float:
    rope = conversion.config.section("rope_parameters").section(layer_type)
    rope.choice("rope_type", ("default",), "default")
    return rope.number("rope_theta", otherwise)


ARCHITECTURE = Architecture("modern-bert", build, convert, MODEL_TYPES, has_cross_encoders=True)
