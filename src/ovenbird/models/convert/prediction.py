"""A checkpoint's multi-token-prediction layer, which becomes one more layer of the GGUF file.

Qwen keeps it under `mtp.`, and DeepSeek and GLM number it after the model's layers.
"""

import re
from collections.abc import Mapping
from typing import Any

from ovenbird.formats.tensor import Tensor

# The modules around the layer, under GGUF's names.
MODULES = {
    "fc": "eh_proj",
    "eh_proj": "eh_proj",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
    "pre_fc_norm_embedding": "enorm",
    "enorm": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "hnorm": "hnorm",
    "norm": "shared_head_norm",
    "shared_head.norm": "shared_head_norm",
    "hyper_connection_mixer.hc_norm": "hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "hc_head_up",
}
_COPIES = ("embed_tokens", "shared_head.head")  # of the model's own
NAMES = {f"nextn.{name}": f"nextn.{name}" for name in MODULES.values()}
_PER_LAYER = ("attention.recurrent_layers", "attention.compress_ratios")


def with_prediction_layer(checkpoint: Mapping[str, Tensor], layers: int) -> dict[str, Tensor] | None:
    """The checkpoint with its first prediction layer as layer number `layers`, or None if it has none."""
    prefix = rf"(?:model\.|language_model\.)*(?:mtp\.(?:layers\.0\.|(?!layers\.))|layers\.{layers}\.)"
    renamed = {}
    for name, tensor in checkpoint.items():
        if match := re.fullmatch(rf"{prefix}(.+)", name):
            module, _, suffix = match[1].rpartition(".")
            if module in _COPIES:
                continue
            name = f"layers.{layers}." + (f"nextn.{MODULES[module]}.{suffix}" if module in MODULES else match[1])
        renamed[name] = tensor
    return renamed if f"layers.{layers}.nextn.enorm.weight" in renamed else None


def counting_prediction_layer(metadata: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """The settings of a model with that layer, which is of the same kind as its last."""
    longer = {key: [*each, each[-1]] for key, each in metadata.items() if key in _PER_LAYER and isinstance(each, list)}
    return {**metadata, **longer, "block_count": layers + 1, "nextn_predict_layers": 1}
