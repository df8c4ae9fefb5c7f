"""OpenVINO itself, imported without its telemetry, and shorthand for its ops."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ovenbird.base.errors import DeviceError, needing_extra

Value = Any  # an OpenVINO node or one of its outputs


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Within the block the package cannot be imported, unless the program has loaded it already."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


# OpenVINO loads a model converter that reports its use, unless it finds no telemetry package.
with _hidden("openvino_telemetry"), needing_extra("openvino", "the openvino device", DeviceError):
    import openvino as ov

opset = ov.opset15


@cache
def core() -> Any:
    return ov.Core()


@contextmanager
def device_errors(doing: str) -> Iterator[None]:
    """OpenVINO raises RuntimeError for everything, with the cause under a trace of its own source lines."""
    try:
        yield
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if line and not line.startswith("Exception from")]
        raise DeviceError(f"OpenVINO cannot {doing}: {' '.join(lines)[-600:]}") from error


def shared_tensor(array: np.ndarray, shape: Sequence[int] | None = None, kind: Any = None) -> Any:
    """A tensor on the array's own memory, which may be read-only. The caller keeps the array alive."""
    return ov.Tensor(array, ov.Shape(list(array.shape if shape is None else shape)), kind or ov.Type(array.dtype))


def floats(values: ArrayLike) -> Value:
    return opset.constant(np.asarray(values, np.float32))


def integers(values: ArrayLike) -> Value:
    return opset.constant(np.asarray(values, np.int32))


def reshape(x: Value, *shape: int) -> Value:
    """A length of 0 keeps that axis as it is, and -1 takes what is left."""
    return opset.reshape(x, integers(shape), special_zero=True)


def transpose(x: Value, *axes: int) -> Value:
    return opset.transpose(x, integers(axes))


def unsqueeze(x: Value, *axes: int) -> Value:
    return opset.unsqueeze(x, integers(axes))


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    return opset.gather(x, indices, integers(axis))


def narrow(x: Value, axis: int, start: int, stop: int = 2**31 - 1) -> Value:
    return opset.slice(x, integers([start]), integers([stop]), integers([1]), integers([axis]))


def length(x: Value, axis: int = 0) -> Value:
    """The length of an axis, as a vector of one int32."""
    return gather(opset.shape_of(x, "i32"), integers([axis]))


def matmul(a: Value, b: Value, *, flip_a: bool = False, flip_b: bool = False) -> Value:
    return opset.matmul(a, b, flip_a, flip_b)
