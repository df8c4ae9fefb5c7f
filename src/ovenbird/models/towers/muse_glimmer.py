"""Muse Glimmer: the picture near its own size, through layers of which three in four see only a window."""

import math
from itertools import product

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.picture import Size
from ovenbird.graph import Node
from ovenbird.models.layers.attention import read_heads
from ovenbird.models.layers.basic import layer_norm, linear
from ovenbird.models.layers.rope import base_frequencies
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.reader import Reader
from ovenbird.models.towers.conversion import TowerConversion
from ovenbird.models.towers.layers import (
    any_groups,
    any_inputs,
    by_window,
    channel_by_channel,
    coordinates,
    embed_any,
    grid_rope,
    perceptron,
    position_grid,
    resampled,
    rows_of,
    vit_layer,
    window_bounds,
)
from ovenbird.models.towers.tower import Layout, Tile, Tower

MODEL_TYPES = ("muse_glimmer",)
_NAMES = {
    "patch_embedder.patch_embedding": "v.patch_embd",
    "patch_embedder.position_embedding_table": "v.position_embd",
    "ln_pre": "v.pre_ln",
    "ln_post": "v.post_ln",
    "vision_adapter.fc1": "mm.0",
    "vision_adapter.fc2": "mm.1",
    "vision_projection": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"attn.{part}_proj": f"attn_{part}" for part in "qkv"},
}
_USUAL_TOKENS = 4096
_ROPE_BASE = 10_000
_PERIOD = 4


class MuseGlimmerTower(Tower):
    """Muse Glimmer's vision encoder and adapter. The language model normalises its features, as it does embeddings."""

    architectures = ("muse-glimmer",)
    mark = "<|patch|>"
    placeholder = "<|patch|>"
    usual_filter = "lanczos"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        self.merge = self.count_merge("spatial_merge_size", 2)
        self._most_tokens = max_tokens or model.count("preproc_max_tokens", _USUAL_TOKENS)
        self.max_patches = self._most_tokens * self.merge**2
        self._grid = position_grid(model)
        frequencies = base_frequencies(_ROPE_BASE, read_heads(model).key_size // 2)
        rotate = grid_rope(np.tile(frequencies, 2), (1, 0), interleaved=True)
        bounds = window_bounds()

        def layer(block: Reader, x: Node) -> Node:
            sees_all = block.flag("is_global_layers", block.ends_period(_PERIOD) or block.layer == block.layers - 1)
            return vit_layer(block, x, rotate, activation="gelu_erf", bounds=None if sees_all else bounds)

        x = embed_any(model, model.tensor("patch_embd.weight", model.width, 3, self.patch, self.patch).to_array())
        x = layer_norm(model, "post_ln", run_layers(model, layer_norm(model, "pre_ln", x), layer))
        x = linear(model, "mm.0", channel_by_channel(x, any_groups(self.merge)), rows_of(model, "mm.0"))
        return perceptron(model, g.unary("gelu_erf", x), "mm.1", "mm.2")

    def layout(self, size: Size) -> Layout:
        rows, columns = _nearest_grid(size, self.token_side, self._most_tokens)
        return ["<|image_start|>", Tile.whole(Size(columns * self.token_side, rows * self.token_side)), "<|image_end|>"]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        side = len(self._grid)  # which is also a window's
        # It was trained with positions that are resampled to the transposed shape, and then dealt out in order.
        places = resampled(self._grid, _linear(columns, side), _linear(rows, side))
        inputs = any_inputs(pixels, self.patch, self.merge, places) | {"coordinates": coordinates(rows, columns)}
        return by_window(inputs, side) if "bounds" in self.graph.inputs else inputs


TOWER = MuseGlimmerTower


def _nearest_grid(size: Size, step: int, most_tokens: int) -> tuple[int, int]:
    """The rows and columns of tokens, each rounded up or down so that the shape changes least."""
    rows = size.height / step
    columns = size.width / step
    if rows * columns > most_tokens:
        ratio = columns / rows
        rows = (most_tokens / ratio) ** 0.5
        columns = rows * ratio
    # A square has two best grids. The order of a set decides between them, as it does in transformers.
    grids = set(product(*((math.floor(length), math.ceil(length)) for length in (rows, columns))))
    fitting = [grid for grid in grids if 0 < math.prod(grid) <= most_tokens]
    sliver = (min(max(1, round(rows)), most_tokens), min(max(1, round(columns)), most_tokens))
    best = min(fitting, key=lambda grid: abs(grid[0] / grid[1] - size.height / size.width), default=sliver)
    return best[0], best[1]


def _linear(length: int, side: int) -> np.ndarray:
    """The weights of linear interpolation from `side` cells to `length`, with zeros beyond the edges."""
    centres = (np.arange(length) + 0.5) * side / length - 0.5
    return np.maximum(1 - abs(np.arange(side) - centres[:, None]), 0)


def convert(conversion: TowerConversion) -> None:
    vision = conversion.vision
    metadata = conversion.metadata
    conversion.config.choice("projector_hidden_act", ("gelu",), "gelu")
    conversion.check_rope_base(_ROPE_BASE)
    side = vision.count("pos_emb_height", 32)
    if vision.count("pos_emb_width", 32) != side:
        raise vision.unsupported("a pos_emb_width other than pos_emb_height")
    conversion.convert_sizes(("gelu",), width=1536, inner=8960, layers=50, heads=16, patch=14)
    conversion.convert_pixels()
    conversion.rename(_NAMES)
    conversion.interleave_pairs()
    patch = metadata["patch_size"]
    frames = conversion.take("v.patch_embd.weight", metadata["embedding_length"], -1, 3, patch, patch)
    conversion.add("v.patch_embd.weight", frames.sum(axis=1))  # a picture is the same frame each time
    metadata |= {
        "attention.layer_norm_epsilon": vision.number("layer_norm_eps", 1e-5),
        "spatial_merge_size": vision.count("merge_size", 2),
        "preproc_max_tokens": conversion.processor.count("max_image_tokens", _USUAL_TOKENS),
    }
    if "layer_types" in vision:
        kinds = vision.entries("layer_types", metadata["block_count"])
        known = ("full_attention", "window_attention")
        metadata["is_global_layers"] = [kind.choice("", known) == "full_attention" for kind in kinds]
