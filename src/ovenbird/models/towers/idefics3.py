"""SmolVLM and Idefics 3: SigLIP on square tiles of the picture, and then on an overview of all of it."""

import math

import numpy as np

from ovenbird.formats.picture import Size
from ovenbird.graph import Node
from ovenbird.models.layers.basic import layer_norm, linear
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.towers.conversion import SIGLIP_NAMES, TowerConversion
from ovenbird.models.towers.layers import embed_square, side_by_side, square_groups, square_inputs, vit_layer
from ovenbird.models.towers.tower import MAX_SIDE, Layout, Tile, Tower

MODEL_TYPES = ("idefics3", "smolvlm")
_USUAL_TILES_ACROSS = 4
_EDGE = "<fake_token_around_image>"


class Idefics3Tower(Tower):
    """The vision encoder and connector of SmolVLM and Idefics 3."""

    architectures = ("llama",)
    mark = "<image>"
    placeholder = "<image>"
    usual_filter = "lanczos"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        self._side = side = model.count("image_size", most=MAX_SIDE)
        self.merge = self.count_merge("projector.scale_factor", 2)
        self.max_patches = (side // self.patch) ** 2
        self._splits = model.flag("preproc_splits", True)
        self._longest = model.count("preproc_image_size", _USUAL_TILES_ACROSS * side, most=MAX_SIDE)
        x = layer_norm(model, "post_ln", run_layers(model, embed_square(model, side, self.patch), vit_layer))
        x = side_by_side(x, square_groups(model, side // self.patch, self.merge))
        if max_tokens:
            tiles = max(1, max_tokens // x.dim(0) - 1)  # beside the overview
            self._longest = min(self._longest, side * math.isqrt(tiles))
        return linear(model, "mm.model.fc", x, model.count("projection_dim"))

    def layout(self, size: Size) -> Layout:
        side = self._side
        square = Size(side, side)
        scaled = _with_longest_side(size, self._longest)
        canvas = _in_whole_tiles(scaled, side) if self._splits else square
        layout: Layout = []
        if canvas != square:
            for row in range(canvas.height // side):
                for column in range(canvas.width // side):
                    tile = Tile((scaled, canvas), square, column * side, row * side)
                    layout += [f"{_EDGE}<row_{row + 1}_col_{column + 1}>", tile]
                layout.append("\n")
            layout.append("\n")
        return [*layout, f"{_EDGE}<global-img>", Tile.whole(scaled, canvas, square), _EDGE]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return square_inputs(pixels)


TOWER = Idefics3Tower


def _with_longest_side(size: Size, longest: int) -> Size:
    shorter = _shorter_side(size, longest)
    return _oriented(size, longest, shorter + shorter % 2)


def _in_whole_tiles(size: Size, side: int) -> Size:
    longest = math.ceil(max(size) / side) * side
    return _oriented(size, longest, max(1, math.ceil(_shorter_side(size, longest) / side)) * side)


def _shorter_side(size: Size, longest: int) -> int:
    """It is rounded as in transformers, where a pixel more or less can mean a row of tiles."""
    ratio = size.width / size.height
    return int(longest / ratio if size.width >= size.height else longest * ratio)


def _oriented(like: Size, longest: int, shorter: int) -> Size:
    shorter = max(1, shorter)
    return Size(longest, shorter) if like.width >= like.height else Size(shorter, longest)


def convert(conversion: TowerConversion) -> None:
    processor = conversion.processor
    conversion.convert_sizes(width=1152, inner=3072, layers=12, heads=16, patch=32)
    conversion.convert_pixels()
    conversion.rename(SIGLIP_NAMES | {"modality_projection.proj": "mm.model.fc"})
    side = conversion.metadata["image_size"]
    if processor.section("max_image_size").count("longest_edge", side) != side:
        raise processor.unsupported("a max_image_size other than the tower's image_size")
    conversion.metadata |= {
        "projector.scale_factor": conversion.config.count("scale_factor", 2),
        "preproc_image_size": processor.section("size").count("longest_edge", _USUAL_TILES_ACROSS * side),
        "preproc_splits": processor.flag("do_image_splitting", True),
    }
