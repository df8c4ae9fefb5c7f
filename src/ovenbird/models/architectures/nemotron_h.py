"""Nemotron-H and Nemotron Nano 2: each layer has just one part, which is Mamba-2, attention or an MLP."""

from typing import Any

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import mamba2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import SIZES, key_heads, layer_types
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import linear, rms_norm
from ovenbird.models.layers.stack import Outputs, Part, decoder
from ovenbird.models.reader import Reader

MODEL_TYPES = {
    "nemotron_h": {
        "layer_norm_epsilon": 1e-5,
        "max_position_embeddings": 4096,
        "head_dim": 128,
        "conv_kernel": 4,
        "ssm_state_size": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "norm_topk_prob": True,
        "use_conv_bias": True,
    }
}
_NAMES = mamba2.NAMES | {
    "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k",
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    "mixer.up_proj": "ffn_up",
    "mixer.down_proj": "ffn_down",
}
CUSTOM_CODE = ("modeling_nemotron_h.NemotronH",)
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


def plain_mlp(block: Reader, x: Node, size: int | None = None, suffix: str = "") -> Node:
    inner = linear(block, f"ffn_up{suffix}", x, size or block.count("feed_forward_length"))
    return linear(block, f"ffn_down{suffix}", squared_relu(inner), block.width)


def squared_relu(x: Node) -> Node:
    return g.mul(g.unary("relu", x), x)


def build(model: Reader, mlp: Part = plain_mlp) -> Outputs:
    epsilon = model.number(model.spelling("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"))
    model.assume({"attention.layer_norm_rms_epsilon": epsilon})

    def layer(block: Reader, x: Node) -> Node:
        kept = block.wanted(x)
        if block.count("feed_forward_length", least=0):
            return g.add(kept, mlp(block, rms_norm(block, "attn_norm", kept)))
        x = rms_norm(block, "attn_norm", x)
        attends = block.count("attention.head_count_kv", least=0)
        return g.add(kept, self_attention(block, x, rope=None) if attends else mamba2.mixer(block, x))

    return decoder(model, layer)


def derived(config: Fields) -> dict[str, Any]:
    """Older configurations spell the kinds of layer as a string, and newer ones leave out their number."""
    kinds = config.values.get(config.spelling("layers_block_type", "layer_types", "hybrid_override_pattern"))
    if isinstance(kinds, str):
        kinds = [_LETTERS.get(letter, letter) for letter in kinds]
    if not isinstance(kinds, list):
        raise config.damaged("neither layers_block_type nor hybrid_override_pattern lists the layers")
    return {"layer_types": kinds, "num_hidden_layers": len(kinds)}


def convert(conversion: Conversion, names: dict[str, str] | None = None) -> None:
    config = conversion.config
    config.choice("mlp_hidden_act", ("relu2",), "relu2")
    config.choice("mamba_hidden_act", ("silu", "swish"), "silu")
    conversion.copy_counts(
        {
            **SIZES,
            "attention.key_length": config.spelling("attention_head_dim", "head_dim"),
            "attention.value_length": config.spelling("attention_head_dim", "head_dim"),
            "ssm.conv_kernel": config.spelling("mamba_d_conv", "conv_kernel"),
            "ssm.state_size": "ssm_state_size",
            "ssm.time_step_rank": "mamba_num_heads",
            "ssm.group_count": config.spelling("mamba_n_groups", "n_groups"),
        }
    )
    conversion.copy_numbers({f"attention.layer_norm{kind}_epsilon": "layer_norm_epsilon" for kind in ("", "_rms")})
    kinds = layer_types(conversion, (*_LETTERS.values(), "linear_attention", "full_attention"))
    size_fields = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
    conversion.metadata |= {
        "ssm.inner_size": config.count("mamba_num_heads") * config.count("mamba_head_dim"),
        "attention.head_count_kv": [key_heads(config) * (kind in ("attention", "full_attention")) for kind in kinds],
        "feed_forward_length": [config.count(size_fields[kind]) if kind in size_fields else 0 for kind in kinds],
    }
    conversion.rename(_NAMES | (names or {}))
    conversion.check_switch("mlp_bias", "ffn_up.bias", "ffn_up_shexp.bias")
    config.skip("norm_topk_prob")  # which concerns a model with experts
    mamba2.convert_mixers(conversion, config.spelling("mamba_conv_bias", "use_conv_bias"))


ARCHITECTURE = Architecture("nemotron_h", build, convert, MODEL_TYPES, derived=derived, custom_code=CUSTOM_CODE)
