"""Picture files as people have them."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from ovenbird import InputError
from ovenbird.formats import picture as limits
from ovenbird.formats.picture import Picture
from tests.media.cases import COMMITTED, GREEDY, asking, data_url, noise, saved, seeing_engine

RAMP = np.linspace(0, 255, 64).astype(np.uint8)
COLOURS = Image.fromarray(np.stack(np.broadcast_arrays(RAMP[None], RAMP[:48, None], 128), -1).astype(np.uint8))


def distance(data, expected):
    decoded = Picture.of(data).decode()
    assert (decoded.mode, decoded.size) == ("RGB", expected.size)
    return np.abs(np.asarray(decoded, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGB"), ("PNG", "P"), ("PNG", "L"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("GIF", "P")],
)
def test_formats_and_colour_modes(format, mode):
    image = COLOURS.convert(mode)
    assert distance(saved(image, format, quality=95), image) < 2


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = np.tile(RAMP, (8, 1))
    assert distance(saved(Image.fromarray(grey.astype(np.uint16) * 257)), Image.fromarray(grey)) == 0


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA"), ("GIF", "RGBA")])
def test_what_is_transparent_is_white(format, mode):
    assert distance(saved(Image.new(mode, (9, 5)), format), Image.new("RGB", (9, 5), "white")) == 0


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(COLOURS.rotate(90, expand=True), "JPEG", exif=exif, quality=95)
    assert Picture.of(data).size == COLOURS.size
    assert distance(data, COLOURS) < 2


def test_a_path_bytes_an_image_and_a_url_show_the_same(tmp_path):
    data = saved(COLOURS)
    (tmp_path / "a photo.jpg").write_bytes(data)
    for source in (tmp_path / "a photo.jpg", str(tmp_path / "a photo.jpg"), data, COLOURS, data_url(data)):
        assert distance(source, COLOURS) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_bomb_is_refused_from_its_header(side):
    data = saved(Image.new("1", (8, 8)))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(InputError, match="too many pixels"):
        Picture.of(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_too_many_bytes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        Picture.of(saved(noise()))


@pytest.mark.parametrize("url", ["/etc/hostname", "file:///a.png", "http://127.0.0.1/a.png", "data:,x", None])
def test_a_url_is_only_ever_data(url):
    with pytest.raises(InputError, match="no path or address is read"):
        Picture.from_url(url)


def test_a_bad_picture_leaves_the_session_as_it_was():
    with seeing_engine() as engine:
        session = engine.session()
        for bad, problem in ((saved(noise())[:5000], "damaged"), (b"<svg/>", "PNG, JPEG"), (7, "path, bytes")):
            with pytest.raises(InputError, match=problem):
                session.add_messages(asking(bad))
        assert (session.messages, session.tokens) == ([], [])


@pytest.mark.parametrize("kind", COMMITTED)
def test_slivers_and_a_large_photo(kind):
    with seeing_engine(kind, image_tokens=128) as engine:
        for size in ((1, 1), (1, 3000), (3000, 1), (8160, 6120)):
            reply = engine.chat(asking(saved(Image.new("L", size, 90), "JPEG")), **GREEDY)
            assert np.isfinite([entry.logprob for entry in reply.logprobs]).all()
