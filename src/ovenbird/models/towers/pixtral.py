"""Pixtral, the tower of Mistral 3: the picture at its own size up to a longest side, with a token after each row."""

import math
from functools import partial

import numpy as np

from ovenbird.formats.picture import Size
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.layers.attention import read_heads
from ovenbird.models.layers.basic import linear, rms_norm
from ovenbird.models.layers.rope import base_frequencies
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.towers.conversion import CLIP_STATISTICS, TowerConversion
from ovenbird.models.towers.layers import (
    any_groups,
    channel_by_channel,
    coordinates,
    embed_patches,
    grid_rope,
    patch_inputs,
    perceptron,
    vit_layer,
)
from ovenbird.models.towers.tower import MAX_SIDE, Layout, Tile, Tower, fitted_size

MODEL_TYPES = ("mistral3", "pixtral")
_NAMES = {
    "patch_conv": "v.patch_embd",
    "ln_pre": "v.pre_ln",
    "norm": "mm.input_norm",
    "patch_merger.merging_layer": "mm.patch_merger",
    "linear_1": "mm.1",
    "linear_2": "mm.2",
    "attention_norm": "ln1",
    "ffn_norm": "ln2",
    "attention.o_proj": "attn_out",
    **{f"attention.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_EPSILON = 1e-5
_ROPE_BASE = 10_000
_BREAK_TOKEN = 12  # [IMG_BREAK], in each of Mistral's vocabularies


class PixtralTower(Tower):
    """Pixtral's vision encoder and projector. In Mistral 3 it also merges patches."""

    architectures = ("llama", "mistral3")
    mark = "[IMG]"
    placeholder = "[IMG]"
    usual_filter = "bicubic"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        model.assume({"attention.layer_norm_rms_epsilon": _EPSILON})
        model.skip("token_embd.img_break")  # a copy of the language model's, for llama.cpp
        self.merge = self.count_merge("spatial_merge_size", 1)
        self._longest = model.count(model.spelling("preproc_image_size", "image_size"), most=MAX_SIDE)
        allowed = math.ceil(self._longest / self.token_side) ** 2
        self._most_tokens = min(allowed, max_tokens or allowed)
        self.max_patches = self._most_tokens * self.merge**2

        # The row and the column take RoPE's usual frequencies in turn.
        frequencies = base_frequencies(model.number("rope.freq_base", _ROPE_BASE), read_heads(model).key_size)
        frequencies = np.concatenate([frequencies[::2], frequencies[1::2]])
        rotate = grid_rope(frequencies, (0, 1), interleaved=model.flag("rope.interleaved", True))
        activation: UnaryFunction = "gelu_erf" if str(model.values.get("clip.use_gelu")) == "True" else "silu"
        x = embed_patches(model, model.tensor("patch_embd.weight", model.width, 3, self.patch, self.patch).to_array())
        x = rms_norm(model, "pre_ln", x)
        x = run_layers(model, x, partial(vit_layer, rotate=rotate, norm=rms_norm, activation=activation))
        if model.has("mm.input_norm.weight"):
            x = rms_norm(model, "mm.input_norm", x, model.number("projector.epsilon", _EPSILON))
        x = channel_by_channel(x, any_groups(self.merge))
        if model.has("mm.patch_merger.weight"):
            x = linear(model, "mm.patch_merger", x, model.width)
        return perceptron(model, x, "mm.1", "mm.2")

    def layout(self, size: Size) -> Layout:
        step = self.token_side
        shrink = max(1, max(size) / self._longest)
        columns, rows = (max(1, math.ceil(math.floor(side / shrink) / step)) for side in size)
        fitted = Size(columns * step, rows * step)
        if rows * columns > self._most_tokens:
            fitted = fitted_size(fitted, step, 1, self._most_tokens)
        layout: Layout = []
        for row in range(fitted.height // step):
            layout += [Tile((fitted,), fitted, row=row), "[IMG_BREAK]"]
        return [*layout[:-1], "[IMG_END]"]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        return patch_inputs(pixels, self.patch, self.merge) | {"coordinates": coordinates(rows, columns)}


TOWER = PixtralTower


def convert(conversion: TowerConversion) -> None:
    config = conversion.config
    vision = conversion.vision
    is_mistral3 = config.values["model_type"] == "mistral3"  # Pixtral 12B is a LLaVA
    config.choice("projector_hidden_act", ("gelu",), "gelu")
    if not is_mistral3:
        config.choice("model_type", ("llava",))
        config.choice("vision_feature_select_strategy", ("full",), "default")
    if config.values.get("vision_feature_layer", -1 if is_mistral3 else -2) != -1:
        raise config.unsupported("a vision_feature_layer other than the last")
    conversion.convert_sizes(("gelu", "silu"), width=1024, inner=4096, layers=24, heads=16, patch=16)
    conversion.convert_pixels(CLIP_STATISTICS)
    conversion.rename(_NAMES)
    conversion.interleave_pairs()
    conversion.add("v.token_embd.img_break", conversion.token_embedding(_BREAK_TOKEN))
    size = conversion.processor.section("size")
    size.refuse("height", "width")
    conversion.metadata |= {
        "attention.layer_norm_epsilon": _EPSILON,
        "preproc_image_size": size.count("longest_edge", 1024),
        "projector.epsilon": config.section("text_config").number("rms_norm_eps", _EPSILON),
        "rope.freq_base": vision.section("rope_parameters").number(
            "rope_theta", vision.number("rope_theta", _ROPE_BASE)
        ),
        "spatial_merge_size": config.count("spatial_merge_size", 2) if is_mistral3 else 1,
    }
