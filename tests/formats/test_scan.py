"""Scanned pages as pictures, in the ways that scanners store them."""

import io

import numpy as np
import pytest
from PIL import Image
from pypdf import PdfReader, PdfWriter, Transformation
from pypdf.generic import BooleanObject, NameObject

from ovenbird import InputError
from ovenbird.formats import document
from ovenbird.formats.document import Document
from tests.formats.pdfs import pdf, saved, writer_of

WIDTH, HEIGHT = 64, 96


def sheet():
    """White, with a mark that shows every turn and reflection."""
    image = Image.new("L", (WIDTH, HEIGHT), 255)
    image.paste(0, (8, 8, 24, 56))
    return image


def page_of(image):
    image.save(file := io.BytesIO(), "PDF")
    return PdfWriter(clone_from=PdfReader(file)).pages[0]


def stream_of(page):
    return page["/Resources"]["/XObject"]["/image"]


def composed(*placed, rotation=0):
    """A PDF of one page, from pairs of another page and where it goes."""
    writer = PdfWriter()
    page = writer.add_blank_page(WIDTH, HEIGHT)
    for part, matrix in placed:
        page.merge_transformed_page(part, matrix)
    page.rotation = rotation
    return saved(writer)


def whole(mode):
    return composed((page_of(sheet().convert(mode)), Transformation()))


def sideways():
    return composed((page_of(sheet().rotate(-90, expand=True)), Transformation().rotate(90).translate(WIDTH, 0)))


def upside_down():
    return composed((page_of(sheet().rotate(180)), Transformation()), rotation=180)


def in_strips():
    strips = [(page_of(sheet().crop((0, top, WIDTH, top + 32))), HEIGHT - 32 - top) for top in (0, 32, 64)]
    return composed(*((strip, Transformation().translate(0, y)) for strip, y in strips))


def stencil_over_a_background():
    letters = page_of(sheet().convert("1"))
    stream_of(letters)[NameObject("/ImageMask")] = BooleanObject(True)
    background = page_of(Image.new("RGB", (WIDTH // 8, HEIGHT // 8), "white"))
    return composed((background, Transformation().scale(8)), (letters, Transformation()))


def ink_through_a_mask():
    ink = page_of(Image.new("RGB", (WIDTH, HEIGHT), "black"))
    mask = stream_of(page_of(sheet().convert("1"))).clone(ink.pdf)
    stream_of(ink)[NameObject("/Mask")] = mask.indirect_reference
    return composed((ink, Transformation()))


def parts_of(data, can_see=True):
    return Document.from_bytes(data, "it").parts(can_see=can_see)


def assert_is_the_sheet(picture, expected):
    assert picture.size == expected.size
    assert np.abs(np.asarray(picture.decode().convert("L"), int) - np.asarray(expected)).max() < 40


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK"])
def test_each_kind_of_colour(mode):
    heading, picture = parts_of(whole(mode))
    assert heading == "[Page 1]"
    assert_is_the_sheet(picture, sheet())


@pytest.mark.parametrize("make", [sideways, upside_down, in_strips, stencil_over_a_background, ink_through_a_mask])
def test_each_layout(make):
    assert_is_the_sheet(parts_of(make())[1], sheet())


def test_a_pages_rotation_is_clockwise():
    _, picture = parts_of(composed((page_of(sheet()), Transformation()), rotation=90))
    assert_is_the_sheet(picture, sheet().rotate(-90, expand=True))


def test_scanned_pages_keep_their_place_among_the_others():
    before, _, after = parts_of(pdf("Mud", None, "Clay"))
    assert (before, after) == ("[Page 1]\nMud\n\n[Page 2]", "[Page 3]\nClay")


def test_a_stamp_does_not_hide_that_a_page_is_a_scan():
    stamp = writer_of("Scanned today").pages[0]
    data = composed((page_of(sheet()), Transformation()), (stamp, Transformation().scale(0.3)))
    heading, picture = parts_of(data)
    assert heading == "[Page 1]\nScanned today"
    assert_is_the_sheet(picture, sheet())
    assert "is a picture, which is left out" in parts_of(data, can_see=False)[0]


def test_a_scan_that_cannot_be_drawn_says_why(monkeypatch):
    with pytest.raises(InputError, match="pictures cannot be decoded"):
        parts_of(pdf(None).replace(b"\xff\xd8\xff", b"???"))
    with pytest.raises(InputError, match="neither text nor pictures"):
        parts_of(pdf(""))
    monkeypatch.setattr(document, "MAX_SCANNED_PAGES", 1)
    with pytest.raises(InputError, match="2 scanned pages"):
        parts_of(pdf(None, None))
