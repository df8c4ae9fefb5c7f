"""A bundle's vision encoder, driven as LiteRT-LM drives it.

    pixels from 0 to 1 -> encoder -> adapter, if any -> a row for each token, in place of its embedding

Gemma 4's encoder takes the picture in its own shape, as a list of patches with their places. Gemma 3's and 3n's take it
stretched to a fixed size, and their adapters end the rows with the end-of-image token's.
"""

import math
from typing import NamedTuple

import numpy as np

from ovenbird.base.errors import OptionError
from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.picture import Picture, Size
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.formats.bundle import Bundle
from ovenbird.litert.formats.tflite import Port
from ovenbird.litert.media.parts import Part, RunningParts, parts_of
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.vocabulary.vocabulary import Vocabulary

_PIXELS = "images"
_PLACES = "positions_xy"


class _Markup(NamedTuple):
    """What a family's templates may write for a picture, and the tokens and text around one."""

    marks: tuple[str, ...]
    start: str
    end: str = ""
    margin: str = ""


_MARKUP = {
    "gemma3": _Markup(("<start_of_image>", "<image_soft_token>"), "<start_of_image>", margin="\n\n"),
    "gemma4": _Markup(("<|image|>", "<start_of_image>"), "<|image>", "<image|>"),
}


class BundledVision:
    """The encoder of pictures for a bundle's decoder. Making one raises `ModelError` if its sections cannot be run."""

    SECTION = "tf_lite_vision_encoder"

    def __init__(self, bundle: Bundle, decoder: Decoder, vocabulary: Vocabulary, options: Options) -> None:
        encoders = parts_of(decoder, self.SECTION)
        given = bundle.text.media
        if given is None:
            raise encoders[0].model.unsupported("a family other than Gemma 3, 3n and 4")
        usual = _MARKUP[given.family]
        self.mark = next((mark for mark in usual.marks if mark in bundle.text.template), usual.marks[0])
        self._markup = usual._replace(start=given.image_start or usual.start)
        self._token = vocabulary.find(self.mark) or 0
        self._options = options

        self._takes_patches = _PLACES in encoders[0].inputs
        budget = self._budget(encoders, given.image_tokens) if self._takes_patches else 0
        self._encoder = next(part for part in encoders if part.rows >= budget)
        self._check_inputs()
        self._adapter = self._adapter_among(parts_of(decoder, "tf_lite_vision_adapter"))
        self._end = next(iter(parts_of(decoder, "tf_lite_end_of_vision")), None) if usual.end else None
        last = self._adapter or self._encoder
        for part in filter(None, (last, self._end)):
            part.check_feeds(decoder)

        self._tokens = budget or last.rows
        executor = decoder.graphs.executor
        self.two_way_tokens = self._tokens if executor.two_way_locally or executor.two_way_globally else 0

    def pieces(self, picture: Picture) -> list[str | MediaSpan]:
        markup = self._markup
        tokens = math.prod(self._grid(picture.size)) if self._takes_patches else self._tokens
        span = MediaSpan(picture.digest, 0, tokens, self._token, two_way=self.two_way_tokens > 0)
        end = MediaSpan(picture.digest, 1, 1, self._token) if self._end else markup.end
        return [markup.margin + markup.start, span, end, markup.margin]

    def compile(self, runner: ModelRunner) -> None:
        self._running = runner.adopt(RunningParts([self._encoder, self._adapter, self._end], self._options))

    def encode(self, picture: Picture, span: MediaSpan, salt: str | None) -> np.ndarray:
        if self._end and span.part:
            return self._running.run(self._end)[:1]
        self._fill(picture)
        rows = self._running.run(self._encoder)
        if self._adapter:
            [features] = self._running[self._adapter].inputs.values()
            features.reshape(rows.shape)[:] = rows
            rows = self._running.run(self._adapter)
        return rows[: span.length]

    def _budget(self, encoders: list[Part], stated: int) -> int:
        """The most tokens for a picture. There is a signature for each of several budgets."""
        most = encoders[-1].rows
        if (wanted := self._options.image_tokens or min(stated or most, most)) > most:
            path = encoders[-1].model.section.file.path
            raise OptionError(f"image_tokens must be at most {most} for {path}, not {wanted}", field="image_tokens")
        return wanted

    def _adapter_among(self, adapters: list[Part]) -> Part | None:
        encoder = self._encoder
        for adapter in adapters:
            taken = [math.prod(port.shape) for port in adapter.inputs.values()]
            if taken == [encoder.rows * encoder.width] and (adapter.rows == encoder.rows or not self._takes_patches):
                return adapter
        if adapters:
            raise adapters[0].unknown_inputs()
        return None

    def _check_inputs(self) -> None:
        inputs = self._encoder.inputs
        if self._takes_patches and _PIXELS in inputs and len(inputs[_PIXELS].shape) == 3:
            _, patches, values = inputs[_PIXELS].shape
            rows = self._encoder.rows
            self._patch = math.isqrt(values // 3)
            self._merge = math.isqrt(patches // rows)  # patches along each side of a token
            pixels = Port("float32", (1, rows * self._merge**2, 3 * self._patch**2))
            fits = inputs == {_PIXELS: pixels, _PLACES: Port("int32", (1, patches, 2))}
        else:
            kinds = [(dtype, len(shape), shape[0], shape[-1]) for dtype, shape in inputs.values()]
            fits = kinds == [("float32", 4, 1, 3)]
        if not fits:
            raise self._encoder.unknown_inputs()

    def _grid(self, size: Size) -> tuple[int, int]:
        """The columns and rows of tokens that keep the picture's shape and come nearest to the budget."""
        scale = math.sqrt(self._tokens / (size.width * size.height))
        columns, rows = (min(max(1, math.floor(side * scale + 1e-9)), self._tokens) for side in size)
        return columns, rows

    def _fill(self, picture: Picture) -> None:
        call = self._running[self._encoder]
        if not self._takes_patches:
            [pixels] = call.inputs.values()
            pixels[0] = _pixels(picture, Size(pixels.shape[2], pixels.shape[1]))
            return
        patch = self._patch
        columns, rows = (tokens * self._merge for tokens in self._grid(picture.size))
        pixels = _pixels(picture, Size(columns * patch, rows * patch))
        patches = pixels.reshape(rows, patch, columns, patch, 3).swapaxes(1, 2).reshape(rows * columns, -1)
        call.inputs[_PIXELS][:] = 0
        call.inputs[_PIXELS][0, : len(patches)] = patches
        call.inputs[_PLACES][:] = -1  # which marks padding
        call.inputs[_PLACES][0, : len(patches)] = [(column, row) for row in range(rows) for column in range(columns)]


def _pixels(picture: Picture, size: Size) -> np.ndarray:
    return np.asarray(picture.decode(size), np.float32) / 255
