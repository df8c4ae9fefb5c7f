"""The files and pictures in a conversation, as something that its model can read.

A client sends its whole conversation with every request. If an earlier attachment were an error, so would every later
request be. So only the newest user message is refused for one, and elsewhere a note tells the model what is missing.
"""

import base64
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from ovenbird import InputError
from ovenbird.base.cancellation import checkpoint
from ovenbird.formats.document import MAX_PDF_SECONDS, Document
from ovenbird.server.request import Json

MAX_FILE_CHARACTERS = 16_000_000  # in all the files of one request
MAX_SCAN_CHARACTERS = 128 << 20  # likewise, of their scanned pages as data: URLs
UNSEEN_PICTURE = "[A picture is left out here, because you cannot see pictures.]"
UNHEARD_CLIP = "[A sound clip is left out here, because you cannot hear sound.]"

_KEPT_CHARACTERS = 2 * MAX_FILE_CHARACTERS + MAX_SCAN_CHARACTERS
_LEAST_ENTRY = 1000  # characters, so that the number of entries is bounded too


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def audio_part(data: str) -> Json:
    return {"type": "input_audio", "input_audio": {"data": data}}


def file_part(data: str, name: str | None) -> Json:
    """A PDF or a text file, as base64 or a data: URL. `readable` puts its content in its place."""
    return {"type": "file", "data": data, "name": f"the file {name!r:.100}" if name else "the file"}


def readable(messages: Sequence[Json], *, can_see: bool, salt: str, can_hear: bool = False) -> list[Json]:
    """The messages with each file's content, and with a note for what cannot be read. This can take seconds."""
    newest = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    files = FileReader(salt, can_see=can_see)

    def readable_parts(part: Json, is_newest: bool) -> Sequence[Json]:
        if part["type"] == "image_url" and not can_see and not is_newest:
            return [text_part(UNSEEN_PICTURE)]
        if part["type"] == "input_audio" and not can_hear and not is_newest:
            return [text_part(UNHEARD_CLIP)]
        if part["type"] != "file":
            return [part]
        try:
            return files.parts_of(part)
        except InputError as error:
            if is_newest:
                raise
            return [text_part(f"[A file is left out here, because {error}.]")]

    result = list(messages)
    for index, message in reversed(list(enumerate(messages))):  # The request's limits go to the newest files first.
        if isinstance(message["content"], list):
            parts = [new for part in message["content"] for new in readable_parts(part, index == newest)]
            result[index] = message | {"content": parts}
    return result


class _Outcome(NamedTuple):
    """A file's content, or why it has none."""

    parts: Sequence[Json] = ()
    failure: str = ""

    @property
    def text_size(self) -> int:
        return sum(len(part["text"]) for part in self.parts if part["type"] == "text")

    @property
    def scan_size(self) -> int:
        return sum(len(part["image_url"]["url"]) for part in self.parts if part["type"] == "image_url")

    @property
    def kept_size(self) -> int:
        return self.text_size + self.scan_size + _LEAST_ENTRY


class _RecentFiles:
    """What came of the files that were read last, so that a PDF is parsed once and not on every turn."""

    def __init__(self) -> None:
        self._outcomes: OrderedDict[bytes, _Outcome] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> _Outcome | None:
        with self._lock:
            if key in self._outcomes:
                self._outcomes.move_to_end(key)
            return self._outcomes.get(key)

    def add(self, key: bytes, outcome: _Outcome) -> None:
        with self._lock:
            if key not in self._outcomes:
                self._outcomes[key] = outcome
                self._characters += outcome.kept_size
            while self._characters > _KEPT_CHARACTERS:
                _, oldest = self._outcomes.popitem(last=False)
                self._characters -= oldest.kept_size


_recent = _RecentFiles()


class FileReader:
    """The reader of one request's files, which share its limits."""

    def __init__(self, salt: str, *, can_see: bool) -> None:
        self._salt = salt  # or a quick answer would tell one client that another has sent the same file
        self._can_see = can_see
        self._deadline = time.thread_time() + MAX_PDF_SECONDS
        self._text_size = 0
        self._scan_size = 0

    def parts_of(self, part: Json) -> Sequence[Json]:
        checkpoint()
        digest = hashlib.sha256(ascii((self._salt, self._can_see, part["name"])).encode())
        digest.update(part["data"].encode())
        outcome = _recent.get(digest.digest())
        if outcome is None:
            if time.thread_time() > self._deadline:
                raise InputError(f"the files together take more than {MAX_PDF_SECONDS} s to read")
            outcome = _read(part["data"], part["name"], self._can_see)
            _recent.add(digest.digest(), outcome)
        if outcome.failure:
            raise InputError(outcome.failure)
        self._text_size += outcome.text_size
        if self._text_size > MAX_FILE_CHARACTERS:
            raise InputError(f"the files together are over the limit of {MAX_FILE_CHARACTERS:,} characters")
        self._scan_size += outcome.scan_size
        if outcome.scan_size and self._scan_size > MAX_SCAN_CHARACTERS:
            raise InputError(f"the scanned pages together are over the limit of {MAX_SCAN_CHARACTERS >> 20} MiB")
        return outcome.parts


def _read(encoded: str, name: str, can_see: bool) -> _Outcome:
    try:
        parts = Document.from_bytes(_decoded(encoded, name), name).parts(can_see=can_see) or [""]
    except InputError as error:
        return _Outcome(failure=str(error))
    return _Outcome([text_part(part) if isinstance(part, str) else image_part(part.url) for part in parts])


def _decoded(encoded: str, name: str) -> bytes:
    """A data: URL's media type is passed over, since clients often get it wrong."""
    content = encoded.rpartition(";base64,")[2] if encoded.startswith("data:") else encoded
    letters = "".join(content.split())
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise InputError(f"{name} is not in base64") from None
