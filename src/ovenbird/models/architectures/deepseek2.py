"""DeepSeek-V2, V3 and R1, and GLM-4.7-Flash: multi-head latent attention, and routed experts beside shared ones.

Every head's key and value are projections of one short latent vector, so only that is cached. The key's projection
moves over to the query, and the value's is applied after attention.
"""

from dataclasses import replace

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.tensor import Tensor, identity_within
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.convert.mapping import (
    SHARED_EXPERT_NAMES,
    convert_decoder,
    convert_experts,
    convert_rope,
    convert_router,
    rope_settings,
)
from ovenbird.models.layers.attention import attend
from ovenbird.models.layers.basic import flatten, gated_feed_forward, heads, linear, rms_norm, split
from ovenbird.models.layers.experts import SIGMOID, SOFTMAX, is_dense, routed_and_shared
from ovenbird.models.layers.prediction import Prediction, predict
from ovenbird.models.layers.rope import Rope, yarn_magnitude
from ovenbird.models.layers.stack import Outputs, decoder, embedding_table, pre_norm_layer
from ovenbird.models.reader import MAX_HEAD_SIZE, Reader

_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V3 = _LATENT | {"norm_topk_prob": True, "scoring_func": "sigmoid", "n_shared_experts": 1, "rope_interleave": True}
MODEL_TYPES = {
    "deepseek_v2": _LATENT | {"norm_topk_prob": False, "scoring_func": "softmax", "n_shared_experts": 2},
    "deepseek_v3": _V3 | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    "glm4_moe_lite": _V3
    | {"routed_scaling_factor": 1.8, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5},
}
_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    **SHARED_EXPERT_NAMES,
}
_LATENT_EPSILON = 1e-6  # transformers does not give these norms the model's own
_GLM_VOCABULARY = 154_880
_GROUPS = {
    (60, 160): (8, 3),
    (61, 256): (8, 4),
}  # of V2 and V3, by their layers and experts: how many, and how many used


def build(model: Reader) -> Outputs:
    _complete_settings(model)
    return decoder(model, pre_norm_layer(attention, mlp))


def build_drafter(model: Reader, target: Reader) -> Prediction:
    _complete_settings(model)
    return predict(model, pre_norm_layer(attention, mlp))


def _complete_settings(model: Reader) -> None:
    model.refuse("attention.temperature_scale")
    # The first files of GLM-4.7-Flash do not name their router's function.
    is_glm = model.layers in (47, 48) and embedding_table(model).dim(0) == _GLM_VOCABULARY
    model.assume({"expert_gating_func": SIGMOID if is_glm else SOFTMAX, "expert_weights_norm": False})
    # Files from before October 2025 do not have the groups.
    if groups := _GROUPS.get((model.layers, model.count("expert_count", 0, least=0))):
        model.assume({"expert_group_count": groups[0], "expert_group_used_count": groups[1]})


def attention(block: Reader, x: Node) -> Node:
    count = block.count("attention.head_count")
    rank = block.count("attention.kv_lora_rank", most=MAX_HEAD_SIZE)
    key_size = block.count(block.spelling("attention.key_length_mla", "attention.key_length"), most=MAX_HEAD_SIZE)
    value_size = block.count(block.spelling("attention.value_length_mla", "attention.value_length"), most=MAX_HEAD_SIZE)
    rotated = block.count("rope.dimension_count", most=key_size - 1)
    to_keys, to_values = _head_matrices(block, count, key_size - rotated, value_size, rank)

    q, q_rotated = split(heads(_queries(block, x, count * key_size), key_size), key_size - rotated, rotated)
    latent, k_rotated = split(heads(linear(block, "attn_kv_a_mqa", x, rank + rotated), rank + rotated), rank, rotated)
    rope, magnitude = _positions(block)
    q_rotated, k_rotated = rope.apply(block, q_rotated, k_rotated)
    q = g.concat([g.mul_mat_heads(to_keys, q), q_rotated], -1)  # [tokens, heads, rank + rotated]
    k = g.concat([rms_norm(block, "attn_kv_a_norm", latent, _LATENT_EPSILON), k_rotated], -1)  # one head
    mixed = block.wanted(attend(block, q, k, rank, scale=magnitude**2 * key_size**-0.5))
    return linear(block, "attn_output", flatten(g.mul_mat_heads(to_values, heads(mixed, rank))), block.width)


def _queries(block: Reader, x: Node, size: int) -> Node:
    """The smaller models have no low-rank step, and their files no key that says so."""
    if block.has("attn_q.weight"):
        return linear(block, "attn_q", x, size)
    latent = linear(block, "attn_q_a", x, block.count("attention.q_lora_rank"))
    return linear(block, "attn_q_b", rms_norm(block, "attn_q_a_norm", latent, _LATENT_EPSILON), size)


