"""Documents that a user hands to a model: PDFs and plain text files. A scanned page is a picture."""

import io
import logging
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import InputError, OvenbirdError

if TYPE_CHECKING:
    from pypdf import PageObject, PdfReader

    from ovenbird.formats.picture import Picture
    from ovenbird.formats.scan import Scan

MAX_PDF_PAGES = 2_000
MAX_SCANNED_PAGES = 100
MAX_PDF_CHARACTERS = 8_000_000
MAX_PDF_SECONDS = 120  # of the processor's time: a small file can describe any amount of drawing

Part: TypeAlias = "str | Picture"

_SIGNATURE = b"%PDF-"
_STAMP_CHARACTERS = 100  # Scanners and archives add a line of real text, such as a date.
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # such as "fi"

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # It reports each flaw that it gets over.


class _Page(NamedTuple):
    """A page's text, and its pictures if they are what it consists of."""

    text: str
    scan: "Scan | None"


@dataclass(frozen=True)
class Document:
    """A file's content: a PDF's `pages`, then `text`, which is a plain file or what was filled into a form.

    `name` is what errors call it.
    """

    name: str
    pages: tuple[_Page, ...] = ()
    text: str = ""

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Document":
        if data[:1024].lstrip().startswith(_SIGNATURE):
            return _read_pdf(data, name)
        try:
            text = plain_text(data, name)
        except InputError:
            text = None
        if text is None or "\0" in text:
            raise InputError(f"{name} is not UTF-8 text or a PDF; save it as one of those")
        return cls(name, text=text)

    @property
    def is_empty(self) -> bool:
        return not self.pages and not self.text

    def parts(self, *, can_see: bool) -> list[Part]:
        """What a model is given: each page under its number, and for one that sees, the scanned ones as pictures."""
        pictures = self._drawn_scans() if can_see else {}
        if self.pages and not pictures and not self._has_text:
            raise InputError(f"{self.name} has no text, so it is probably a scan; use a model that sees, or OCR")
        parts: list[Part] = []
        for number, page in enumerate(self.pages, 1):
            if number in pictures:
                parts += [f"[Page {number}]\n{page.text}".strip(), pictures[number]]
            elif not page.text:
                parts.append(f"[Page {number} has no text: it is blank or a picture]")
            else:
                note = "\n[The rest of this page is a picture, which is left out]" if page.scan else ""
                parts.append(f"[Page {number}]\n{page.text}{note}")
        return joined([*parts, self.text])

    @property
    def _has_text(self) -> bool:
        return bool(self.text) or any(page.text for page in self.pages)

    def _drawn_scans(self) -> dict[int, "Picture"]:
        """By page number. A picture that cannot be decoded is an error only if nothing else can be read."""
        scans = {number: page.scan for number, page in enumerate(self.pages, 1) if page.scan}
        if len(scans) > MAX_SCANNED_PAGES:
            sizes = f"{len(scans):,} scanned pages, and the limit is {MAX_SCANNED_PAGES}"
            raise InputError(f"{self.name} has {sizes}; split it")
        check_time = _time_limit(self.name)
        pictures = {}
        cause = "its pages have neither text nor pictures"
        for number, scan in scans.items():
            try:
                pictures[number] = scan.draw(check_time)
            except OvenbirdError:
                raise
            except Exception as error:  # as for a damaged file
                cause = f"its pictures cannot be decoded ({error!s:.200})"
        if self.pages and not pictures and not self._has_text:
            raise InputError(f"{self.name} cannot be read: {cause}; save its pages as PNG or JPEG")
        return pictures


def joined(parts: Iterable[Part]) -> list[Part]:
    """With neighbouring texts as one, and a blank line between them."""
    result: list[Part] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        neighbours = list(run)
        result += ["\n\n".join(map(str, neighbours))] if is_text else neighbours
    return result


def plain_text(data: bytes, name: str) -> str:
    """Without a byte-order mark, and with plain line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from error


def _read_pdf(data: bytes, name: str) -> Document:
    from pypdf import PdfReader

    check_time = _time_limit(name)
    with _explained(name):
        reader = PdfReader(io.BytesIO(data))
        if len(reader.pages) > MAX_PDF_PAGES:
            raise InputError(f"{name} has {len(reader.pages):,} pages, and the limit is {MAX_PDF_PAGES:,}; split it")
        pages = []
        characters = 0
        for page in reader.pages:
            pages.append(_read_page(page, check_time))
            characters += len(pages[-1].text)
            if characters > MAX_PDF_CHARACTERS:
                raise InputError(f"{name} is over the limit of {MAX_PDF_CHARACTERS:,} characters; split it")
        if not pages:
            raise InputError(f"{name} has no pages")
        return Document(name, tuple(pages), _form_text(reader))


def _read_page(page: "PageObject", check_time: Callable[..., None]) -> _Page:
    from ovenbird.formats.scan import Scan

    text = _cleaned(page.extract_text(visitor_operand_before=check_time)).strip()
    check_time()  # Inside a drawing that the page includes, pypdf catches our error and goes on.
    if len(text) > _STAMP_CHARACTERS:
        return _Page(text, None)
    scan = Scan(page, check_time)
    return _Page(text, scan if scan.coverage > (0.5 if text else 0) else None)


def _form_text(reader: "PdfReader") -> str:
    """What was typed or ticked is kept apart from the pages' own text."""
    fields = reader.get_fields() or {}
    values = {name: field.value for name, field in fields.items() if isinstance(field.value, str | list)}
    entries = [f"{name:.200}: {value!s:.10000}" for name, value in values.items() if value]
    return _cleaned("\n".join(["[Form]", *entries])) if entries else ""


def _cleaned(text: str) -> str:
    """A font's table may give the halves of a surrogate pair one by one, or only one of them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").translate(_LIGATURES)


def _time_limit(name: str) -> Callable[..., None]:
    deadline = time.thread_time() + MAX_PDF_SECONDS

    def check_time(*_: object) -> None:
        checkpoint()
        if time.thread_time() > deadline:
            raise InputError(f"{name} takes more than {MAX_PDF_SECONDS} s to read; split it")

    return check_time


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from pypdf.errors import FileNotDecryptedError, LimitReachedError

    try:
        yield
    except OvenbirdError:
        raise
    except FileNotDecryptedError as error:
        raise InputError(f"{name} is locked with a password; save a copy without one") from error
    except LimitReachedError as error:
        raise InputError(f"{name} is too large or intricate to read ({error!s:.200})") from error
    except Exception as error:  # A damaged file can fail anywhere in the parser, and as any type of error.
        raise InputError(f"{name} is a damaged PDF ({error!s:.200})") from error
