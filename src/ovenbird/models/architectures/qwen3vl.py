"""The language model of Qwen3-VL: Qwen 3, with a position on three axes for the tokens of a picture."""

from ovenbird.models.architectures import qwen3
from ovenbird.models.architectures.qwen3 import build
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_rope_sections

__all__ = ["MODEL_TYPES", "build", "convert"]

WRAPPERS = ("qwen3_vl",)
MODEL_TYPES = {"qwen3_vl_text": {"head_dim": 128, "rope_theta": 5e5}}


def convert(conversion: Conversion) -> None:
    qwen3.convert(conversion)
    convert_rope_sections(conversion, (24, 20, 20))
    conversion.metadata["n_deepstack_layers"] = len(
        conversion.config.section("vision_config").counts("deepstack_visual_indexes")
    )
