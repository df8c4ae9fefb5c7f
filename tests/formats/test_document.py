import random
from contextlib import suppress

import pytest
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, TextStringObject

from ovenbird import InputError
from ovenbird.formats import document
from ovenbird.formats.document import Document
from tests.formats.pdfs import pdf, saved, writer_of


def text_of(data):
    [text] = Document.from_bytes(data, "it").parts(can_see=False)
    return text


def locked(password):
    writer = writer_of("Secret")
    writer.encrypt(password, "owner", algorithm="AES-256")
    return saved(writer)


def test_pages_come_under_their_numbers_and_a_scanned_one_is_named():
    sections = ["[Page 1]\nMud", "[Page 2 has no text: it is blank or a picture]", "[Page 3]\nfire"]
    assert text_of(pdf("Mud", None, "\xaere")) == "\n\n".join(sections)  # \xae is the font's ligature of f and i


def test_what_was_filled_into_a_form_is_part_of_the_text():
    writer = writer_of("Name:")
    field = {NameObject("/T"): TextStringObject("name"), NameObject("/V"): TextStringObject("Zoë")}
    fields = ArrayObject([writer._add_object(DictionaryObject(field))])
    writer.root_object[NameObject("/AcroForm")] = DictionaryObject({NameObject("/Fields"): fields})
    assert text_of(saved(writer)) == "[Page 1]\nName:\n\n[Form]\nname: Zoë"


def test_a_pdf_that_opens_without_a_password_is_read():
    assert text_of(locked("")) == "[Page 1]\nSecret"


def test_a_text_file_that_mentions_the_signature_is_text():
    assert text_of("A PDF opens with %PDF-\r\n".encode("utf-8-sig")) == "A PDF opens with %PDF-\n"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pdf(None, None), "probably a scan"),
        (lambda: locked("word"), "locked with a password"),
        (lambda: pdf("Mud")[:200], "damaged PDF"),
        (lambda: b"PK\3\4\xff", "not UTF-8"),
        (lambda: "Mud".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_file_without_readable_text_says_why(make, cause):
    with pytest.raises(InputError, match=cause):
        text_of(make())


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MAX_PDF_PAGES", 1, "2 pages"), ("MAX_PDF_CHARACTERS", 5, "5 characters"), ("MAX_PDF_SECONDS", -1, "s to read")],
)
def test_limits(monkeypatch, limit, value, cause):
    monkeypatch.setattr(document, limit, value)
    with pytest.raises(InputError, match=cause):
        text_of(pdf("Mud", "Clay"))


def test_a_damaged_pdf_gives_valid_text_or_an_input_error():
    whole = pdf("Mud", "Clay")
    chance = random.Random(0)
    for _ in range(100):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[chance.randrange(5, len(whole))] = chance.randrange(256)
        with suppress(InputError):
            assert text_of(bytes(damaged)).encode().startswith(b"[Page 1")
