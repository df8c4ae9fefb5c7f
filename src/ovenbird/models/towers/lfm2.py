"""LFM2-VL: SigLIP 2 on a small picture in its own shape, or on a large one as tiles and a thumbnail."""

import numpy as np

from ovenbird.formats.picture import Size
from ovenbird.graph import Node
from ovenbird.models.layers.basic import layer_norm
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.towers.conversion import SIGLIP_NAMES, TowerConversion
from ovenbird.models.towers.layers import (
    any_groups,
    any_inputs,
    embed_any,
    perceptron,
    position_grid,
    resampled,
    side_by_side,
    vit_layer,
)
from ovenbird.models.towers.tower import Layout, Tile, Tower, fitted_size

MODEL_TYPES = ("lfm2_vl",)
_NAMES = {"layer_norm": "mm.input_norm", "linear_1": "mm.1", "linear_2": "mm.2"}
_PROJECTOR_EPSILON = 1e-5
_MAX_TILES = 64


class Lfm2Tower(Tower):
    """LFM2-VL's vision encoder and projector."""

    architectures = ("lfm2",)
    mark = "<image>"
    placeholder = "<image>"
    usual_filter = "bilinear"

    def build(self, max_tokens: int | None) -> Node:
        model = self.model
        self.merge = self.count_merge("projector.scale_factor", 2)
        self._read_limits(max_tokens)
        self._grid = position_grid(model)
        x = embed_any(model, model.tensor("patch_embd.weight", model.width, 3, self.patch, self.patch).to_array())
        x = side_by_side(layer_norm(model, "post_ln", run_layers(model, x, vit_layer)), any_groups(self.merge))
        if model.has("mm.input_norm.weight"):
            x = layer_norm(model, "mm.input_norm", x, _PROJECTOR_EPSILON)
        return perceptron(model, x, "mm.1", "mm.2")

    def _read_limits(self, max_tokens: int | None) -> None:
        model = self.model
        self._tile_side = model.count("preproc_tile_size", 512, most=2048)
        if self._tile_side % self.token_side:
            raise model.damaged(f"clip.vision.preproc_tile_size must be a multiple of {self.token_side}")
        tile_tokens = (self._tile_side // self.token_side) ** 2
        self._most_tokens = model.count("preproc_max_tokens", 256)
        most_tiles = model.count("preproc_max_tiles", 10, most=_MAX_TILES)
        if max_tokens:
            self._most_tokens = min(self._most_tokens, max_tokens)
            most_tiles = min(most_tiles, (max_tokens - self._most_tokens) // tile_tokens)
        self._least_tokens = min(model.count("preproc_min_tokens", 64), self._most_tokens)
        self._tolerance = model.number("preproc_max_pixels_tolerance", 2)
        self._has_thumbnail = model.flag("preproc_thumbnail", True)
        counts = range(max(2, model.count("preproc_min_tiles", 2)), most_tiles + 1)
        self._grids = [(count // rows, rows) for count in counts for rows in range(1, count + 1) if count % rows == 0]
        self.max_patches = max(tile_tokens, self._most_tokens) * self.merge**2

    def layout(self, size: Size) -> Layout:
        whole = Tile.whole(fitted_size(size, self.token_side, self._least_tokens, self._most_tokens))
        if not (self._grids and self._is_large(size)):
            return ["<|image_start|>", whole, "<|image_end|>"]
        side = self._tile_side
        columns, rows = self._nearest_grid(size)
        layout: Layout = ["<|image_start|>"]
        for row in range(rows):
            for column in range(columns):
                tile = Tile((Size(columns * side, rows * side),), Size(side, side), column * side, row * side)
                layout += [f"<|img_row_{row + 1}_col_{column + 1}|>", tile]
        if self._has_thumbnail:
            layout += ["<|img_thumbnail|>", whole]
        return [*layout, "<|image_end|>"]

    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        rows, columns = (_triangle(length // self.patch, len(self._grid)) for length in pixels.shape[:2])
        return any_inputs(pixels, self.patch, self.merge, resampled(self._grid, rows, columns))

    def _is_large(self, size: Size) -> bool:
        step = self.token_side
        width, height = (max(self.patch, round(side / step) * step) for side in size)
        return width * height > self._most_tokens * step**2 * self._tolerance

    def _nearest_grid(self, size: Size) -> tuple[int, int]:
        """The columns and rows nearest in shape. Of equals, the most tiles that the picture would half fill."""
        misfits = {grid: abs(size.width / size.height - grid[0] / grid[1]) for grid in self._grids}
        first, *larger = (grid for grid, misfit in misfits.items() if misfit == min(misfits.values()))
        filled = [grid for grid in larger if 2 * size.width * size.height > grid[0] * grid[1] * self._tile_side**2]
        return (filled or [first])[-1]


TOWER = Lfm2Tower


def _triangle(length: int, side: int) -> np.ndarray:
    """The weights of bilinear resampling with antialiasing, from `side` samples to `length`."""
    scale = side / length
    centres = (np.arange(length) + 0.5) * scale - 0.5
    weights = np.maximum(1 - abs(np.arange(side) - centres[:, None]) / max(scale, 1), 0)
    return weights / weights.sum(1, keepdims=True)


def convert(conversion: TowerConversion) -> None:
    config = conversion.config
    processor = conversion.processor
    config.choice("projector_hidden_act", ("gelu",), "gelu")
    conversion.convert_sizes(width=768, inner=3072, layers=12, heads=12, patch=16)
    conversion.convert_pixels()
    conversion.rename(SIGLIP_NAMES | _NAMES)
    conversion.put_channels_first()
    splits = processor.flag("do_image_splitting", True)
    conversion.metadata |= {
        "projector.scale_factor": config.count("downsample_factor", 2),
        "preproc_min_tiles": processor.count("min_tiles", 2) if splits else 1,
        "preproc_max_tiles": processor.count("max_tiles", 10) if splits else 1,
        "preproc_tile_size": processor.count("tile_size", 512),
        "preproc_max_pixels_tolerance": processor.number("max_pixels_tolerance", 2),
        "preproc_min_tokens": processor.count("min_image_tokens", 64),
        "preproc_max_tokens": processor.count("max_image_tokens", 256),
        "preproc_thumbnail": processor.flag("use_thumbnail", True),
    }
