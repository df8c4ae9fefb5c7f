"""Qwen3.5-MoE: Qwen3.5 with routed experts, and one that every token shares."""

from functools import partial

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen35
from ovenbird.models.architectures.qwen2moe import convert_mixture, mlp
from ovenbird.models.convert.conversion import Conversion


def convert(conversion: Conversion) -> None:
    qwen35.convert(conversion)
    convert_mixture(conversion)


ARCHITECTURE = Architecture(
    "qwen35moe",
    partial(qwen35.build, mlp=mlp),
    convert,
    {"qwen3_5_moe_text": qwen35.DEFAULTS},
    wrappers=("qwen3_5_moe",),
    build_drafter=partial(qwen35.build_drafter, mlp=mlp),
)
