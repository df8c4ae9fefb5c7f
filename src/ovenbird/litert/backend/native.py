"""LiteRT's `CompiledModel`, with NumPy views of its buffers."""

import ctypes
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import ai_edge_litert
import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, CpuOptions, Environment, Options, TensorBuffer


class Call(NamedTuple):
    """One signature, ready to run. The arrays are the very memory that LiteRT reads and writes."""

    run: Callable[[], None]
    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]


class NativeGraph:
    """A graph that LiteRT has compiled.

    LiteRT maps the packed weights from `packed`, and writes that file first if it is not there.
    """

    def __init__(self, graph: Path | bytes, packed: Path | None, threads: int) -> None:
        options = Options(cpu_options=CpuOptions(num_threads=threads, xnnpack_weight_cache_path=str(packed or "")))
        environment = _environment()
        if isinstance(graph, bytes):
            self._model = CompiledModel.from_buffer(graph, environment=environment, options=options)
        else:
            self._model = CompiledModel.from_file(str(graph), environment=environment, options=options)
        self._read: dict[str, TensorBuffer] = {}
        self._written: dict[str, TensorBuffer] = {}

    def bind(self, key: str, caches: Mapping[str, bool] = {}) -> Call:
        """All signatures share the buffers of `caches`. Each says whether its output is its input, updated in place."""
        model = self._model
        names = model.get_signature_list()[key]
        for name in caches.keys() - self._read.keys():
            self._read[name] = model.create_input_buffer_by_name(key, name)
            self._written[name] = self._read[name] if caches[name] else model.create_output_buffer_by_name(key, name)
        inputs = {n: self._read.get(n) or model.create_input_buffer_by_name(key, n) for n in names["inputs"]}
        outputs = {n: self._written.get(n) or model.create_output_buffer_by_name(key, n) for n in names["outputs"]}
        run = partial(model.run_by_index, model.get_signature_index(key), [*inputs.values()], [*outputs.values()])
        call = Call(run, _views(inputs), _views(outputs))
        # A stray NaN in the cache would pass through the mask. Pages that are zero already stay unwritten, so they
        # take no memory, and attention, which reads every row in every step, finds them in the processor's cache.
        for array in call.inputs.values():
            array[array != 0] = 0
        return call


def _views(buffers: Mapping[str, TensorBuffer]) -> dict[str, np.ndarray]:
    """The Python API can only copy a buffer whole, and a cache is large. The C API tells where it lies."""
    views = {}
    for name, buffer in buffers.items():
        details = buffer.get_tensor_details()
        address = ctypes.c_void_p()
        handle = _capsule_pointer(buffer.capsule, b"LiteRtTensorBuffer")
        if _library().LiteRtGetTensorBufferHostMemory(ctypes.c_void_p(handle), ctypes.byref(address)):
            raise RuntimeError(f"the buffer of {name} is not in host memory")
        size = math.prod(details["shape"]) * np.dtype(details["dtype"]).itemsize
        memory = (ctypes.c_byte * size).from_address(address.value or 0)
        memory.owner = buffer
        views[name] = np.frombuffer(memory, details["dtype"]).reshape(details["shape"])
    return views


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(next(Path(ai_edge_litert.__file__).parent.glob("libLiteRt.*"))))


@cache
def _environment() -> Environment:
    return Environment.create()
