"""A scanned page of a PDF as one picture.

A scanner may store its page sideways, in strips, or as a sharp mask of the letters over a coarse background. So the
page's pictures are drawn where its content puts them. Nothing else on the page is drawn.
"""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from PIL import Image, ImageOps
from pypdf import PageObject, Transformation
from pypdf.generic import ContentStream, DecodedStreamObject, StreamObject

from ovenbird.formats.picture import Picture

LONGEST_SIDE = 2048  # pixels: 175 to the inch on A4, which is more than models look at

_MAX_DEPTH = 8  # of drawings within drawings


class _Placed(NamedTuple):
    """A picture, and the matrix that takes the unit square to its place."""

    stream: StreamObject
    matrix: Transformation

    @property
    def box(self) -> tuple[float, float, float, float]:
        corners = [self.matrix.apply_on((x, y)) for x in (0.0, 1.0) for y in (0.0, 1.0)]
        xs, ys = zip(*corners, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def area(self) -> float:
        left, top, right, bottom = self.box
        return (right - left) * (bottom - top)

    @property
    def density(self) -> float:
        """Pixels to the point."""
        entries: Any = self.stream
        return math.sqrt(entries["/Width"] * entries["/Height"] / self.area)


class Scan:
    """The pictures on one page. They are decoded only by `draw`."""

    def __init__(self, page: PageObject, check_time: Callable[[], None]) -> None:
        self._page = page
        found = _pictures(page.get_contents(), page.get("/Resources"), Transformation(), check_time, depth=0)
        self._pictures = [picture for picture in found if picture.area]

    @property
    def coverage(self) -> float:
        """The pictures' area, as a share of the page's."""
        page = self._page.cropbox
        return sum(picture.area for picture in self._pictures) / (abs(page.width * page.height) or 1)

    def draw(self, check_time: Callable[[], None]) -> Picture:
        page = self._page.cropbox
        width, height = abs(page.width), abs(page.height)
        scale = min(LONGEST_SIDE / max(width, height), max(picture.density for picture in self._pictures))
        canvas = Image.new("RGB", (max(1, round(width * scale)), max(1, round(height * scale))), "white")
        # A PDF's y axis points up.
        to_canvas = Transformation().translate(-min(page.left, page.right), -max(page.top, page.bottom))
        to_canvas = to_canvas.scale(scale, -scale)
        for stream, matrix in self._pictures:
            check_time()
            _paint(canvas, _Placed(stream, matrix.transform(to_canvas)))
        canvas.rotate(-self._page.rotation, expand=True).save(file := io.BytesIO(), "JPEG", quality=85)
        return Picture.from_bytes(file.getvalue())


def _pictures(
    content: ContentStream | None, resources: Any, matrix: Transformation, check_time: Callable[[], None], depth: int
) -> Iterator[_Placed]:
    if content is None or depth > _MAX_DEPTH:
        return
    named = resources["/XObject"] if resources and "/XObject" in resources.get_object() else {}
    saved = []
    for operands, operator in content.operations:
        check_time()
        if operator == b"q":
            saved.append(matrix)
        elif operator == b"Q" and saved:
            matrix = saved.pop()
        elif operator == b"cm":
            matrix = _within(matrix, operands)
        elif operator == b"Do" and operands[0] in named:
            stream = named[operands[0]]
            if stream.get("/Subtype") == "/Image":
                yield _Placed(stream, matrix)
            elif stream.get("/Subtype") == "/Form":
                inner = _within(matrix, stream["/Matrix"]) if "/Matrix" in stream else matrix
                drawing = ContentStream(stream, content.pdf)
                yield from _pictures(drawing, stream.get("/Resources", resources), inner, check_time, depth + 1)


def _within(outer: Transformation, numbers: list[Any]) -> Transformation:
    a, b, c, d, e, f = map(float, numbers)
    return Transformation((a, b, c, d, e, f)).transform(outer)


def _paint(canvas: Image.Image, picture: _Placed) -> None:
    left, top, right, bottom = map(round, picture.box)
    size = (max(1, right - left), max(1, bottom - top))
    if max(size) > 4 * LONGEST_SIDE:
        raise ValueError("a picture is far larger than its page")

    def fitted(stream: Any, mode: str) -> Image.Image:
        upright = _turned(_decoded(stream).convert(mode), picture.matrix)
        return upright.resize(size, Image.Resampling.LANCZOS, reducing_gap=2)

    stream = picture.stream
    mask = stream["/Mask"] if "/Mask" in stream else None  # noqa: SIM401 (`get` does not follow a reference)
    if stream.get("/ImageMask") == True:  # noqa: E712 (pypdf's booleans are all truthy)
        canvas.paste("black", (left, top), ImageOps.invert(fitted(stream, "L")))
    elif isinstance(mask, StreamObject):
        canvas.paste(fitted(stream, "RGB"), (left, top), ImageOps.invert(fitted(mask, "L")))
    else:
        pixels = fitted(stream, "RGBA")
        canvas.paste(pixels, (left, top), pixels)


def _decoded(stream: Any) -> Image.Image:
    """pypdf applies a palette only to pixels that were deflated, and would leave others black."""
    filters = stream.get("/Filter")
    last_filter = filters[-1] if filters and isinstance(filters, list) else filters
    if last_filter in (None, "/ASCIIHexDecode", "/ASCII85Decode", "/LZWDecode"):
        plain = DecodedStreamObject()
        plain.update({key: value for key, value in stream.items() if key not in ("/Filter", "/DecodeParms")})
        plain.set_data(stream.get_data())
        stream = plain.flate_encode(level=0)
    return stream.decode_as_image()


def _turned(image: Image.Image, matrix: Transformation) -> Image.Image:
    """To the nearest right angle. A picture's first row is at the top of the unit square."""
    a, b, c, d, *_ = matrix.ctm
    across, down = a, -d
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        across, down = -c, b
    if across < 0:
        image = ImageOps.mirror(image)
    return ImageOps.flip(image) if down < 0 else image