def _positions(block: Reader) -> tuple[Rope, float]:
    """RoPE, and a factor for whole queries and keys: DeepSeek's YaRN puts its magnitude there."""
    strength = 10 * block.number("rope.scaling.yarn_log_multiplier", 0, least=0)  # files hold a tenth of it
    factor = block.number("rope.scaling.factor", 1, least=0)
    return Rope(interleaved=True, damping=1 if strength else 0), yarn_magnitude(factor, strength)


def _head_matrices(block: Reader, count: int, key_size: int, value_size: int, rank: int) -> tuple[Node, Node]:
    """[heads, rank, key size], which takes queries to the latent space, and [heads, value size, rank]."""
    if not block.has("attn_kv_b.weight") or block.has("attn_k_b.weight"):
        block.skip("attn_kv_b.weight")
        to_keys = block.weight("attn_k_b.weight", count, rank, key_size)
        return to_keys, block.weight("attn_v_b.weight", count, value_size, rank)
    # Files from before 2025 have both in one matrix. The keys' half must be transposed, which only float32 survives.
    both = block.tensor("attn_kv_b.weight", count * (key_size + value_size), rank)
    rows = both.data.reshape(count, key_size + value_size, -1)
    keys = Tensor("", both.type, (count, key_size, rank), rows[:, :key_size].ravel()).to_array()
    values = rows[:, key_size:].ravel()
    halves = (
        Tensor.from_array(block.name("attn_k_b.weight"), keys.mT),
        Tensor(block.name("attn_v_b.weight"), both.type, (count, value_size, rank), values),
    )
    to_keys, to_values = (
        g.weight(replace(half, identity=identity_within(lambda: both.digest, half.name))) for half in halves
    )
    return to_keys, to_values


def mlp(block: Reader, x: Node) -> Node:
    return gated_feed_forward(block, x) if is_dense(block) else routed_and_shared(block, x)


def convert(conversion: Conversion) -> None:
    config = conversion.config
    is_v2 = config.values["model_type"] == "deepseek_v2"
    if is_v2:
        config.refuse("norm_topk_prob")  # on which transformers and DeepSeek's own code disagree
    convert_decoder(conversion, _NAMES)
    _convert_attention(conversion)
    convert_mixture(conversion, SOFTMAX if is_v2 else SIGMOID)
    if is_v2 and config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
        conversion.metadata |= {"expert_group_count": 1, "expert_group_used_count": 1}
    conversion.metadata["attention.q_lora_rank"] = config.count("q_lora_rank", 0, least=0)


def convert_mixture(conversion: Conversion, gating: int) -> None:
    config = conversion.config
    convert_experts(conversion)
    convert_router(conversion, gating)
    dense = [f"blk.{index}.ffn_up.weight" in conversion.tensors for index in range(conversion.layers)]
    if dense != sorted(dense, reverse=True):
        raise config.unsupported("a dense layer after one with experts (mlp_layer_types, moe_layer_freq)")
    conversion.metadata |= {
        "leading_dense_block_count": sum(dense),
        "expert_shared_count": config.count("n_shared_experts", 0, least=0),
    }


def _convert_attention(conversion: Conversion) -> None:
    config = conversion.config
    count = config.count("num_attention_heads")
    rank = config.count("kv_lora_rank")
    key_size = config.count("qk_nope_head_dim")
    value_size = config.count("v_head_dim")
    rotated = config.count("qk_rope_head_dim", most=MAX_HEAD_SIZE)
    convert_rope(conversion, rotated)
    conversion.metadata |= {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": key_size + rotated,
        "attention.value_length_mla": value_size,
    }
    strength = rope_settings(config).number("mscale_all_dim", 0, least=0)
    if strength and "rope.scaling.type" in conversion.metadata:
        rope_settings(config).choice("rope_type", ("yarn",))
        conversion.metadata["rope.scaling.yarn_log_multiplier"] = strength / 10
        conversion.metadata["rope.scaling.attn_factor"] *= yarn_magnitude(conversion.metadata["rope.scaling.factor"])
    for name in conversion.named("attn_kv_b.weight"):
        both = conversion.take(name, count * (key_size + value_size), rank)
        starts = range(0, both.rows, key_size + value_size)
        keys = tuple(both.slice_rows(start, start + key_size) for start in starts)
        values = tuple(both.slice_rows(start + key_size, start + key_size + value_size) for start in starts)
        conversion.tensors[name.replace("kv_b", "k_b")] = Planned((count, rank, key_size), keys, np.transpose)
        conversion.tensors[name.replace("kv_b", "v_b")] = Planned((count, value_size, rank), values)


ARCHITECTURE = Architecture(
    "deepseek2",
    build,
    convert,
    MODEL_TYPES,
    build_drafter=build_drafter,
    custom_code=("modeling_deepseek.DeepseekV2", "modeling_deepseek.DeepseekV3"),
)
