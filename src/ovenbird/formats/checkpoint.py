"""Checkpoint folders as transformers saves them: JSON settings, and weights in safetensors files."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError
from ovenbird.formats.grouped import from_bfloat16
from ovenbird.formats.open_file import FileRange, OpenFile
from ovenbird.formats.tensor import Tensor, TensorType

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 << 20
FLOAT_KINDS = ("F32", "F16", "BF16")

_FLOAT_TYPES = {kind: TensorType[kind] for kind in FLOAT_KINDS}
_INTEGER_TYPES = {"U8": TensorType.I8, "I64": TensorType.I64}
_BUFFER_TYPES = ("I64", "BOOL")  # position ids and masks, which older checkpoints saved beside their weights
_MASKS = (".attn.bias", ".attention.bias")
_ELEMENTS = {
    kind: np.dtype(f"<{code}")
    for kind, code in {
        "F32": "f4", "F16": "f2", "BF16": "u2", "F8_E4M3": "u1", "F8_E8M0": "u1",
        "I64": "i8", "I32": "i4", "U32": "u4", "I8": "i1", "U8": "u1",
    }.items()
}  # fmt: skip
_LENGTH_BYTES = 8
_MAX_AXES = 16


_open_weights: ContextVar[Callable[[Path, DiskCache | None], OpenFile]] = ContextVar("open_weights", default=OpenFile)


@contextmanager
def weights_opened_by(open_file: Callable[[Path], OpenFile]) -> Iterator[None]:
    """For a checkpoint whose safetensors files are not in its folder yet, but on a server."""
    token = _open_weights.set(lambda path, _: open_file(path))
    try:
        yield
    finally:
        _open_weights.reset(token)


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's one value, which must be an object, or of another `kind`."""
    file = OpenFile(path)
    if file.size > MAX_JSON_BYTES:
        raise ModelError(f"{path} has {file.size:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
    try:
        value = json.loads(file.whole.read())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); mend it or fetch it again") from error
    if not isinstance(value, kind):
        raise ModelError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}; fetch it again")
    return value


def is_drafter_checkpoint(folder: Path) -> bool:
    """Whether this is a Gemma 4 assistant or an EAGLE-3 drafter, which are no models by themselves."""
    try:
        config = read_json(folder / "config.json")
    except ModelError:
        return False
    return "draft_vocab_size" in config or config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def is_whisper_checkpoint(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "whisper"


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names):
        raise ModelError(f"{folder / INDEX}: weight_map must name files in the same folder; fetch it again")
    return sorted(set(names))


class Entry(NamedTuple):
    """A tensor as a safetensors file describes it. `kind` is the file's name for its type."""

    name: str
    kind: str
    shape: tuple[int, ...]
    stored: FileRange

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * _ELEMENTS[self.kind].itemsize

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return self.expect(_ELEMENTS, None, None).shape

    def expect(self, kinds: Collection[str], *shape: float | None) -> "Entry":
        """This entry, which must be of one of these kinds, and of any shape that is given. `None` is any length."""
        if self.kind not in kinds:
            raise self.unsupported(f"has the type {self.kind}")
        fits = len(shape) == len(self.shape) and all(n in (None, m) for n, m in zip(shape, self.shape, strict=True))
        if 0 in self.shape or (shape and not fits):
            raise self.damaged(f"has the shape {list(self.shape)}, which does not fit the tensors beside it")
        return self

    def read(self, rows: slice = slice(0, None)) -> np.ndarray:
        """The stored elements [rows, last axis]. Floats that NumPy lacks come as unsigned integers."""
        size = self.expect(_ELEMENTS).row_bytes
        stored = self.stored[rows.start * size : rows.stop and rows.stop * size]
        return stored.read_array().view(_ELEMENTS[self.kind]).reshape(-1, self.shape[-1])

    def floats(self, rows: slice = slice(0, None)) -> np.ndarray:
        """The values as float32. A byte is the exponent of a power of two, as microscaling formats have it."""
        stored = self.read(rows)
        if self.kind in ("U8", "F8_E8M0"):
            return np.ldexp(np.float32(1), stored.astype(np.int32) - 127)
        return from_bfloat16(stored) if self.kind == "BF16" else stored.astype(np.float32)

    def matrices(self) -> list["Entry"]:
        """Those of a stack."""
        count, *shape = self.expect(_ELEMENTS, None, None, None).shape
        size = len(self.stored) // count
        return [self._replace(shape=tuple(shape), stored=self.stored[n * size : (n + 1) * size]) for n in range(count)]

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.stored.file.path}: the tensor {self.name} {problem}; fetch the model again")

    def unsupported(self, trait: str) -> ModelError:
        advice = "docs/formats.md lists the ways of quantising that are"
        return ModelError(f"{self.stored.file.path}: the tensor {self.name} {trait}, which is not supported; {advice}")


