"""Writing a planned GGUF file, a few megabytes of weights at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from ovenbird.base.errors import OptionError
from ovenbird.base.files import atomic_path
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType, row_bytes
from ovenbird.models.convert.conversion import Planned

Progress = Callable[[int, int], None]

QUANTIZE_TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "f16", "bf16", "f32")

# llama.cpp needs these in float32, like every vector. They are small, and routers are sensitive.
_ALWAYS_F32 = ("norm.", "conv1d.", ".conv.", "ffn_gate_inp", "position_embd.", "token_types.", "cls.")
_VALUE_TYPES = {
    "bool": GGUFValueType.BOOL,
    "int": GGUFValueType.UINT32,
    "int32": GGUFValueType.INT32,
    "float": GGUFValueType.FLOAT32,
    "float32": GGUFValueType.FLOAT32,
    "str": GGUFValueType.STRING,
    "uint64": GGUFValueType.UINT64,
    "uint8": GGUFValueType.UINT8,
}


def chosen_type(quantize: str | None) -> TensorType | None:
    if quantize is None:
        return None
    if not isinstance(quantize, str) or quantize.lower() not in QUANTIZE_TYPES:
        raise OptionError(
            f"quantize must be one of {', '.join(QUANTIZE_TYPES)}, not {quantize!r}. K and IQ types such as Q4_K_M "
            "can be run but not made: convert without quantize, then use llama.cpp's llama-quantize"
        )
    return TensorType[quantize.upper()]


def write_planned(
    target: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Planned],
    quantize: TensorType | None,
    progress: Progress | None,
    float32: tuple[str, ...] = (),
) -> None:
    """`float32` has parts of the names of further matrices that are never quantised."""
    output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    kinds = {name: _stored_type(name, planned, quantize, name == output, float32) for name, planned in tensors.items()}
    sizes = {name: math.prod(t.shape[:-1]) * row_bytes(kinds[name], t.shape[-1]) for name, t in tensors.items()}
    overall = quantize or tensors[output if output in tensors else max(sizes, key=sizes.__getitem__)].type
    with atomic_path(target) as partial:
        with closing(gguf.GGUFWriter(partial, metadata["general.architecture"])) as writer:
            writer.add_file_type(
                gguf.LlamaFileType["ALL_F32" if overall == TensorType.F32 else f"MOSTLY_{overall.name}"]
            )
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            for key, value in metadata.items():
                if key != "general.architecture":
                    _add_value(writer, key, value)
            for name, planned in tensors.items():
                kind = gguf.GGMLQuantizationType(kinds[name])
                writer.add_tensor_info(name, planned.shape, np.dtype(np.float32), sizes[name], kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        done = 0
        total = sum(sizes.values())
        with partial.open("ab") as file:
            for name, planned in tensors.items():
                writer.write_padding(file, file.tell())
                for piece in planned.pieces():
                    done += file.write(_encoded(piece, kinds[name]).data)
                    if progress:
                        progress(done, total)
            writer.write_padding(file, file.tell())


def _stored_type(
    name: str, planned: Planned, quantize: TensorType | None, is_output: bool, float32: tuple[str, ...]
) -> TensorType:
    if len(planned.shape) == 1 or not name.endswith(".weight") or any(part in name for part in _ALWAYS_F32 + float32):
        return TensorType.F32
    block = BLOCK_SIZES[quantize or planned.type][0]
    if quantize is None or planned.shape[-1] % block:
        return planned.type
    return TensorType.Q8_0 if is_output and block > 1 else quantize  # errors there reach the logits undamped


def _encoded(piece: Tensor, kind: TensorType) -> np.ndarray:
    if kind == piece.type:
        return piece.data
    try:
        with np.errstate(over="raise", invalid="ignore"):
            return Tensor.from_array(piece.name, piece.to_array(), kind).data
    except FloatingPointError as error:
        raise OptionError(f"{piece.name} has values that {kind.name} cannot hold; leave quantize out") from error


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if not isinstance(value, list | tuple | np.ndarray):
        kind = GGUFValueType.INT32 if key == "general.sampling.top_k" else _VALUE_TYPES[type(value).__name__]
        writer.add_key_value(key, value, kind)
    elif len(value):  # the writer takes no empty array
        items = value.tolist() if isinstance(value, np.ndarray) else value
        writer.add_key_value(key, items, GGUFValueType.ARRAY, _VALUE_TYPES[type(value[0]).__name__])
