"""What a package needs to add an architecture, beside the ops of `ovenbird.graph`. docs/extending.md describes each."""

from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_decoder, convert_experts, convert_window
from ovenbird.models.layers.attention import project_out, self_attention, sliding_window
from ovenbird.models.layers.basic import feed_forward, gated_feed_forward, layer_norm, linear, rms_norm
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import (
    decoder,
    embed,
    outputs,
    parallel_layer,
    post_norm_layer,
    pre_norm_layer,
    run_layers,
)
from ovenbird.models.reader import Reader

__all__ = [
    "Architecture", "Config", "Conversion", "Reader", "Rope", "convert_decoder", "convert_experts", "convert_window",
    "decoder", "embed", "experts", "feed_forward", "gated_feed_forward", "layer_norm", "linear", "outputs",
    "parallel_layer", "post_norm_layer", "pre_norm_layer", "project_out", "rms_norm", "run_layers", "self_attention",
    "sliding_window",
]  # fmt: skip
