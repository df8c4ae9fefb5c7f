"""Granite 4.0-H: Granite with Mamba-2 in most layers, and by size experts beside a shared MLP."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import granite, granitemoe, mamba2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import key_heads, layer_types
from ovenbird.models.layers.stack import Outputs, pre_norm_layer
from ovenbird.models.reader import Reader

_DEFAULTS = granite.DEFAULTS | mamba2.HYBRID_DEFAULTS | {"shared_intermediate_size": 1024}


def build(model: Reader) -> Outputs:
    model.assume({"logit_scale": 1})
    return granite.granite_decoder(model, pre_norm_layer(mixer, granitemoe.mlp))


def mixer(block: Reader, x: Node) -> Node:
    if block.count("attention.head_count_kv", least=0):
        return granite.attention(block, x)
    return granite.damped(block, mamba2.mixer(block, x))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    granitemoe.convert(conversion, mamba2.HYBRID_NAMES)
    conversion.copy_counts(mamba2.HYBRID_SIZES)
    kinds = layer_types(conversion, ("mamba", "linear_attention", "attention", "full_attention"))
    conversion.metadata |= {
        "ssm.inner_size": config.count("mamba_expand") * config.count("hidden_size"),
        "attention.head_count_kv": [key_heads(config) * (kind in ("attention", "full_attention")) for kind in kinds],
        "rope.scaling.finetuned": config.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope",
    }
    mamba2.convert_mixers(conversion, "mamba_conv_bias", "mamba_proj_bias")


ARCHITECTURE = Architecture("granitehybrid", build, convert, {"granitemoehybrid": _DEFAULTS}, interleaves_pairs=True)
