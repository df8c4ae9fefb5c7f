"""Gemma 4: the picture in its own shape, scaled to a budget of tokens, through layers like those of Gemma's text."""

import math

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.picture import Size
from ovenbird.graph import Axis, Node
from ovenbird.models.layers.attention import read_heads
from ovenbird.models.layers.basic import flatten, gated, heads, rms_norm, scaled, split
from ovenbird.models.layers.rope import base_frequencies
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.reader import Reader
from ovenbird.models.towers.conversion import TowerConversion
from ovenbird.models.towers.layers import (
    any_groups,
    any_inputs,
    averaged,
    clamped_linear,
    coordinates,
    embed_any,
    rows_of,
)
from ovenbird.models.towers.tower import Layout, Tile, Tower

MODEL_TYPES = ("gemma4",)
_NAMES = {
    "patch_embedder.input_proj": "v.patch_embd",
    "patch_embedder.position_embedding_table": "v.position_embd.weight",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    "embedding_projection": "mm.input_projection",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_out",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
USUAL_TOKENS = 280
_ROPE_BASE = 100


class Gemma4Tower(Tower):
    """Gemma 4's vision encoder and projector."""

    architectures = ("gemma4",)
    mark = "<|image|>"
    placeholder = "<|image|>"
    usual_filter = "bicubic"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        model.assume({"attention.layer_norm_rms_epsilon": model.number("attention.layer_norm_epsilon", 1e-6)})
        self.merge = self.count_merge("projector.scale_factor", 3)
        self._read_limits(max_tokens)
        self._coordinates = g.input("coordinates", (Axis.TOKENS, 2), "int32")

        x = embed_any(model, model.tensor("patch_embd.weight", model.width, 3, self.patch, self.patch).to_array())
        x = scaled(averaged(run_layers(model, x, self._layer), any_groups(self.merge)), model.width**0.5)
        if model.has("std_bias"):
            x = g.mul(g.sub(x, model.weight("std_bias", model.width)), model.weight("std_scale", model.width))
        return clamped_linear(model, "mm.input_projection", rms_norm(model, None, x), model.count("projection_dim"))

    def layout(self, size: Size) -> Layout:
        step = self.token_side
        scale = math.sqrt(self._most_tokens * step**2 / (size.width * size.height))
        longest = min(self._most_tokens, self._positions.shape[1] // self.merge)
        columns, rows = (min(max(1, math.floor(side * scale / step)), longest) for side in size)
        return ["<|image>", Tile.whole(Size(columns * step, rows * step)), "<image|>"]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        inputs = any_inputs(2 * pixels - 1, self.patch, self.merge, self._places(pixels))
        return inputs | {"coordinates": coordinates(rows, columns)}

    def _read_limits(self, max_tokens: int | None) -> None:
        model = self.model
        self._most_tokens = max_tokens or model.count("preproc_max_tokens", USUAL_TOKENS)
        self.max_patches = self._most_tokens * self.merge**2
        self._positions = model.tensor("position_embd.weight", 2, None, model.width)  # of columns, then of rows
        if self._positions.shape[1] < self.merge:
            raise model.damaged(f"the tensor {self._positions.name} has too few positions")

    def _places(self, pixels: np.ndarray) -> np.ndarray:
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        of_columns, of_rows = self._positions.to_array()
        return of_rows[:rows, None] + of_columns[:columns]

    def _layer(self, block: Reader, x: Node) -> Node:
        x = g.add(x, rms_norm(block, "attn_post_norm", self._attention(block, rms_norm(block, "ln1", x))))
        x = g.add(x, rms_norm(block, "ffn_post_norm", _mlp(block, rms_norm(block, "ln2", x))))
        return g.mul(x, block.weight("out_scale.weight", 1)) if block.has("out_scale.weight") else x

    def _attention(self, block: Reader, x: Node) -> Node:
        size = read_heads(block).key_size
        q, k, v = (
            heads(clamped_linear(block, name, x, rows_of(block, name)), size) for name in ("attn_q", "attn_k", "attn_v")
        )
        q = self._rotate(rms_norm(block, "attn_q_norm", q))
        k = self._rotate(rms_norm(block, "attn_k_norm", k))
        mixed = g.attention(q, k, rms_norm(block, None, v), scale=1)
        return clamped_linear(block, "attn_out", flatten(mixed), block.width)

    def _rotate(self, x: Node) -> Node:
        """The first half of each head turns with the column, and the second half with the row."""
        half = x.dim(-1) // 2
        frequencies = base_frequencies(_ROPE_BASE, half)
        turned = [
            g.rope(part, self._coordinates, frequencies, interleaved=False, axes=[axis] * len(frequencies))
            for part, axis in zip(split(x, half, half), (1, 0), strict=True)
        ]
        return g.concat(turned, -1)


TOWER = Gemma4Tower


def _mlp(block: Reader, x: Node) -> Node:
    size = rows_of(block, "ffn_up")
    inner = gated("gelu", clamped_linear(block, "ffn_gate", x, size), clamped_linear(block, "ffn_up", x, size))
    return clamped_linear(block, "ffn_down", inner, block.width)


def convert(conversion: TowerConversion) -> None:
    vision = conversion.vision
    metadata = conversion.metadata
    conversion.check_rope_base(_ROPE_BASE)
    conversion.convert_sizes(width=768, inner=3072, layers=16, heads=12, patch=16)
    conversion.convert_pixels(normalizes=False)
    conversion.rename(_NAMES)
    conversion.put_channels_first()
    metadata |= {
        "attention.key_length": vision.count("head_dim", 64),
        "projector.scale_factor": vision.count("pooling_kernel_size", 3),
        "preproc_max_tokens": conversion.processor.count("max_soft_tokens", USUAL_TOKENS),
    }
