"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Qwen 2's graph over fused matrices, often with LongRoPE."""

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.qwen2 import build
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_window

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 1,
    "rms_norm_eps": 1e-5,
}


def convert(conversion: Conversion) -> None:
    convert_decoder(conversion, {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"})
    convert_window(conversion)


ARCHITECTURE = Architecture("phi3", build, convert, {"phi3": _DEFAULTS}, custom_code=("modeling_phi3.Phi3",))
