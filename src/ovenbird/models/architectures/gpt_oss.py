"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from functools import partial

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion, Planned, matrices_of
from ovenbird.models.convert.mapping import all_but_every, convert_decoder, convert_experts, convert_window, usual_rope
from ovenbird.models.convert.mxfp4 import BLOCK_VALUES, Mxfp4Experts
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.basic import gated
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_DEFAULTS = _SWIGLU | {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "sliding_window": 128,
}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    **{
        f"mlp.experts.{part}_proj{ending}": f"{part}{ending}"
        for part in ("gate_up", "down")
        for ending in ("", "_bias", "_blocks", "_scales")
    },
}
_PERIOD = 2


def build(model: Reader) -> Outputs:
    # The published GGUF files are older than the key for YaRN's truncation.
    model.assume({"rope.scaling.yarn_truncate": False, **_SWIGLU})
    base = model.number("rope.freq_base", 10_000)
    if model.number("rope.freq_base_swa", base) != base:
        raise model.unsupported(f"a {model.prefix}rope.freq_base_swa of its own")
    return decoder(model, pre_norm_layer(attention, mlp, second_norm="post_attention_norm"))


def attention(block: Reader, x: Node) -> Node:
    sinks = block.weight("attn_sinks.weight", block.count("attention.head_count"))
    return self_attention(block, x, Rope(), window=sliding_window(block, _PERIOD), sinks=sinks)


def mlp(block: Reader, x: Node) -> Node:
    return experts(block, x, partial(_clamped_swiglu, block.number("swiglu_alpha"), block.number("swiglu_limit")))


def _clamped_swiglu(alpha: float, limit: float, gate: Node, up: Node) -> Node:
    """gate * sigmoid(alpha * gate) * (up + 1), where the first two factors are silu(alpha * gate) / alpha."""
    gate = g.scale(g.clamp(gate, high=limit), alpha)
    return gated("silu", gate, g.scale(g.clamp(up, -limit, limit), 1 / alpha, 1 / alpha))


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, _NAMES)
    convert_window(conversion, all_but_every(conversion, _PERIOD))
    convert_experts(conversion)
    conversion.copy_counts({"expert_feed_forward_length": "intermediate_size"})
    conversion.copy_numbers({key: key for key in _SWIGLU})
    width = conversion.metadata["embedding_length"]
    size = conversion.metadata["expert_feed_forward_length"]
    for index in range(conversion.layers):
        _convert_experts(conversion, f"blk.{index}.", ["gate", "up"], size, width)
        _convert_experts(conversion, f"blk.{index}.", ["down"], width, size)


def _convert_experts(conversion: Conversion, layer: str, parts: list[str], rows: int, columns: int) -> None:
    """The rows of the `parts` take turns in one tensor. Unless it is MXFP4, each expert's matrix is transposed."""
    count = conversion.metadata["expert_count"]
    fused = layer + "_".join(parts)
    step = len(parts)
    shape = (count, rows, columns)
    biases = conversion.take(f"{fused}_bias", count, step * rows).to_array()
    plans: list[Planned]
    if fused in conversion.tensors:
        matrices = matrices_of(conversion.take(fused, count, columns, step * rows))
        plans = [Planned(shape, matrices, partial(_rows_of_transposed, first, step)) for first in range(step)]
    elif columns % BLOCK_VALUES:
        raise conversion.config.damaged(f"MXFP4 cannot hold rows of {columns} values")
    else:
        blocks = (count, step * rows, columns // BLOCK_VALUES)
        values = conversion.take(f"{fused}_blocks", *blocks, BLOCK_VALUES // 2)
        scales = conversion.take(f"{fused}_scales", *blocks)
        plans = [Mxfp4Experts(shape, (values, scales), rows=(first, step)) for first in range(step)]
    for first, part in enumerate(parts):
        conversion.tensors[f"{layer}ffn_{part}_exps.weight"] = plans[first]
        conversion.add(f"{layer}ffn_{part}_exps.bias", biases[:, first::step])


def _rows_of_transposed(first: int, step: int, matrix: np.ndarray) -> np.ndarray:
    return matrix.T[first::step]


ARCHITECTURE = Architecture(
    "gpt-oss",
    build,
    convert,
    {"gpt_oss": _DEFAULTS},
    derived=lambda config: usual_rope(config, _YARN),
    quantizations=("mxfp4",),
    integer_tensors=("_proj_blocks", "_proj_scales"),
)
