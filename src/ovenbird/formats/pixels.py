"""Decoding a picture in strips, so that its pixels take little more memory than the size that a model wants."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager

from PIL import Image
from PIL.Image import Transpose

from ovenbird.base.cancellation import Turns, checkpoint
from ovenbird.base.errors import InputError
from ovenbird.base.memory import BUDGET
from ovenbird.formats import png

SPARE_BYTES = 128 << 20  # One picture may take this much beside the models. The rest must fit in their budget.

_ORIENTATION = 0x0112
# For each value of that EXIF tag: what turns the picture upright, and the stored edge that becomes its top.
_UPRIGHT: dict[object, tuple[Transpose | None, str]] = {
    2: (Transpose.FLIP_LEFT_RIGHT, "top"),
    3: (Transpose.ROTATE_180, "bottom"),
    4: (Transpose.FLIP_TOP_BOTTOM, "bottom"),
    5: (Transpose.TRANSPOSE, "left"),
    6: (Transpose.ROTATE_270, "left"),
    7: (Transpose.TRANSVERSE, "right"),
    8: (Transpose.ROTATE_90, "right"),
}
_STRIP_PIXELS = 1 << 18
_RGB_BYTES = 4  # as Pillow keeps a pixel
_SMALL_PIXELS = 2_000_000
_LARGE_PIXELS = 13_000_000
_HUGE_PIXELS = 20_000_000
_small_pictures = Turns(4)
_large_pictures = Turns(1)


class Pixels:
    """A picture that Pillow has opened but not decoded, seen upright and as 8-bit RGB. `data` is its file, if any."""

    def __init__(self, image: Image.Image, data: bytes = b"") -> None:
        self._image = image
        self._data = data
        self._stored_pixels = image.width * image.height
        is_png = bool(data) and image.format == "PNG"
        exif = png.exif_of(data) if is_png else image.getexif()
        self._turn, self._top = _UPRIGHT.get(exif.get(_ORIENTATION, 1), (None, "top"))
        self._streams = is_png and self._turn is None and png.has_plain_rows(image)

    @property
    def size(self) -> tuple[int, int]:
        return self._turned(self._image.size)

    @property
    def media_type(self) -> str:
        return "image/jpeg" if self._image.format == "MPO" else f"image/{self._image.format}".lower()

    def verify(self) -> None:
        self._image.draft(None, (1, 1))  # a JPEG is then read whole, but decoded at an eighth of its size
        with self._room(0):
            if self._streams:
                deque(self._strips(), maxlen=0)
            else:
                self._image.load()

    def resized(self, size: tuple[int, int], filter: Image.Resampling) -> Image.Image:
        """As `Image.resize`, which is two passes. For a large picture, that along the rows goes strip by strip."""
        if self._data and self._stored_pixels > _HUGE_PIXELS:  # a JPEG can be decoded at half its size
            full_width, full_height = self._image.size
            least_width, least_height = self._turned(size)
            self._image.draft(None, (max(least_width, full_width // 2), max(least_height, full_height // 2)))
        width, height = self.size
        kept_width = min(size[0], width) if self._stored_pixels > _LARGE_PIXELS else width
        with self._room(kept_width * height * _RGB_BYTES):
            kept = Image.new("RGB", (kept_width, height))
            top = 0
            for strip in self._strips():
                kept.paste(_rgb(strip).resize((kept_width, strip.height), filter), (0, top))
                top += strip.height
            return kept if kept.size == size else kept.resize(size, filter)

    def _turned(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[1], size[0]) if self._top in ("left", "right") else size

    def _strips(self) -> Iterator[Image.Image]:
        rows = max(1, _STRIP_PIXELS // self.size[0])
        for strip in png.strips(self._data, self._image, rows) if self._streams else self._cut(rows):
            checkpoint()
            yield strip

    def _cut(self, rows: int) -> Iterator[Image.Image]:
        image = self._image
        height = self.size[1]
        for top in range(0, height, rows):
            count = min(rows, height - top)
            start = height - top - count if self._top in ("bottom", "right") else top
            stop = start + count
            is_row = self._top in ("top", "bottom")
            strip = image.crop((0, start, image.width, stop) if is_row else (start, 0, stop, image.height))
            yield strip if self._turn is None else strip.transpose(self._turn)

    @contextmanager
    def _room(self, result_bytes: int) -> Iterator[None]:
        """A turn at decoding, with the memory for it."""
        size = result_bytes + self._decoder_bytes()
        is_small = self._stored_pixels <= _SMALL_PIXELS and size <= SPARE_BYTES // 4
        with (_small_pictures if is_small else _large_pictures).taken():
            if size <= SPARE_BYTES:
                yield
                return
            if size - SPARE_BYTES <= BUDGET.room():
                with closing(BUDGET.open(size - SPARE_BYTES)):
                    if BUDGET.left >= 0:
                        yield
                        return
        problem = f"a picture needs {size >> 20:,} MiB to decode, and the memory budget does not have that"
        raise InputError(f"{problem}; shrink it, or save it as a plain PNG or JPEG")

    def _decoder_bytes(self) -> int:
        """About what it takes to decode the whole picture, where that cannot be done in strips."""
        image = self._image
        if self._streams or not self._data:
            return 0
        size = image.width * image.height * (1 if image.mode in ("1", "L", "P") else _RGB_BYTES)
        if image.format == "WEBP":  # besides, libwebp has two frames and a buffer, and Pillow makes a copy
            return 5 * size
        if image.info.get("progressive"):  # libjpeg keeps every coefficient, at whatever size it decodes
            return size + self._stored_pixels * 2 * len(image.getbands())
        return size


def _rgb(image: Image.Image) -> Image.Image:
    """What is transparent is seen against white, as on a page."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