class Entries(dict[str, Entry]):
    """A checkpoint's entries by name, from which a reader takes those that it understands."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def stems(self, ending: str) -> list[str]:
        """What comes before this ending, in the names that have it."""
        return [name.removesuffix(ending) for name in self if name.endswith(ending)]

    def take(self, name: str) -> Entry:
        if name not in self:
            raise ModelError(f"{self._folder}: the tensor {name} is missing; fetch the model again")
        return self.pop(name)


def read_checkpoint(folder: Path, integers: tuple[str, ...] = (), cache: DiskCache | None = None) -> dict[str, Tensor]:
    """`integers` has the endings of the names of integer tensors that are wanted too. `cache` keeps digests."""
    return as_tensors(read_entries(folder, cache), integers)


def read_safetensors(path: Path, integers: tuple[str, ...] = (), cache: DiskCache | None = None) -> dict[str, Tensor]:
    """The file's weights, of which none is read yet. The `safetensors` library would map the file."""
    return as_tensors(_read_header(_open_weights.get()(path, cache)), integers)


def read_entries(folder: Path, cache: DiskCache | None = None) -> Entries:
    names = weight_files(folder)
    if not (folder / names[0]).exists() and any(folder.glob("pytorch_model*.bin")):
        raise ModelError(f"{folder} has only pickled weights, which are unsafe to open; save them as safetensors")
    entries = Entries(folder)
    for name in names:
        entries.update(_read_header(_open_weights.get()(folder / name, cache)))
    return entries


def as_tensors(entries: Mapping[str, Entry], integers: tuple[str, ...] = ()) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in entries.items():
        types = _INTEGER_TYPES if name.endswith(integers) else _FLOAT_TYPES
        if entry.kind in types:
            tensors[name] = Tensor(name, types[entry.kind], entry.shape, entry.stored)
        elif entry.kind not in _BUFFER_TYPES and not name.endswith(_MASKS):
            advice = "use F32, F16 or BF16 weights, or a quantised checkpoint whose config.json says how it was made"
            raise ModelError(f"{entry.stored.file.path}: the type {entry.kind} of {name} is not supported; {advice}")
    return tensors


def _read_header(file: OpenFile) -> dict[str, Entry]:
    """A safetensors file is a length, a JSON object of that length, and then the tensors with no gaps."""
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    origin = _LENGTH_BYTES + length
    if length > MAX_JSON_BYTES or origin > file.size:
        raise _damaged(file.path, f"its header claims {length:,} bytes")
    try:
        header = json.loads(file.read(_LENGTH_BYTES, length))
    except (ValueError, RecursionError) as error:
        raise _damaged(file.path, f"its header is not JSON: {error}") from error
    if not isinstance(header, dict):
        raise _damaged(file.path, "its header is not a JSON object")
    header.pop("__metadata__", None)

    entries = {}
    for name, described in sorted(header.items()):
        match described:
            case {"dtype": str(kind), "shape": [*shape], "data_offsets": [first, last]} if (
                len(shape) <= _MAX_AXES and all(map(_is_size, [*shape, first, last])) and first <= last
            ):
                entries[name] = Entry(name, kind, tuple(shape) or (1,), FileRange(file, origin + first, origin + last))
            case _:
                raise _damaged(file.path, f"the entry {name!r:.200} of its header is malformed")
    end = origin
    for start, stop in sorted((entry.stored.start, entry.stored.stop) for entry in entries.values()):
        if start != end:
            raise _damaged(file.path, "its tensors overlap or leave a gap")
        end = stop
    if end != file.size:
        raise _damaged(file.path, f"it should have {end:,} bytes, and has {file.size:,}")
    for entry in entries.values():
        if entry.kind in _ELEMENTS and len(entry.stored) != math.prod(entry.shape[:-1]) * entry.row_bytes:
            raise _damaged(file.path, f"the {len(entry.stored):,} bytes of {entry.name} do not hold its shape")
    return entries


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged or only partly downloaded ({cause}); fetch it again")
