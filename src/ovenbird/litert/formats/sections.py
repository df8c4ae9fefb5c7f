"""The named parts of a `.litertlm` or a `.task`."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import FileRange, OpenFile
from ovenbird.litert.formats.flat import UINT8, UINT64, Record, damaged, reading

LITERTLM_MAGIC = b"LITERTLM"
DECODER = "tf_lite_prefill_decode"

_PREAMBLE = struct.Struct("<8s3I4xQ")  # magic, version, where the header ends
_ZIP_ENTRY = struct.Struct("<4s22xHH")  # magic, the lengths of the name and of the extra field
_GRAPH = 3
_TEXT_ITEM = 9
# Sections other than graphs, named as a `.task` names its members.
_NAMES = {4: "tokenizer_model", 5: "llm_metadata", 6: "tokenizer_json", 7: "external_weights", 9: "executor_metadata"}
_MAX_SECTIONS = 256
_MAX_ITEMS = 64


@dataclass(frozen=True, eq=False)
class Section:
    """One part of a bundle, such as a graph or the tokenizer.

    `backends` lists those that a graph is restricted to, if any. Only a zip archive has a `checksum`.
    """

    file: OpenFile
    name: str
    start: int
    stop: int
    backends: str = ""
    checksum: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.stop <= self.file.size:
            extent = f"bytes {self.start:,} to {self.stop:,} of {self.file.size:,}"
            raise damaged(self.file.path, f"its section {self.name} should take {extent}")

    @property
    def data(self) -> FileRange:
        return self.file.whole[self.start : self.stop]

    def verified(self) -> FileRange:
        """`data`, after comparing its checksum."""
        for _ in self.pieces():
            pass
        return self.data

    def read(self) -> bytes:
        content = io.BytesIO()
        content.writelines(self.pieces())
        return content.getvalue()

    def pieces(self) -> Iterator[memoryview]:
        """The bytes, a few megabytes at a time. The checksum is compared after the last."""
        checksum = 0
        for piece in self.data.pieces():
            checksum = zlib.crc32(piece, checksum)
            yield piece
        if self.checksum not in (None, checksum):
            raise damaged(self.file.path, f"its section {self.name} does not match its checksum")


def litertlm_sections(file: OpenFile) -> list[Section]:
    with reading(file.path, "its header"):
        _, *version, header_end = _PREAMBLE.unpack(file.read(0, _PREAMBLE.size))
        if version[0] != 1:
            number = ".".join(map(str, version))
            raise ModelError(f"{file.path} has format version {number}, and only 1.x is known; upgrade Ovenbird")
        header = Record(file.whole[_PREAMBLE.size : header_end])
        return [_litertlm_section(file, record) for record in header.child(1).children(0, _MAX_SECTIONS)]


def _litertlm_section(file: OpenFile, record: Record) -> Section:
    texts = (item for item in record.children(0, _MAX_ITEMS) if item.number(1, UINT8) == _TEXT_ITEM)
    items = {item.text(0): item.child(2).text(0).lower() for item in texts}
    kind = record.number(3, UINT8)
    name = items.get("model_type", DECODER) if kind == _GRAPH else _NAMES.get(kind, f"type_{kind}")
    return Section(file, name, record.number(1, UINT64), record.number(2, UINT64), items.get("backend_constraint", ""))


def zip_sections(file: OpenFile) -> list[Section]:
    try:
        with zipfile.ZipFile(file.stream()) as archive:
            members = {member.filename.lower(): member for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error) as error:
        raise damaged(file.path, f"its zip directory cannot be read ({error})") from error
    if DECODER not in members:
        raise ModelError(
            f"{file.path} is a zip archive without {DECODER.upper()}, so it is no language model's .task; "
            "if a model was zipped into it, unpack that first"
        )
    return [_zip_section(file, name, member) for name, member in members.items()]


def _zip_section(file: OpenFile, name: str, member: zipfile.ZipInfo) -> Section:
    if member.compress_type != zipfile.ZIP_STORED:
        raise ModelError(
            f"{file.path}: the member {member.filename} is compressed ({member.file_size:,} bytes unpacked), "
            "so it cannot be read in place; unzip the file and pack it again with `zip -0`"
        )
    offset = member.header_offset
    entry = file.read(offset, _ZIP_ENTRY.size) if offset >= 0 else b""
    with reading(file.path, f"its member {member.filename}"):
        _, name_bytes, extra_bytes = _ZIP_ENTRY.unpack(entry)
    start = offset + _ZIP_ENTRY.size + name_bytes + extra_bytes
    return Section(file, name, start, start + member.file_size, checksum=member.CRC)
