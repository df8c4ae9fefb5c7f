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

import numpy as np

from ovenbird.base.errors import InputError, OvenbirdError

if TYPE_CHECKING:
    from PIL.Image import Image

    from ovenbird.formats.pixels import Pixels

MAX_BYTES = 128 << 20
MAX_PIXELS = 80_000_000
MAX_SIDE = 250_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

_CHANNELS = (1, 3, 4)
_ADVICE = f"shrink it to {MAX_PIXELS // 1_000_000} megapixels or fewer"


class Size(NamedTuple):
    """The size of a picture, in pixels."""

    width: int
    height: int


@dataclass(frozen=True)
class Picture:
    """A picture file. `size` is that of the upright picture. The pixels are decoded only when they are needed."""

    data: bytes = field(repr=False, compare=False)
    digest: str
    media_type: str
    size: Size

    @classmethod
    def from_bytes(cls, data: bytes) -> "Picture":
        _check_bytes(len(data))
        with _opened(data) as pixels:
            size = Size(*pixels.size)
            media_type = pixels.media_type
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
        """From a path, a file's bytes, a PIL image or an array."""
        from PIL.Image import Image, Resampling

        from ovenbird.formats.pixels import Pixels

        if isinstance(source, str) and source.startswith("data:"):
            return cls.from_url(source)
        if isinstance(source, str | os.PathLike):
            return cls._from_path(Path(source).expanduser())
        if isinstance(source, bytes | bytearray | memoryview):
            return cls.from_bytes(bytes(source))
        if not isinstance(source, Image) and not hasattr(source, "__array__"):
            raise InputError(f"an image must be a path, bytes, a PIL image or an array, not {type(source).__name__}")
        with _explained():
            image = source if isinstance(source, Image) else _image_of(np.asarray(source))
            _check_pixels(*image.size)
            pixels = Pixels(image)
            pixels.resized(pixels.size, Resampling.NEAREST).save(file := io.BytesIO(), "PNG", compress_level=1)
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
        with _opened(self.data) as pixels:
            pixels.verify()

    def decode(self, size: Size | None = None, filter: str = "bicubic") -> "Image":
        """Upright RGB, resized to `size` with Pillow's filter of that name. Of an animation, the first frame."""
        from PIL.Image import Resampling

        with _opened(self.data) as pixels:
            return pixels.resized(size or self.size, Resampling[filter.upper()])


def _image_of(array: np.ndarray) -> "Image":
    """Grey, RGB or RGBA, with the channels last or, as torch has them, first."""
    from PIL import Image

    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        shapes = "[height, width] or [height, width, 1, 3 or 4 channels]"
        raise InputError(f"a picture's array must have the shape {shapes}, not {list(array.shape)}")
    _check_pixels(array.shape[1], array.shape[0])
    return Image.fromarray(_as_bytes(array))


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return (array >> 8).astype(np.uint8)
    if array.dtype.kind in "biuf" and array.min() >= 0:
        if array.dtype.kind in "bf" and array.max() <= 1:
            return np.rint(array * np.float32(255)).astype(np.uint8)
        if array.max() <= 255 and np.array_equal(array, np.rint(array)):
            return array.astype(np.uint8)
    raise InputError("a picture's array must hold whole numbers from 0 to 255, or fractions from 0 to 1")


@contextmanager
def _opened(data: bytes) -> Iterator["Pixels"]:
    from PIL import Image

    from ovenbird.formats.pixels import Pixels

    with _explained(), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        _check_pixels(*image.size)
        yield Pixels(image, data)


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except OvenbirdError:
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"a picture must be a file of one of these kinds: {', '.join(FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"a picture has too many pixels; {_ADVICE}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise InputError(f"a picture is damaged ({error})") from error


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"a picture of {size:,} bytes is over the limit of {MAX_BYTES:,}; save it smaller")


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"a picture of {width:,} by {height:,} has too many pixels; {_ADVICE}")
    if max(width, height) > MAX_SIDE:
        raise InputError(f"a picture of {width:,} by {height:,} has a side of over {MAX_SIDE:,}; crop it")
