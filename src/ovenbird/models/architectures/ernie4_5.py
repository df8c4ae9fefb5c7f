"""ERNIE 4.5 0.3B: Llama, with RoPE's pairs already side by side in its checkpoint."""

from typing import Any

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures.llama import build
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.mapping import convert_decoder

DEFAULTS = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True}


def derived(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("attention_bias", "mlp_bias"), config.flag("use_bias", False))


ARCHITECTURE = Architecture(
    "ernie4_5",
    build,
    convert_decoder,
    {"ernie4_5": DEFAULTS | {"head_dim": 128, "num_key_value_heads": 2}},
    derived=derived,
    custom_code=("modeling_ernie4_5.Ernie4_5_",),
)
