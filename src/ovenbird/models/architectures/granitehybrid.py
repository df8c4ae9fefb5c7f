"""Granite 4.0-H: Granite with Mamba-2 in most layers, and by size experts beside a shared MLP."""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import granite, mamba2
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_experts, interleave_pairs, key_heads, layer_types
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.stack import Outputs, pre_norm_layer
from ovenbird.models.reader import Reader

_MAMBA = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}
_NAMES = {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    "shared_mlp.input_linear": "shared_gate_up",
    **{f"mamba.{name}": target for name, target in mamba2.MIXER_NAMES.items()},
}


def build(model: Reader) -> Outputs:
    model.assume({"logit_scale": 1})
    return granite.granite_decoder(model, pre_norm_layer(mixer, mlp))


def mixer(block: Reader, x: Node) -> Node:
    if block.count("attention.head_count_kv", least=0):
        return granite.attention(block, x)
    return granite.damped(block, mamba2.mixer(block, x))


def mlp(block: Reader, x: Node) -> Node:
    if not block.count("expert_count", 0, least=0):
        return granite.mlp(block, x)
    y = experts(block, x)
    if size := block.count("expert_shared_feed_forward_length", 0, least=0):
        y = g.add(y, gated_feed_forward(block, x, size=size, suffix="_shexp"))
    return granite.damped(block, y)


def convert(conversion: Conversion) -> None:
    config = conversion.config
    has_experts = config.count("num_local_experts", 8, least=0) > 0
    suffix = "_shexp" if has_experts else ""
    convert_decoder(conversion, _NAMES | {"shared_mlp.output_linear": f"ffn_down{suffix}"})
    interleave_pairs(conversion)
    conversion.copy_numbers(granite.MULTIPLIERS)
    if has_experts:
        convert_experts(conversion)
    size = config.count("shared_intermediate_size")
    conversion.split_rows("shared_gate_up.weight", {f"ffn_{part}{suffix}.weight": size for part in ("gate", "up")})
    conversion.copy_counts(
        {
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.time_step_rank": "mamba_n_heads",
            "ssm.group_count": "mamba_n_groups",
        }
    )
    kinds = layer_types(conversion, ("mamba", "linear_attention", "attention", "full_attention"))
    conversion.metadata |= {
        "expert_shared_feed_forward_length" if has_experts else "feed_forward_length": size,
        "ssm.inner_size": config.count("mamba_expand") * config.count("hidden_size"),
        "attention.head_count_kv": [key_heads(config) * (kind in ("attention", "full_attention")) for kind in kinds],
        "rope.scaling.finetuned": config.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope",
    }
    mamba2.convert_mixers(conversion, "mamba_conv_bias", "mamba_proj_bias")


ARCHITECTURE = Architecture(
    "granitehybrid",
    build,
    convert,
    {
        "granitemoehybrid": granite.MODEL_TYPES["granite"]
        | _MAMBA
        | {"mamba_conv_bias": True, "shared_intermediate_size": 1024}
    },
    interleaves_pairs=True,
)
