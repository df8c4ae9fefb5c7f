"""Qwen2.5-VL: the forerunner of Qwen3-VL's tower, with RMS norms and gated MLPs. Most layers see only a window."""

import numpy as np

from ovenbird.graph import Node
from ovenbird.models.convert.conversion import Planned
from ovenbird.models.layers.basic import rms_norm
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.reader import Reader
from ovenbird.models.towers.conversion import CLIP_STATISTICS, TowerConversion
from ovenbird.models.towers.layers import (
    any_groups,
    by_window,
    coordinates,
    embed_patches,
    patch_inputs,
    perceptron,
    side_by_side,
    vit_layer,
    window_bounds,
)
from ovenbird.models.towers.qwen3vl_merger import ROPE_BASE, Qwen3Tower, convert_frames_and_limits

MODEL_TYPES = ("qwen2_5_vl",)
_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "merger.ln_q": "v.post_ln",
    "merger.mlp.0": "mm.0",
    "merger.mlp.2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_LEAST_PIXELS = 4 * 28 * 28
_MOST_PIXELS = 16384 * 28 * 28  # as published
_PROCESSORS_MOST_PIXELS = 1280 * 28 * 28  # what transformers assumes
_WINDOW_PIXELS = 112
_PERIOD = 8


class Qwen25Tower(Qwen3Tower):
    """The vision encoder and patch merger of Qwen2.5-VL."""

    architectures = ("qwen2vl",)

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        model.assume({"attention.layer_norm_rms_epsilon": 1e-6})
        self._read_limits(max_tokens, _LEAST_PIXELS, _MOST_PIXELS)
        self._window = model.count("window_size", _WINDOW_PIXELS, least=self.token_side) // self.token_side * self.merge
        period = model.count("n_wa_pattern", _PERIOD)
        rotate = self._rope()
        bounds = window_bounds()

        def layer(block: Reader, x: Node) -> Node:
            sees_all = block.flag("is_global_layers", block.ends_period(period))
            return vit_layer(block, x, rotate, norm=rms_norm, activation="silu", bounds=None if sees_all else bounds)

        x = rms_norm(model, "post_ln", run_layers(model, embed_patches(model, self._kernels()), layer))
        return perceptron(model, side_by_side(x, any_groups(self.merge)), "mm.0", "mm.2")

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        inputs = patch_inputs(pixels, self.patch, self.merge) | {"coordinates": coordinates(rows, columns)}
        return by_window(inputs, self._window) if "bounds" in self.graph.inputs else inputs


TOWER = Qwen25Tower


def convert(conversion: TowerConversion) -> None:
    vision = conversion.vision
    conversion.check_rope_base(ROPE_BASE)
    conversion.convert_sizes(("silu",), width=3584, inner=3420, layers=32, heads=16, patch=14)
    conversion.convert_pixels(CLIP_STATISTICS)
    conversion.rename(_NAMES)
    convert_frames_and_limits(conversion, _LEAST_PIXELS, _PROCESSORS_MOST_PIXELS)
    layers = range(conversion.metadata["block_count"])
    key = "fullatt_block_indexes"
    global_layers = vision.counts(key) if key in vision else [7, 15, 23, 31]
    conversion.metadata |= {
        "window_size": vision.count("window_size", _WINDOW_PIXELS),
        "n_wa_pattern": min(global_layers, default=len(layers)) + 1,
        "is_global_layers": [layer in global_layers for layer in layers],
    }
    for layer in layers:
        _split_attention(conversion, f"v.blk.{layer}.attn_")


def _split_attention(conversion: TowerConversion, stem: str) -> None:
    """llama.cpp reads the three projections of this tower only apart."""
    width = conversion.metadata["embedding_length"]
    biases = conversion.take(f"{stem}qkv.bias", 3, width)
    fused = conversion.tensors.pop(f"{stem}qkv.weight", None)
    if fused is None or fused.shape != (3 * width, width):
        raise conversion.config.damaged(f"the tensor that becomes {stem}qkv.weight is missing, or has another shape")
    for number, part in enumerate("qkv"):
        rows = fused.sources[0].slice_rows(number * width, (number + 1) * width)
        conversion.tensors[f"{stem}{part}.weight"] = Planned.of(rows)
        conversion.add(f"{stem}{part}.bias", biases[number])
