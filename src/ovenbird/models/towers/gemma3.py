"""Gemma 3: SigLIP on the picture stretched to a square, with each group of patches averaged."""

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.picture import Size
from ovenbird.graph import Node
from ovenbird.models.layers.basic import layer_norm, rms_norm
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.towers.conversion import SIGLIP_NAMES, TowerConversion
from ovenbird.models.towers.layers import averaged, embed_square, square_groups, square_inputs, vit_layer
from ovenbird.models.towers.tower import MAX_SIDE, Layout, Tile, Tower

MODEL_TYPES = ("gemma3",)
_NAMES = {"mm_input_projection_weight": "mm.input_projection.weight", "mm_soft_emb_norm": "mm.soft_emb_norm"}


class Gemma3Tower(Tower):
    """Gemma 3's vision encoder and projector."""

    architectures = ("gemma3",)
    mark = "<start_of_image>"
    placeholder = "<image_soft_token>"
    usual_filter = "bilinear"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        self._side = model.count("image_size", most=MAX_SIDE)
        self.merge = self.count_merge("projector.scale_factor", 4)
        self.max_patches = (self._side // self.patch) ** 2
        x = layer_norm(model, "post_ln", run_layers(model, embed_square(model, self._side, self.patch), vit_layer))
        x = averaged(x, square_groups(model, self._side // self.patch, self.merge))
        x = rms_norm(model, "mm.soft_emb_norm", x, model.number("attention.layer_norm_epsilon"))
        projection = model.tensor("mm.input_projection.weight", model.width, model.count("projection_dim"))
        return g.mul_mat(g.constant(projection.to_array().T, name=projection.name), x)

    def layout(self, size: Size) -> Layout:
        return ["\n\n<start_of_image>", Tile.whole(Size(self._side, self._side)), "<end_of_image>\n\n"]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return square_inputs(pixels)


TOWER = Gemma3Tower


def convert(conversion: TowerConversion) -> None:
    conversion.processor.refuse("do_pan_and_scan")
    conversion.convert_sizes(width=768, inner=3072, layers=12, heads=12, patch=16)
    conversion.convert_pixels()
    conversion.rename(SIGLIP_NAMES | _NAMES)
    conversion.add("mm.soft_emb_norm.weight", conversion.take("mm.soft_emb_norm.weight", -1) + 1)
    metadata = conversion.metadata
    tokens_across = int(conversion.config.count("mm_tokens_per_image", 256) ** 0.5)
    metadata["projector.scale_factor"] = metadata["image_size"] // metadata["patch_size"] // tokens_across
