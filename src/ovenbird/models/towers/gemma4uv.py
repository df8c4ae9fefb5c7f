"""Gemma 4 12B, which has no vision encoder: each token's square of pixels is projected straight into the model."""

import math

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Axis, Node
from ovenbird.models.layers.basic import layer_norm, linear, rms_norm
from ovenbird.models.towers.conversion import TowerConversion
from ovenbird.models.towers.gemma4v import USUAL_TOKENS, Gemma4Tower
from ovenbird.models.towers.layers import patch_inputs

MODEL_TYPES = ("gemma4_unified",)
_NAMES = {
    "patch_ln1": "v.patch_norm.1",
    "patch_dense": "v.patch_embd",
    "patch_ln2": "v.patch_norm.2",
    "pos_embedding": "v.position_embd.weight",
    "pos_norm": "v.patch_norm.3",
    "embedding_projection": "mm.input_projection",
    "multimodal_embedder.embedding_projection": "mm.input_projection",
}
_EPSILON = 1e-5  # PyTorch's default


class Gemma4UnifiedTower(Gemma4Tower):
    """The picture embedder of Gemma 4 12B. It sizes a picture as the other Gemma 4s do."""

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        # The file's patch size is that of the other Gemma 4s, which pool several patches into a token.
        self.patch = max(1, math.isqrt(model.tensor("patch_embd.weight", model.width, None).shape[1] // 3))
        self.merge = 1
        self._read_limits(max_tokens)
        x = layer_norm(model, "patch_norm.1", g.input("patches", (Axis.TOKENS, 3 * self.patch**2)), _EPSILON)
        x = layer_norm(model, "patch_norm.2", linear(model, "patch_embd", x, model.width), _EPSILON)
        x = layer_norm(model, "patch_norm.3", g.add(x, g.input("places", (Axis.TOKENS, model.width))), _EPSILON)
        x = rms_norm(model, None, x, model.number("attention.layer_norm_epsilon", 1e-6))
        return linear(model, "mm.input_projection", x, model.count("projection_dim"))

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        patches = patch_inputs(pixels, self.patch, 1)["patches"]
        return {"patches": patches, "places": self._places(pixels).reshape(len(patches), -1)}


TOWER = Gemma4UnifiedTower


def convert(conversion: TowerConversion) -> None:
    vision = conversion.vision
    width = vision.count("mm_embed_dim", 3840)
    patch = vision.count("patch_size", 16)
    pooling = vision.count("pooling_kernel_size", 3)
    conversion.metadata |= {
        "embedding_length": width,
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
        "image_size": 224,
        "patch_size": patch,
        "projector.scale_factor": pooling,
        "preproc_max_tokens": conversion.processor.count("max_soft_tokens", USUAL_TOKENS),
        **dict.fromkeys(("block_count", "feed_forward_length", "attention.head_count"), 0),
    }
    conversion.convert_pixels(normalizes=False)
    conversion.rename(_NAMES)
    conversion.add("v.position_embd.weight", conversion.take("v.position_embd.weight", -1, 2, width).swapaxes(0, 1))
    pixels = (patch * pooling) ** 2
    for name, rows in (("v.patch_embd.weight", (width,)), ("v.patch_norm.1.weight", ()), ("v.patch_norm.1.bias", ())):
        channels_first = conversion.take(name, *rows, pixels, 3).mT
        conversion.add(name, channels_first.reshape(*rows, -1))
