"""Picture files as people have them."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from ovenbird import InputError
from ovenbird.base.memory import BUDGET
from ovenbird.formats import picture as limits
from ovenbird.formats import pixels
from ovenbird.formats.picture import Picture, Size
from tests.media.cases import COMMITTED, GREEDY, asking, blank_png, data_url, noise, png_chunk, saved, seeing_engine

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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA"])
def test_strips_give_the_pixels_that_pillow_gives_for_the_whole(mode, orientation, monkeypatch):
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 500)
    image = Image.merge("RGBA", [*Image.blend(COLOURS, noise(0, COLOURS.size), 0.1).split(), COLOURS.getchannel(0)])
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(image.convert(mode), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    picture = Picture.of(data)
    assert picture.decode().tobytes() == whole.tobytes()
    assert picture.decode(Size(40, 9)).tobytes() == whole.resize((40, 9)).tobytes()
    monkeypatch.setattr(pixels, "_LARGE_PIXELS", 0)
    assert picture.decode(Size(21, 40)).tobytes() == whole.resize((21, 40)).tobytes()


def test_a_pngs_orientation_is_found_after_its_pixels_and_without_decoding_them(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(COLOURS)
    data = data[:-12] + png_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")) + data[-12:]
    assert distance(data, COLOURS.rotate(-90, expand=True)) == 0
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert Picture.of(data).size == (48, 64)


MEASURE = """
import sys, threading, psutil
from ovenbird.formats import picture, pixels

samples = [psutil.Process().memory_info().rss]
def decode():
    huge = picture.Picture.of(sys.argv[1])
    huge.verify()
    print(huge.decode(picture.Size(512, 512)).getpixel((9, 9)))
(thread := threading.Thread(target=decode)).start()
while thread.is_alive():
    samples.append(psutil.Process().memory_info().rss)
    thread.join(0.005)
print((max(samples) - samples[0]) >> 20)
"""


def test_a_huge_png_is_never_in_memory_whole(tmp_path):
    (path := tmp_path / "huge.png").write_bytes(blank_png(5000))  # 95 MiB of pixels
    colour, mebibytes = subprocess.check_output([sys.executable, "-c", MEASURE, path], text=True).splitlines()
    assert colour == "(255, 255, 255)"
    assert int(mebibytes) < 40


def test_a_picture_that_must_be_decoded_whole_has_to_fit_in_the_budget(monkeypatch):
    picture = Picture.of(saved(noise(), "WEBP"))
    monkeypatch.setattr(pixels, "SPARE_BYTES", 1000)
    assert picture.decode().size == picture.size
    monkeypatch.setattr(BUDGET, "limit", 50_000)
    for decode in (picture.verify, picture.decode):
        with pytest.raises(InputError, match="memory budget"):
            decode()


def test_a_huge_jpeg_is_decoded_at_half_its_size(monkeypatch):
    photo = COLOURS.resize((640, 480))
    picture = Picture.of(saved(photo, "JPEG", quality=95))
    monkeypatch.setattr(pixels, "_HUGE_PIXELS", 1000)
    monkeypatch.setattr(pixels, "SPARE_BYTES", 640 * 480 * 2)
    monkeypatch.setattr(BUDGET, "limit", 1000)
    assert np.abs(np.asarray(picture.decode(Size(64, 48)), float) - COLOURS).mean() < 2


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
