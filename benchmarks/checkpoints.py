"""Quantised checkpoints in the layouts of their libraries, made by rounding to the nearest level.

A *packer* takes a matrix [out, in]. It returns the tensors that stand for it, by the ending that replaces ".weight",
and the values that they mean. Nothing here uses Ovenbird's readers, so tests can hold those to it.
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray


class Stored(NamedTuple):
    """A tensor with the name that safetensors has for its type."""

    kind: str
    array: ndarray


Packed = tuple[dict[str, Stored], ndarray]


class Format(NamedTuple):
    """`settings` go into config.json. Most formats leave the embeddings and the output matrix alone."""

    settings: dict[str, object]
    pack: Callable[[ndarray], Packed]
    packs_embeddings: bool = False


_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E4M3 = np.array([code / 512 if code < 8 else (1 + code % 8 / 8) * 2 ** (code // 8 - 7) for code in range(127)], "f4")


def floats(values: ndarray, kind: str) -> tuple[Stored, ndarray]:
    """The values as F32, F16 or BF16, and what is left of them."""
    values = np.asarray(values, np.float32)
    if kind == "BF16":
        bits = values.view(np.uint32) >> 16
        return Stored(kind, np.asarray(bits, np.uint16)), np.asarray(bits << 16).view(np.float32)
    stored = values.astype(np.float16 if kind == "F16" else np.float32)
    return Stored(kind, stored), stored.astype(np.float32)


def write_safetensors(path: Path, tensors: Mapping[str, Stored]) -> None:
    header = {}
    end = 0
    for name, (kind, array) in tensors.items():
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for _, array in tensors.values())


def gptq(bits: int, group: int, *, desc_act: bool = False, sym: bool = True, version: str = "gptq") -> Format:
    def pack(weights: ndarray) -> Packed:
        owners = _owners(weights, group, desc_act)
        codes, scales, zeros, values = _round(weights, bits, owners, sym, "F16")
        stored_zeros = (zeros - (version == "gptq")) % 2**bits
        return {
            ".qweight": Stored("I32", _words(codes, bits).T),
            ".qzeros": Stored("I32", _words(stored_zeros.T, bits)),
            ".scales": Stored("F16", scales.array.T),
            ".g_idx": Stored("I32", owners.astype(np.int32)),
        }, values

    settings = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym, "checkpoint_format": version}
    return Format({"quantization_config": {"quant_method": "gptq", **settings}}, pack)


def awq(group: int) -> Format:
    def words(codes: ndarray) -> Stored:
        eights = codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return Stored("I32", _words(eights.reshape(len(eights), -1), 4))

    def pack(weights: ndarray) -> Packed:
        codes, scales, zeros, values = _round(weights, 4, _owners(weights, group), False, "F16")
        return {".qweight": words(codes), ".qzeros": words(zeros), ".scales": Stored("F16", scales.array.T)}, values

    settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group, "zero_point": True}
    return Format({"quantization_config": settings}, pack)


def compressed_integers(
    bits: int, group: int, *, symmetric: bool = True, actorder: bool = False, packed: bool = True, kind: str = "BF16"
) -> Format:
    def pack(weights: ndarray) -> Packed:
        owners = _owners(weights, group, actorder)
        codes, scales, zeros, values = _round(weights, bits, owners, symmetric, kind)
        tensors = {".weight_scale": scales}
        if packed:
            tensors[".weight_packed"] = Stored("I32", _words(codes, bits))
            tensors[".weight_shape"] = Stored("I64", np.array(weights.shape, np.int64))
        else:
            tensors[".weight"] = Stored("I8", (codes - 128).astype(np.int8))
        if not symmetric:
            forms = Stored("I8", (zeros - 128).astype(np.int8)), Stored("I32", _words(zeros.T, bits).T)
            tensors[".weight_zero_point"] = forms[packed]
        if actorder:
            tensors[".weight_g_idx"] = Stored("I32", owners.astype(np.int32))
        return tensors, values

    strategy = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    layout = "pack-quantized" if packed else "int-quantized"
    return Format(_compressed(layout, type="int", num_bits=bits, symmetric=symmetric, **strategy), pack)


def fp8(block: tuple[int, int] | None) -> Format:
    """By blocks as Qwen publishes it, or by tensor as Mistral does."""
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    return Format(
        {"quantization_config": settings}, partial(_pack_fp8, block, ".weight_scale_inv", ".activation_scale")
    )


def compressed_fp8(strategy: str) -> Format:
    block = {"tensor": None, "channel": (1, 1 << 20), "block": (64, 64)}[strategy]
    structure = {"block_structure": block} if strategy == "block" else {}
    settings = _compressed("float-quantized", type="float", num_bits=8, strategy=strategy, **structure)
    return Format(settings, partial(_pack_fp8, block, ".weight_scale", ".input_scale"))


def nvfp4(library: str) -> Format:
    def pack(weights: ndarray) -> Packed:
        peaks = np.abs(weights).reshape(len(weights), -1, 16).max(2)
        factor = np.float32(peaks.max() / 6 / 448)
        scale_codes, scales = _nearest(peaks / 6 / factor, _E4M3, 7)
        codes, levels = _nearest(weights / (scales * factor).repeat(16, 1).clip(1e-30), _E2M1, 3)
        pairs = Stored("U8", codes[:, ::2] | codes[:, 1::2] << 4)
        tensors = {".weight_packed": pairs, ".weight_global_scale": Stored("F32", np.array([1 / factor]))}
        if library == "modelopt":
            tensors = {".weight": pairs, ".weight_scale_2": Stored("F32", np.array(factor))}
        return tensors | {".weight_scale": Stored("F8_E4M3", scale_codes)}, levels * scales.repeat(16, 1) * factor

    if library == "modelopt":
        return Format({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, pack)
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return Format(_compressed("nvfp4-pack-quantized", **weights), pack)


def mlx(bits: int, group: int, kind: str = "BF16") -> Format:
    def pack(weights: ndarray) -> Packed:
        groups = weights.reshape(len(weights), -1, group)
        stored_biases, biases = floats(groups.min(2), kind)
        stored_scales, scales = floats(np.ptp(groups, axis=2) / (2**bits - 1), kind)
        codes = np.rint((groups - biases[..., None]) / scales[..., None]).clip(0, 2**bits - 1)
        words = Stored("U32", _words(codes.reshape(weights.shape), bits))
        values = codes * scales[..., None] + biases[..., None]
        return {".weight": words, ".scales": stored_scales, ".biases": stored_biases}, values.reshape(weights.shape)

    return Format({"quantization": {"bits": bits, "group_size": group}}, pack, packs_embeddings=True)


def _compressed(layout: str, **weights: object) -> dict[str, object]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}}


def _owners(weights: ndarray, group: int, shuffled: bool = False) -> ndarray:
    """Each column's group."""
    columns = weights.shape[1]
    owners = np.arange(columns) // (group if group > 0 else columns)
    return np.random.default_rng(weights[0, :4].view(np.uint32)).permutation(owners) if shuffled else owners


