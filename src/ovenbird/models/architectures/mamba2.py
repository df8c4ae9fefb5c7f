"""Mamba-2, such as Codestral Mamba: a state space recurrence in every layer, and no attention or MLP."""

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import drop_channel_axis
from ovenbird.models.layers.attention import project_out
from ovenbird.models.layers.basic import convolve, flatten, gated, heads, linear, rms_norm, split
from ovenbird.models.layers.stack import Outputs, decoder
from ovenbird.models.reader import Reader

MIXER_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
NAMES = {
    "embeddings": "token_embd",
    "embedding": "token_embd",
    "norm_f": "output_norm",
    "lm_head": "output",
    "norm": "attn_norm",
    **{f"mixer.{name}": target for name, target in MIXER_NAMES.items()},
}
HYBRID_SIZES = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.time_step_rank": "mamba_n_heads",
    "ssm.group_count": "mamba_n_groups",
}
HYBRID_DEFAULTS = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
HYBRID_NAMES = {f"mamba.{name}": target for name, target in MIXER_NAMES.items()}
_CONTEXT = 1 << 20  # the state has a fixed size, so any length would do


def build(model: Reader) -> Outputs:
    return decoder(model, lambda block, x: g.add(block.wanted(x), mixer(block, rms_norm(block, "attn_norm", x))))


def mixer(block: Reader, x: Node, *, normed: bool = True) -> Node:
    inner = block.count("ssm.inner_size")
    state = block.count("ssm.state_size")
    count = block.divisor("ssm.time_step_rank", inner)
    groups = block.divisor("ssm.group_count", count)
    channels = inner + 2 * groups * state
    gate, x, step = split(linear(block, "ssm_in", x, inner + channels + count), inner, channels, count)
    x = g.unary("silu", convolve(block, "ssm_conv1d", x, block.count("ssm.conv_kernel", least=2)))
    x, b, c = split(x, inner, groups * state, groups * state)
    x = heads(x, inner // count)
    step = g.unary("softplus", g.add(step, block.weight("ssm_dt.bias", count)))
    rates = g.constant(block.array("ssm_a", count, 1)[:, 0], name=block.name("ssm_a"))
    y = g.ssm_scan(x, step, rates, heads(b, state), heads(c, state), key=block.name("state"))
    y = gated("silu", gate, flatten(g.add(y, g.mul(x, block.weight("ssm_d", count, 1)))))
    if normed:
        y = rms_norm(block, None, heads(y, inner // groups))
        y = flatten(g.mul(y, block.weight("ssm_norm.weight", groups, inner // groups)))
    return project_out(block, y, "ssm_out")


def convert(conversion: Conversion) -> None:
    config = conversion.config
    config.choice("hidden_act", ("silu", "swish"), "silu")
    conversion.copy_counts(
        {
            "embedding_length": "hidden_size",
            "ssm.conv_kernel": "conv_kernel",
            "ssm.state_size": "state_size",
            "ssm.time_step_rank": "num_heads",
            "ssm.group_count": "n_groups",
        }
    )
    conversion.copy_numbers({"attention.layer_norm_rms_epsilon": "layer_norm_epsilon"})
    inner = config.count("num_heads") * config.count("head_dim", 64)
    conversion.metadata |= {"context_length": _CONTEXT, "ssm.inner_size": inner}
    conversion.rename(NAMES)
    convert_mixers(conversion)


def convert_mixers(conversion: Conversion, conv_bias: str = "use_conv_bias", projection_bias: str = "use_bias") -> None:
    """Give the mixers' small tensors their form in GGUF. They must have their names, and the metadata its sizes."""
    key = conversion.config.spelling("mamba_dt_limit", "time_step_limit")
    limits = conversion.config.values.get(key)
    if limits not in (None, [0, float("inf")], [0, {"__float__": "Infinity"}]):
        raise conversion.config.unsupported(f"{key} = {limits!s:.40}")
    conversion.check_switch(conv_bias, "ssm_conv1d.bias")
    conversion.check_switch(projection_bias, "ssm_in.bias", "ssm_out.bias")
    drop_channel_axis(conversion, "ssm_conv1d.weight")
    conversion.update("ssm_a", lambda logs: -np.exp(logs).reshape(-1, 1))
    conversion.update("ssm_d", lambda values: values.reshape(-1, 1))
    conversion.update("ssm_norm.weight", lambda values: values.reshape(conversion.metadata["ssm.group_count"], -1))


ARCHITECTURE = Architecture(
    "mamba2",
    build,
    convert,
    {"mamba2": {"layer_norm_epsilon": 1e-5, "conv_kernel": 4, "state_size": 128, "n_groups": 8, "use_conv_bias": True}},
)
