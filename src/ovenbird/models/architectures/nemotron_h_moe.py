"""Nemotron 3: Nemotron-H with experts that have no gate, and in the larger sizes work in a narrower space."""

from collections.abc import Mapping
from typing import Any

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import nemotron_h
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_experts, convert_router
from ovenbird.models.layers.basic import heads, linear
from ovenbird.models.layers.experts import SIGMOID, expert_linear, expert_size, route, weighted_sum
from ovenbird.models.layers.stack import Outputs
from ovenbird.models.reader import Reader

_NAMES = {
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **{
        f"mixer.experts.{part}_proj{end}": f"ffn_{part}_exps.weight"
        for part in ("up", "down")
        for end in ("", ".weight")
    },
    **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
}


def claims(values: Mapping[str, Any]) -> bool:
    return values["model_type"] == "nemotron_h" and "moe" in values["layer_types"]


def build(model: Reader) -> Outputs:
    model.assume({"expert_gating_func": SIGMOID, "expert_weights_norm": False})
    return nemotron_h.build(model, mlp)


def mlp(block: Reader, x: Node) -> Node:
    if not block.has("ffn_gate_inp.weight"):
        return nemotron_h.plain_mlp(block, x)
    ids, shares = route(block, x)
    latent_size = block.count("moe_latent_size", 0, least=0)
    rows = linear(block, "ffn_latent_down", x, latent_size) if latent_size else x
    inner = expert_linear(block, "ffn_up_exps", heads(rows, rows.dim(1)), ids, expert_size(block))
    results = expert_linear(block, "ffn_down_exps", nemotron_h.squared_relu(inner), ids, rows.dim(1))
    routed = weighted_sum(results, shares)
    if latent_size:
        routed = linear(block, "ffn_latent_up", routed, block.width)
    return g.add(routed, nemotron_h.plain_mlp(block, x, block.count("expert_shared_feed_forward_length"), "_shexp"))


def convert(conversion: Conversion) -> None:
    nemotron_h.convert(conversion, _NAMES)
    convert_experts(conversion)
    convert_router(conversion, SIGMOID)
    conversion.copy_counts({"expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size"})
    conversion.metadata["moe_latent_size"] = conversion.config.count("moe_latent_size", 0, least=0)


ARCHITECTURE = Architecture("nemotron_h_moe", build, convert, claims=claims, custom_code=nemotron_h.CUSTOM_CODE)
