"""The language model of Qwen3-VL: Qwen 3, with a position on three axes for the tokens of a picture."""

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen3
from ovenbird.models.architectures.qwen3 import build
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_rope_sections


def convert(conversion: Conversion) -> None:
    qwen3.convert(conversion)
    convert_for_pictures(conversion)


def convert_for_pictures(conversion: Conversion) -> None:
    convert_rope_sections(conversion, (24, 20, 20))
    conversion.metadata["n_deepstack_layers"] = len(
        conversion.config.section("vision_config").counts("deepstack_visual_indexes")
    )


ARCHITECTURE = Architecture(
    "qwen3vl",
    build,
    convert,
    {"qwen3_vl_text": {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 128000}},
    wrappers=("qwen3_vl",),
    takes_deep_features=True,
)
