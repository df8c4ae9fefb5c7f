"""The language model of Qwen3-VL with experts."""

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen3vl
from ovenbird.models.architectures.qwen3moe import build
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_experts, transpose_experts


def convert(conversion: Conversion) -> None:
    """The published stacks of experts are transposed. Like transformers, this tells so by their shapes."""
    convert_decoder(conversion)
    width = conversion.config.count("hidden_size")
    for name in conversion.named("ffn_gate_up_exps.weight"):
        if conversion.tensors[name].shape[-1] != width:
            transpose_experts(conversion, name, ("gate", "up"))
    for name in conversion.named("ffn_down_exps.weight"):
        if conversion.tensors[name].shape[1:2] != (width,):
            transpose_experts(conversion, name, ("down",))
    convert_experts(conversion)
    qwen3vl.convert_for_pictures(conversion)


ARCHITECTURE = Architecture(
    "qwen3vlmoe",
    build,
    convert,
    {"qwen3_vl_moe_text": {"rope_theta": 5e5, "max_position_embeddings": 128000}},
    wrappers=("qwen3_vl_moe",),
    takes_deep_features=True,
)