def _round(
    weights: ndarray, bits: int, owners: ndarray, symmetric: bool, kind: str
) -> tuple[ndarray, Stored, ndarray, ndarray]:
    """The codes, the scales and zero points [out, groups], and the values."""
    groups = [weights[:, owners == owner] for owner in range(owners.max() + 1)]
    low = np.stack([-np.abs(group).max(1) if symmetric else group.min(1).clip(max=0) for group in groups], 1)
    high = -low if symmetric else np.stack([group.max(1).clip(min=0) for group in groups], 1)
    stored, scales = floats((high - low) / (2**bits - 1), kind)
    zeros = np.full(low.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales).clip(0, 2**bits - 1)
    zeros = zeros.astype(np.int16)
    codes = (np.rint(weights / scales[:, owners]) + zeros[:, owners]).clip(0, 2**bits - 1).astype(np.int16)
    return codes, stored, zeros, (codes - zeros[:, owners]) * scales[:, owners]


def _words(codes: ndarray, bits: int) -> ndarray:
    """Each row as a stream of bits, lowest first, in words of 32."""
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], axis=2, count=bits, bitorder="little")
    stream = np.pad(stream.reshape(len(codes), -1), ((0, 0), (0, -codes.shape[1] * bits % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.uint32)


def _nearest(values: ndarray, magnitudes: ndarray, sign_bit: int) -> tuple[ndarray, ndarray]:
    """The codes of a small float type, and their values."""
    codes = np.searchsorted((magnitudes[1:] + magnitudes[:-1]) / 2, np.abs(values))
    return (codes | (values < 0) << sign_bit).astype(np.uint8), np.copysign(magnitudes[codes], values)


def _pack_fp8(block: tuple[int, int] | None, scale_ending: str, input_ending: str, weights: ndarray) -> Packed:
    height, width = block or weights.shape
    rows, columns = weights.shape
    peaks = np.maximum.reduceat(
        np.maximum.reduceat(np.abs(weights), range(0, rows, height)), range(0, columns, width), 1
    )
    stored, scales = floats(peaks / 448 if block else peaks[0, 0] / 448, "F32" if block else "BF16")
    scales = scales.reshape(peaks.shape)[np.arange(rows) // height][:, np.arange(columns) // width]
    codes, levels = _nearest(weights / scales, _E4M3, 7)
    tensors = {".weight": Stored("F8_E4M3", codes), scale_ending: stored, input_ending: floats(np.ones(()), "BF16")[0]}
    return tensors, levels * scales
