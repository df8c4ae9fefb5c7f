"""Hunyuan 0.5B to 7B and Hunyuan-MT: Llama, with heads that are normalised after RoPE."""

from typing import Any

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, head_size, rope_settings
from ovenbird.models.layers.attention import attend, project, project_out, read_heads
from ovenbird.models.layers.basic import rms_norm
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_NAMES = {"self_attn.query_layernorm": "attn_q_norm", "self_attn.key_layernorm": "attn_k_norm"}


def build(model: Reader) -> Outputs:
    model.refuse("rope.scaling.alpha")  # converters put it into the base
    return decoder(model, pre_norm_layer(attention))


def attention(block: Reader, x: Node) -> Node:
    q, k, v = project(block, x, read_heads(block))
    q, k = Rope().apply(block, q, k)
    return project_out(block, attend(block, rms_norm(block, "attn_q_norm", q), rms_norm(block, "attn_k_norm", k), v))


def derived(config: Config) -> dict[str, Any]:
    """With an `alpha`, "dynamic" RoPE only has a higher base, whatever the text's length (NTK-aware scaling)."""
    rope = rope_settings(config)
    alpha = rope.number("alpha", 0, least=0)
    if not alpha or dict(rope.items()).get("rope_type") != "dynamic":
        return {}
    size = head_size(config)
    base = rope.number("rope_theta", 10_000) * alpha ** (size / max(size - 2, 1))
    return {"rope_scaling": None, "rope_parameters": {"rope_theta": base}}


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, _NAMES)


ARCHITECTURE = Architecture(
    "hunyuan-dense",
    build,
    convert,
    {"hunyuan_v1_dense": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}},
    derived=derived,
    custom_code=("modeling_hunyuan.HunYuanDenseV1",),
)
