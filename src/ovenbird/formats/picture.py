"""Picture files as people have them, and the upright 8-bit RGB that a model sees."""

import base64
import binascii
import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ovenbird.base.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 128 << 20
MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

_ORIENTATION = 0x0112  # an EXIF tag, whose values 5 to 8 turn the picture on its side
_ADVICE = f"shrink it to {MAX_PIXELS // 1_000_000} megapixels or fewer"


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Picture:
    """A file's bytes. `size` is that of the upright picture. The pixels are decoded only when they are needed."""

    data: bytes = field(repr=False, compare=False)
    digest: str
    media_type: str
    size: Size

    @classmethod
    def from_bytes(cls, data: bytes) -> "Picture":
        _check_bytes(len(data))
        with _opened(data) as image:
            width, height = image.size
            on_its_side = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
            media_type = "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower()
        size = Size(height, width) if on_its_side else Size(width, height)
        return cls(data, hashlib.sha256(data).hexdigest(), media_type, size)

    @classmethod
    def from_url(cls, url: object) -> "Picture":
        """From a `data:` URL. Its media type is ignored, since clients often get that wrong."""
        header, comma, content = url.partition(",") if isinstance(url, str) else ("", "", "")
        if not (header.lower().startswith("data:") and header.lower().endswith(";base64") and comma):
            raise InputError("an image_url must be like data:image/png;base64,...; no path or address is read")
        _check_bytes(len(content) * 3 // 4)
        try:
            return cls.from_bytes(base64.b64decode("".join(content.split()) + "=="))
        except InputError:
            raise
        except (binascii.Error, ValueError) as error:
            raise InputError(f"a picture's data is not Base64 ({error})") from None

    @classmethod
    def of(cls, source: object) -> "Picture":
        """From a path, a file's bytes or a PIL image."""
        from PIL.Image import Image

        if isinstance(source, str) and source.startswith("data:"):
            return cls.from_url(source)
        if isinstance(source, str | os.PathLike):
            return cls._from_path(Path(source).expanduser())
        if isinstance(source, bytes | bytearray | memoryview):
            return cls.from_bytes(bytes(source))
        if not isinstance(source, Image):
            raise InputError(f"an image must be a path, bytes or a PIL image, not {type(source).__name__}")
        with _explained():
            _check_pixels(source)
            _upright_rgb(source).save(file := io.BytesIO(), "PNG", compress_level=1)
        return cls.from_bytes(file.getvalue())

    @classmethod
    def _from_path(cls, path: Path) -> "Picture":
        try:
            _check_bytes(path.stat().st_size)
            with path.open("rb") as file:
                return cls.from_bytes(file.read(MAX_BYTES + 1))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the picture {path!s:.200}: {getattr(error, 'strerror', error)}") from None

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def verify(self) -> None:
        """Raise now if the pixels are damaged, and not in a step that others share."""
        with _opened(self.data) as image:
            image.draft(None, (1, 1))  # a JPEG is then read whole, but decoded at an eighth of its size
            image.load()

    def decode(self) -> "Image":
        """Of an animation, the first frame."""
        with _opened(self.data) as image:
            return _upright_rgb(image)


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image

    with _explained(), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        _check_pixels(image)
        yield image


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"a picture must be a file of one of these kinds: {', '.join(FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"a picture has too many pixels; {_ADVICE}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise InputError(f"a picture is damaged ({error})") from error


def _upright_rgb(image: "Image") -> "Image":
    """What is transparent is seen against white, as on a page."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"a picture of {size:,} bytes is over the limit of {MAX_BYTES:,}; save it smaller")


def _check_pixels(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"a picture of {image.width:,} by {image.height:,} has too many pixels; {_ADVICE}")
