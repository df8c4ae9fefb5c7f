"""What Pillow does for a PNG only by decoding all of it at once: finding its EXIF data, and reading its rows."""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL import Image, PngImagePlugin

from ovenbird.base.cancellation import checkpoint

_SIGNATURE_BYTES = 8
_HEAD = struct.Struct(">I4s")  # of a chunk: its length and its kind. A checksum follows its content
_DESCRIPTIONS = (b"IHDR", b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_INFLATED_AT_ONCE = 1 << 16


def exif_of(data: bytes) -> Image.Exif:
    """It may come after the pixels, so Pillow is shown a file that has none."""
    file = io.BytesIO()
    file.write(data[:_SIGNATURE_BYTES])
    for kind, content in _chunks(data):
        if kind in _DESCRIPTIONS:
            PngImagePlugin.putchunk(file, kind, bytes(content))
    PngImagePlugin.putchunk(file, b"IDAT")
    file.seek(0)
    return Image.Image.getexif(PngImagePlugin.PngImageFile(file))


def has_plain_rows(image: Image.Image) -> bool:
    """Whether it is a PNG whose rows come in order, and are stored as Pillow keeps them."""
    if not isinstance(image, PngImagePlugin.PngImageFile) or image.info.get("interlace"):
        return False
    return [(tile[1], tile[3]) for tile in image.tile] == [((0, 0, *image.size), image.mode)]


def strips(data: bytes, image: Image.Image, rows: int) -> Iterator[Image.Image]:
    """A file that `has_plain_rows`, so many rows at a time. `image` is the file as Pillow opened it.

    Each row is stored as its difference from the one above, so a strip is decoded together with the row before it.
    """
    above = Image.new(image.mode, (image.width, 1)).tobytes()
    row_bytes = 1 + len(above)  # the first names its filter, and 0 is none
    inflated = _inflated(data)
    stored = bytearray()
    for top in range(0, image.height, rows):
        height = min(rows, image.height - top)
        size = height * row_bytes
        while len(stored) < size:
            stored += next(inflated)
        deflated = zlib.compress(b"\0" + above + stored[:size], level=0)
        del stored[:size]
        decoded = Image.frombytes(image.mode, (image.width, 1 + height), deflated, "zip", image.mode)
        above = decoded.crop((0, height, image.width, 1 + height)).tobytes()
        strip = decoded.crop((0, 1, image.width, 1 + height))
        strip.info = image.info
        if image.mode == "P" and image.palette:
            strip.putpalette(image.palette)
        yield strip


def _inflated(data: bytes) -> Iterator[bytes]:
    """Raises where the pixels end, since nobody asks for more than there should be."""
    inflater = zlib.decompressobj()
    for kind, content in _chunks(data):
        if kind != b"IDAT":
            continue
        for start in range(0, len(content), _INFLATED_AT_ONCE):
            rest = bytes(content[start : start + _INFLATED_AT_ONCE])
            while piece := inflater.decompress(rest, _INFLATED_AT_ONCE):
                yield piece
                rest = inflater.unconsumed_tail
            if inflater.eof:
                break
    raise ValueError("it is cut short")


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    position = _SIGNATURE_BYTES
    while position + _HEAD.size <= len(data):
        checkpoint()
        length, kind = _HEAD.unpack_from(data, position)
        if kind == b"IEND":
            return
        position += _HEAD.size
        yield kind, memoryview(data)[position : position + length]
        position += length + 4
