"""How a bundle's graphs are to be driven, worked out from their signatures and checked before LiteRT sees them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.base.host import free_memory
from ovenbird.litert.formats.bundle import Graphs
from ovenbird.litert.formats.tflite import FlatModel, Port, Signature

# Exporters have changed these names over time.
TOKENS = ("tokens", "token_ids")
POSITIONS = ("input_pos", "positions")
MASK = ("mask", "attn_mask")
_CACHE = re.compile(r"(?:kv_cache_([kv])|([kv])_cache)_(\d{1,4})")
_FLOATS = ("float32", "float16")


class CacheTensor(NamedTuple):
    """The keys or the values of one layer, as LiteRT holds them.

    `array` is its name in the canonical layout, and `row` the [heads, size] that it holds for one position.
    """

    array: str
    time_axis: int
    row: tuple[int, ...]


class Step(NamedTuple):
    """A signature of the decoder that takes `length` tokens. `embedders` names each embedder's signature for it."""

    key: str
    length: int
    signature: Signature
    embedders: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Decoder:
    """A bundle's transformer graph, checked to be one that can be run.

    `prefills` are in order of length. `capacity` is the number of positions in the cache.
    """

    graphs: Graphs
    decode: Step
    prefills: tuple[Step, ...]
    caches: Mapping[str, CacheTensor]
    cache_dtype: np.dtype
    capacity: int
    vocabulary_size: int

    @classmethod
    def of(cls, graphs: Graphs) -> "Decoder":
        model = graphs.decoder
        if any(graph.has_loops for graph in (model, *graphs.embedders.values())):
            raise _unsupported(model, "a loop, which might never end")
        if "decode" not in model.signatures:
            raise _unsupported(model, f"no signature named decode among {sorted(model.signatures)}")
        signature = model.signatures["decode"]
        _check_ports(model, "decode")
        caches = _caches(graphs, signature)
        kinds = {
            (signature.inputs[name].dtype, signature.inputs[name].shape[c.time_axis]) for name, c in caches.items()
        }
        if len(kinds) != 1:
            raise _unsupported(model, "K/V caches of several lengths or types" if kinds else "no K/V cache")
        [(dtype, capacity)] = kinds
        decode = _step(graphs, "decode", capacity)
        logits = signature.outputs.get("logits")
        if decode.length != 1 or logits is None or logits.dtype not in _FLOATS or logits.shape[:-1] != (1, 1):
            raise _unsupported(model, "a decode signature that does not turn one token into one row of logits")
        steps = (_step(graphs, key, capacity) for key in model.signatures if key.startswith("prefill"))
        prefills = tuple(sorted(steps, key=lambda step: step.length))
        return cls(graphs, decode, prefills, caches, np.dtype(dtype), capacity, logits.shape[-1])


def _caches(graphs: Graphs, decode: Signature) -> dict[str, CacheTensor]:
    layers: dict[int, dict[str, str]] = {}
    for name in decode.inputs:
        if match := _CACHE.fullmatch(name):
            layers.setdefault(int(match[3]), {})[match[1] or match[2]] = name
    caches = {}
    for layer, names in sorted(layers.items()):
        shapes = [decode.inputs[names[kind]].shape if kind in names else () for kind in "kv"]
        if any(len(shape) != 4 or shape[0] != 1 for shape in shapes):
            raise _unsupported(graphs.decoder, f"keys and values of the shapes {shapes} in layer {layer}")
        keys, values = shapes
        # Either [1, C, heads, size] for both, or keys [1, heads, C, size] and values [1, heads, size, C].
        guesses = (1, 1) if keys[1] > keys[2] else (2, 3 if values[3] == keys[2] else 2)
        for kind, array, shape, guess in zip("kv", ("keys", "values"), shapes, guesses, strict=True):
            axis = graphs.time_axes.get(names[kind], guess)
            if not 1 <= axis <= 3:
                raise _unsupported(graphs.decoder, f"positions along axis {axis} of {names[kind]}")
            caches[names[kind]] = CacheTensor(f"blk.{layer}.{array}", axis, shape[1:axis] + shape[axis + 1 :])
        if caches[names["k"]].row[0] != caches[names["v"]].row[0]:
            raise _unsupported(graphs.decoder, f"keys and values of the shapes {shapes} in layer {layer}")
    return caches


def _step(graphs: Graphs, key: str, capacity: int) -> Step:
    model = graphs.decoder
    signature = model.signatures[key]
    decode = model.signatures["decode"]
    _check_ports(model, key)
    length = next((math.prod(signature.inputs[name].shape) for name in POSITIONS if name in signature.inputs), 0)
    embedders = {
        name: _embedder(graphs, name, length, port)
        for name, port in signature.inputs.items()
        if name in graphs.embedders
    }
    if not length or not (embedders or signature.inputs.keys() & TOKENS):
        raise _unsupported(model, f"no input for tokens or positions in {key}")
    for name in filter(_CACHE.fullmatch, {**decode.inputs, **signature.inputs}):
        if not decode.inputs.get(name) == signature.inputs.get(name) == signature.outputs.get(name):
            raise _unsupported(model, f"a signature {key} that does not take and return the whole of {name}")
    for name, (dtype, shape) in signature.inputs.items():
        if name in TOKENS + POSITIONS:
            fits = dtype == "int32" and math.prod(shape) == length
        elif name in MASK:
            fits = dtype in (*_FLOATS, "bool") and shape == (1, 1, length, capacity)
        else:
            fits = name in embedders or bool(_CACHE.fullmatch(name))
        if not fits:
            raise _unsupported(model, f"the input {name}, {dtype} {list(shape)}, in {key}")
    return Step(key, length, signature, embedders)


def _embedder(graphs: Graphs, name: str, length: int, wanted: Port) -> str:
    """The signature that fills this input, in one call or else in one for each token."""
    model = graphs.embedders[name]
    for count in (length, 1):
        for key, (inputs, outputs) in model.signatures.items():
            given = [(port.dtype, math.prod(port.shape)) for port in inputs.values()]
            made = [(port.dtype, math.prod(port.shape) * length) for port in outputs.values()]
            if given == [("int32", count)] and made == [(wanted.dtype, math.prod(wanted.shape) * count)]:
                _check_ports(model, key)
                return key
    raise _unsupported(model, f"no signature that makes the decoder's {name} for {length} tokens")


def _check_ports(model: FlatModel, key: str) -> None:
    """Buffers are made from these sizes."""
    inputs, outputs = model.signatures[key]
    size = 0
    for name, (dtype, shape) in (*inputs.items(), *outputs.items()):
        if dtype not in (*_FLOATS, "int32", "int8", "bool") or min(shape, default=0) < 1:
            raise _unsupported(model, f"{name} of type {dtype} and shape {list(shape)} in {key}")
        size += math.prod(shape) * np.dtype(dtype).itemsize
    if size // 2 > free_memory():  # the cache is counted as both an input and an output
        raise _unsupported(model, f"{size // 2:,} bytes of cache and inputs in {key}, more than the free memory")


def _unsupported(model: FlatModel, what: str) -> ModelError:
    return ModelError(
        f"{model.section.file.path}: the graph {model.section.name} cannot be run, as it has {what}; "
        "export the model with the default options of `litert-torch export_hf`, or use a GGUF of it"
    )
