"""Checkpoint folders as transformers saves them: JSON settings, and weights in safetensors files."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import FileRange, OpenFile
from ovenbird.formats.tensor import Tensor, TensorType, row_bytes

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 << 20

_FLOAT_TYPES = {"F32": TensorType.F32, "F16": TensorType.F16, "BF16": TensorType.BF16}
_INTEGER_TYPES = {"U8": TensorType.I8, "I64": TensorType.I64}
_BUFFER_TYPES = ("I64", "BOOL")  # position ids and masks, which older checkpoints saved beside their weights
_LENGTH_BYTES = 8
_MAX_AXES = 16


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


def read_checkpoint(folder: Path, integers: tuple[str, ...] = (), cache: DiskCache | None = None) -> dict[str, Tensor]:
    """`integers` has the endings of the names of integer tensors that are wanted too. `cache` keeps digests."""
    names = weight_files(folder)
    if not (folder / names[0]).exists() and any(folder.glob("pytorch_model*.bin")):
        raise ModelError(f"{folder} has only pickled weights, which are unsafe to open; save them as safetensors")
    tensors: dict[str, Tensor] = {}
    for name in names:
        tensors |= read_safetensors(folder / name, integers, cache)
    return tensors


def read_safetensors(path: Path, integers: tuple[str, ...] = (), cache: DiskCache | None = None) -> dict[str, Tensor]:
    """The file's weights, of which none is read yet. The `safetensors` library would map the file."""
    file = OpenFile(path, cache)
    tensors = {}
    for name, (kind, shape, stored) in _read_header(file).items():
        types = _INTEGER_TYPES if name.endswith(integers) else _FLOAT_TYPES
        if kind in types:
            if len(stored) != math.prod(shape[:-1]) * row_bytes(types[kind], shape[-1]):
                raise _damaged(path, f"the {len(stored):,} bytes of {name} do not hold its shape")
            tensors[name] = Tensor(name, types[kind], shape, stored)
        elif kind not in _BUFFER_TYPES and not name.endswith(".attn.bias"):
            raise ModelError(f"{path}: the type {kind} of {name} is not supported; use F32, F16 or BF16 weights")
    return tensors


class _Entry(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    stored: FileRange


def _read_header(file: OpenFile) -> dict[str, _Entry]:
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
                entries[name] = _Entry(kind, tuple(shape) or (1,), FileRange(file, origin + first, origin + last))
            case _:
                raise _damaged(file.path, f"the entry {name!r:.200} of its header is malformed")
    end = origin
    for start, stop in sorted((entry.stored.start, entry.stored.stop) for entry in entries.values()):
        if start != end:
            raise _damaged(file.path, "its tensors overlap or leave a gap")
        end = stop
    if end != file.size:
        raise _damaged(file.path, f"it should have {end:,} bytes, and has {file.size:,}")
    return entries


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged or only partly downloaded ({cause}); fetch it again")
