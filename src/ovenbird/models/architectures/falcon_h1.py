"""Falcon-H1: attention beside Mamba-2 in every layer.

Its checkpoints have a multiplier for nearly every projection (muP). GGUF has them folded into the weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.derived import Derived, has_blocks, with_factor
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import mamba2
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.convert.mapping import convert_decoder
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import gated_feed_forward, rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder
from ovenbird.models.reader import Reader

_DEFAULTS = mamba2.HYBRID_DEFAULTS | {
    "mamba_d_ssm": 1024,
    "mamba_norm_before_gate": True,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
}
_NAMES = {
    "pre_ff_layernorm.weight": "ffn_norm",
    "final_layernorm": "output_norm",
    **{f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **mamba2.HYBRID_NAMES,
}


def build(model: Reader) -> Outputs:
    return decoder(model, layer)


def layer(block: Reader, x: Node) -> Node:
    normed = rms_norm(block, "attn_norm", x)
    recurrent = mamba2.mixer(block, normed, normed=block.has("ssm_norm.weight"))
    x = g.add(block.wanted(x), g.add(recurrent, self_attention(block, normed, Rope())))
    scales = block.weight("ffn_norm", block.width)  # the one norm whose name has no ".weight"
    return g.add(x, gated_feed_forward(block, g.mul(rms_norm(block, None, x), scales)))


def convert(conversion: Conversion) -> None:
    config = conversion.config
    if config.flag("mamba_norm_before_gate") and config.flag("mamba_rms_norm", False):
        raise config.unsupported("mamba_norm_before_gate with mamba_rms_norm")
    config.refuse("projectors_bias")
    convert_decoder(conversion, _NAMES)
    conversion.copy_counts(mamba2.HYBRID_SIZES)
    expanded = config.count("mamba_expand") * config.count("hidden_size")
    conversion.metadata["ssm.inner_size"] = config.count("mamba_d_ssm", expanded)
    mamba2.convert_mixers(conversion, "mamba_conv_bias", "mamba_proj_bias")
    if config.flag("tie_word_embeddings", False) and (table := conversion.tensors.get("token_embd.weight")):
        conversion.tensors.setdefault("output.weight", table)  # their multipliers differ
    _fold_multipliers(conversion)
    conversion.check_switch("mamba_rms_norm", "ssm_norm.weight")


def _fold_multipliers(conversion: Conversion) -> None:
    config = conversion.config
    metadata = conversion.metadata

    def one(name: str) -> float:
        return config.number(f"{name}_multiplier", 1)

    def several(key: str, count: int) -> list[float]:
        return [entry.number("") for entry in config.entries(key, count)] if key in config else [1] * count

    gate, down = several("mlp_multipliers", 2)
    _fold(conversion, "token_embd", [one("embedding")])
    _fold(conversion, "output", [one("lm_head")])
    _fold(conversion, "attn_q", [1], before=one("attention_in"))
    _fold(conversion, "attn_k", [one("key")], before=one("attention_in"))
    _fold(conversion, "attn_v", [1], before=one("attention_in"))
    _fold(conversion, "attn_output", [one("attention_out")])
    _fold(conversion, "ffn_gate", [gate])
    _fold(conversion, "ffn_down", [down])
    _fold(conversion, "ssm_out", [one("ssm_out")])
    inner = metadata["ssm.inner_size"]
    states = metadata["ssm.group_count"] * metadata["ssm.state_size"]
    parts = (inner, inner, states, states, metadata["ssm.time_step_rank"])  # the gate, x, B, C and the step
    _fold(conversion, "ssm_in", several("ssm_multipliers", 5), before=one("ssm_in"), rows=parts)


def _fold(
    conversion: Conversion, module: str, after: Sequence[float], *, before: float = 1, rows: Sequence[int] = ()
) -> None:
    """`before` multiplies the module's input, and `after` its output, or each run of so many `rows` of it."""
    for name in conversion.named(f"{module}.weight"):
        if name.split(".")[-2] != module or {before, *after} == {1}:
            continue
        matrix = conversion.take(name, sum(rows) or None, None)
        factors = np.repeat(np.array(after, np.float32), rows or matrix.rows)
        conversion.tensors[name] = _Folded(matrix.shape, (matrix,), factors=factors * before)
        if isinstance(matrix, Derived) and has_blocks(matrix) and len(set(after)) == 1:  # it stays quantised
            conversion.tensors[name] = Planned.of(with_factor(matrix, after[0] * before))
        if (bias := name.replace(".weight", ".bias")) in conversion.tensors:
            conversion.add(bias, conversion.take(bias, matrix.rows).to_array() * factors)


@dataclass(frozen=True)
class _Folded(Planned):
    """A matrix with a factor for each row. The products are float16, so within 0.05%, unless the matrix is float32."""

    factors: np.ndarray = field(kw_only=True)

    @property
    def type(self) -> TensorType:
        return TensorType.F32 if self.sources[0].type == TensorType.F32 else TensorType.F16

    def pieces(self) -> Iterator[Tensor]:
        start = 0
        for piece in Planned(self.shape, self.sources).pieces():
            values = piece.to_array() * self.factors[start : start + piece.rows, None]
            yield Tensor.from_array(piece.name, values, self.type)
            start += piece.rows


ARCHITECTURE = Architecture(
    "falcon-h1",
    build,
    convert,
    {"falcon_h1": _DEFAULTS},
    changed_matrices=(
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "ffn_gate",
        "ffn_down",
        "ssm_in",
        "ssm_out",
        "output",
    ),
)
