"""Documents that a user hands to a model, as text: PDFs and plain text files."""

import io
import logging
import time
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import InputError, OvenbirdError

if TYPE_CHECKING:
    from pypdf import PdfReader

MAX_PDF_PAGES = 2_000
MAX_PDF_CHARACTERS = 8_000_000
MAX_PDF_SECONDS = 120  # of the processor's time: a small file can describe any amount of drawing

_SIGNATURE = b"%PDF-"
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # such as "fi"

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # It reports each flaw that it gets over.


def document_text(data: bytes, name: str) -> str:
    """The text of a PDF or of a UTF-8 file. `name` is what errors call it."""
    is_pdf = data[:1024].lstrip().startswith(_SIGNATURE)
    return pdf_text(data, name) if is_pdf else plain_text(data, name)


def plain_text(data: bytes, name: str) -> str:
    """Without a byte-order mark, and with plain line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from error


def pdf_text(data: bytes, name: str) -> str:
    """Each page's text under its number, then whatever was filled into a form. Pictures are left out."""
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError, LimitReachedError

    deadline = time.thread_time() + MAX_PDF_SECONDS

    def check_time(*_: object) -> None:
        checkpoint()
        if time.thread_time() > deadline:
            raise InputError(f"{name} takes more than {MAX_PDF_SECONDS} s to read; split it")

    try:
        reader = PdfReader(io.BytesIO(data))
        pages = _page_texts(reader, name, check_time)
        form = _form_entries(reader)
    except OvenbirdError:
        raise
    except FileNotDecryptedError as error:
        raise InputError(f"{name} is locked with a password; save a copy without one") from error
    except LimitReachedError as error:
        raise InputError(f"{name} is too large or intricate to read ({error!s:.200})") from error
    except Exception as error:  # A damaged file can fail anywhere in the parser, and as any type of error.
        raise InputError(f"{name} is a damaged PDF ({error!s:.200})") from error

    if not any(pages) and not form:
        raise InputError(f"{name} has no text, so it is probably a scan; put it through OCR, or send it as pictures")
    sections = [_under_its_number(text, number) for number, text in enumerate(pages, 1)]
    if form:
        sections.append("\n".join(["[Form]", *form]))
    return _cleaned("\n\n".join(sections))


def _page_texts(reader: "PdfReader", name: str, check_time: Callable[..., None]) -> list[str]:
    if len(reader.pages) > MAX_PDF_PAGES:
        raise InputError(f"{name} has {len(reader.pages):,} pages, and the limit is {MAX_PDF_PAGES:,}; split it")
    texts = []
    characters = 0
    for page in reader.pages:
        text = page.extract_text(visitor_operand_before=check_time).strip()
        check_time()  # Inside a drawing that the page includes, pypdf catches our error and goes on.
        characters += len(text)
        if characters > MAX_PDF_CHARACTERS:
            raise InputError(f"{name} is over the limit of {MAX_PDF_CHARACTERS:,} characters; split it")
        texts.append(text)
    return texts


def _form_entries(reader: "PdfReader") -> list[str]:
    """What was typed or ticked is kept apart from the pages' own text."""
    fields = reader.get_fields() or {}
    values = {name: field.value for name, field in fields.items() if isinstance(field.value, str | list)}
    return [f"{name:.200}: {value!s:.10000}" for name, value in values.items() if value]


def _under_its_number(text: str, number: int) -> str:
    return f"[Page {number}]\n{text}" if text else f"[Page {number} has no text: it is blank or a picture]"


def _cleaned(text: str) -> str:
    """A font's table may give the halves of a surrogate pair one by one, or only one of them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").translate(_LIGATURES)
