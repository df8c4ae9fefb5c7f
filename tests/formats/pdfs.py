"""Small PDFs for tests."""

import io

from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def writer_of(*texts):
    """A page for each text. `None` is a scanned page."""
    font = _dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    writer = PdfWriter()
    for text in texts:
        if text is None:
            Image.new("L", (8, 8)).save(scan := io.BytesIO(), "PDF")
            writer.append(scan)
            continue
        content = DecodedStreamObject()
        content.set_data(f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET".encode("latin-1"))
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F1=font))
        page.replace_contents(content)
    return writer


def saved(writer):
    writer.write(file := io.BytesIO())
    return file.getvalue()


def pdf(*texts):
    return saved(writer_of(*texts))


def _dictionary(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})
