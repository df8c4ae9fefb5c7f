"""Qwen3-VL and Qwen3.5: the whole picture near its own size, with RoPE over its rows and columns.

Qwen3-VL also takes features from a few layers on the way, for the first layers of its language model (DeepStack).
"""

import math
from typing import ClassVar

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.picture import Size
from ovenbird.graph import Node
from ovenbird.models.layers.attention import read_heads
from ovenbird.models.layers.basic import layer_norm
from ovenbird.models.layers.rope import base_frequencies
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.reader import Reader
from ovenbird.models.towers.conversion import TowerConversion
from ovenbird.models.towers.layers import (
    Rotate,
    any_groups,
    any_inputs,
    coordinates,
    embed_any,
    grid_rope,
    perceptron,
    position_grid,
    resampled,
    side_by_side,
    vit_layer,
)
from ovenbird.models.towers.tower import Layout, Tile, Tower, fitted_size

MODEL_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
_DEEP_NAMES = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
_LEAST_PIXELS = 1 << 16
_MOST_PIXELS = 1 << 24
_USUAL_TOKENS = 4096  # as in llama.cpp: attention over the 16,384 that the model allows would take a CPU many minutes
ROPE_BASE = 10_000


class Qwen3Tower(Tower):
    """The vision encoder and patch merger of Qwen3-VL and Qwen3.5."""

    architectures: ClassVar[tuple[str, ...]] = ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    placeholder = "<|image_pad|>"
    usual_filter = "bicubic"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        self._read_limits(max_tokens, _LEAST_PIXELS, _MOST_PIXELS)
        self._grid = position_grid(model)
        rotate = self._rope()
        groups = any_groups(self.merge)
        deep = []

        def layer(block: Reader, x: Node) -> Node:
            x = vit_layer(block, x, rotate)
            name = f"deepstack.{block.layer}"
            if block.flag("is_deepstack_layers", False):
                merged = layer_norm(model, f"{name}.norm", side_by_side(x, groups))
                deep.append(perceptron(model, merged, f"{name}.fc1", f"{name}.fc2"))
            return x

        x = layer_norm(model, "post_ln", run_layers(model, embed_any(model, self._kernels()), layer))
        self.deep_layers = len(deep)
        return g.concat([perceptron(model, side_by_side(x, groups), "mm.0", "mm.2"), *deep], 1)

    def layout(self, size: Size) -> Layout:
        fitted = fitted_size(size, self.token_side, self._least_tokens, self._most_tokens)
        return ["<|vision_start|>", Tile.whole(fitted), "<|vision_end|>"]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        places = resampled(self._grid, _linear(rows, len(self._grid)), _linear(columns, len(self._grid)))
        return any_inputs(pixels, self.patch, self.merge, places) | {"coordinates": coordinates(rows, columns)}

    def _read_limits(self, max_tokens: int | None, least_pixels: int, most_pixels: int) -> None:
        model = self.model
        self.merge = self.count_merge("spatial_merge_size", 2)
        allowed = model.count("image_max_pixels", most_pixels, most=1 << 31) // self.token_side**2
        self._most_tokens = max(1, min(allowed, max_tokens or _USUAL_TOKENS))
        self._least_tokens = min(model.count("image_min_pixels", least_pixels) / self.token_side**2, self._most_tokens)
        self.max_patches = self._most_tokens * self.merge**2

    def _kernels(self) -> np.ndarray:
        """The model takes two frames of a video at a time, and a picture is the same frame twice."""
        shape = (self.model.width, 3, self.patch, self.patch)
        first, second = (self.model.tensor(f"patch_embd.weight{frame}", *shape).to_array() for frame in ("", ".1"))
        return first + second

    def _rope(self) -> Rotate:
        frequencies = base_frequencies(ROPE_BASE, read_heads(self.model).key_size // 2)
        return grid_rope(np.tile(frequencies, 2), (0, 1), interleaved=False)


TOWER = Qwen3Tower


def _linear(length: int, side: int) -> np.ndarray:
    """The weights of linear interpolation from `side` samples to `length`, whose ends stay where they are."""
    return np.maximum(1 - abs(np.arange(side) - np.linspace(0, side - 1, length)[:, None]), 0)


def convert(conversion: TowerConversion) -> None:
    vision = conversion.vision
    metadata = conversion.metadata
    conversion.check_rope_base(ROPE_BASE)
    conversion.convert_sizes(width=1152, inner=4304, layers=27, heads=16, patch=16)
    conversion.convert_pixels()
    deep_layers = vision.counts("deepstack_visual_indexes")
    deep_names = {
        f"deepstack_merger_list.{number}.{theirs}": f"v.deepstack.{layer}.{ours}"
        for number, layer in enumerate(deep_layers)
        for theirs, ours in _DEEP_NAMES.items()
    }
    conversion.rename(_NAMES | deep_names)
    convert_frames_and_limits(conversion, _LEAST_PIXELS, _MOST_PIXELS)
    metadata |= {
        "image_size": math.isqrt(vision.count("num_position_embeddings", 2304)) * metadata["patch_size"],
        "is_deepstack_layers": [layer in deep_layers for layer in range(metadata["block_count"])],
    }


def convert_frames_and_limits(conversion: TowerConversion, least_pixels: int, most_pixels: int) -> None:
    processor = conversion.processor
    metadata = conversion.metadata
    patch = metadata["patch_size"]
    frames = conversion.take("v.patch_embd.weight", metadata["embedding_length"], 3, 2, patch, patch)
    conversion.add("v.patch_embd.weight", frames[:, :, 0])
    conversion.add("v.patch_embd.weight.1", frames[:, :, 1])
    size = processor.section("size")
    metadata |= {
        "spatial_merge_size": conversion.vision.count("spatial_merge_size", 2),
        "image_min_pixels": processor.count("min_pixels", size.count("shortest_edge", least_pixels)),
        "image_max_pixels": processor.count(
            "max_pixels", size.count("longest_edge", most_pixels, most=1 << 31), most=1 << 31
        ),
    }
