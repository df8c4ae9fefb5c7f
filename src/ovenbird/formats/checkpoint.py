"""Checkpoint folders as transformers saves them: JSON settings, and safetensors files that are mapped, not read."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.mapped import MappedFile
from ovenbird.formats.tensor import Tensor, TensorType

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 << 20

_FLOAT_TYPES = {"F32": TensorType.F32, "F16": TensorType.F16, "BF16": TensorType.BF16}
_INTEGER_TYPES = {"U8": TensorType.I8, "I64": TensorType.I64}
_BUFFER_TYPES = ("I64", "BOOL")  # position ids and masks, which older checkpoints saved beside their weights
_LENGTH_BYTES = 8


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's one value, which must be an object, or of another `kind`."""
    content = MappedFile(path).data
    if len(content) > MAX_JSON_BYTES:
        raise ModelError(f"{path} has {len(content):,} bytes, and the limit is {MAX_JSON_BYTES:,}")
    try:
        value = json.loads(content[:])
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); mend it or fetch it again") from error
    if not isinstance(value, kind):
        raise ModelError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}; fetch it again")
    return value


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


def read_checkpoint(folder: Path, integers: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """`integers` has the endings of the names of integer tensors that are wanted too."""
    names = weight_files(folder)
    if not (folder / names[0]).exists() and any(folder.glob("pytorch_model*.bin")):
        raise ModelError(f"{folder} has only pickled weights, which are unsafe to open; save them as safetensors")
    return {key: tensor for name in names for key, tensor in read_safetensors(folder / name, integers).items()}


def read_safetensors(path: Path, integers: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """The file's weights. The library checks the header; it cannot map bfloat16 for NumPy, so that part is ours."""
    from safetensors import SafetensorError, safe_open

    data = MappedFile(path).data
    try:
        with safe_open(path, "numpy") as checked:
            names = checked.keys()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or only partly downloaded ({error}); fetch it again") from error
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    header, content = json.loads(data[_LENGTH_BYTES:start]), np.frombuffer(data, np.uint8)[start:]
    tensors = {}
    for name in names:
        kind, shape, (first, last) = (header[name][field] for field in ("dtype", "shape", "data_offsets"))
        types = _INTEGER_TYPES if name.endswith(integers) else _FLOAT_TYPES
        if kind in types:
            tensors[name] = Tensor(name, types[kind], tuple(shape) or (1,), content[first:last])
        elif kind not in _BUFFER_TYPES and not name.endswith(".attn.bias"):
            raise ModelError(f"{path}: the type {kind} of {name} is not supported; use F32, F16 or BF16 weights")
    return tensors
