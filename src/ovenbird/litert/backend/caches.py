"""A decoder's K/V caches, worked out from its decode signature. Layers that share another's cache have none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ovenbird.litert.formats.bundle import Graphs
from ovenbird.litert.formats.tflite import Signature

# Exporters have changed these names over time.
MASK = ("mask", "attn_mask")
LOCAL_MASK = ("local_mask", "attn_mask_local", "local_attn_mask")
CACHE = re.compile(r"(?:kv_cache_([kv])|([kv])_cache)_(\d{1,4})")
_STATE = re.compile(r"kv_cache_[cr]_\d+")


class CacheTensor(NamedTuple):
    """The keys or the values of one layer, as LiteRT holds them.

    `array` is its name in the canonical layout, and `row` the [heads, size] that it holds for one position.
    In a ring buffer, a position's row is at that position modulo the buffer's length.
    """

    array: str
    time_axis: int
    row: tuple[int, ...]
    is_ring: bool


@dataclass(frozen=True)
class Caches:
    """The cache tensors by name, each layer's keys before its values.

    They hold `capacity` positions, except for ring buffers, which hold `ring`. A local layer sees `window` positions.
    """

    tensors: Mapping[str, CacheTensor]
    dtype: np.dtype
    capacity: int
    ring: int
    window: int

    @classmethod
    def of(cls, graphs: Graphs, decode: Signature) -> "Caches":
        model = graphs.decoder
        inputs = decode.inputs
        if state := next(filter(_STATE.fullmatch, inputs), None):
            raise model.unsupported(f"a recurrent state ({state})")
        axes = _time_axes(graphs, decode)
        if len(types := {inputs[name].dtype for name in axes}) != 1:
            raise model.unsupported("K/V caches of several types" if types else "no K/V cache")

        lengths = {name: inputs[name].shape[axis] for name, axis in axes.items()}
        has_local_mask = bool(inputs.keys() & LOCAL_MASK)
        local = graphs.executor.local_caches if has_local_mask else ()
        masks = [inputs[name].shape[-1] for name in MASK if name in inputs]
        capacity = max([length for name, length in lengths.items() if name not in local] or masks or lengths.values())
        rings = {name: length for name, length in lengths.items() if length != capacity or name in local}
        if len(set(rings.values())) > 1:
            raise model.unsupported("ring buffers of several lengths")
        ring = max(rings.values(), default=0)
        window = graphs.executor.window or (0 if has_local_mask else ring)  # a graph may make its own local mask
        if (has_local_mask or ring) and not 0 < window <= (ring or window):
            raise model.unsupported("a local mask or ring buffers, and no window that fits them in its metadata")

        tensors = {}
        for name, axis in axes.items():
            layer, kind = _parsed(name)
            shape = inputs[name].shape
            array = f"blk.{layer}.{'keys' if kind == 'k' else 'values'}"
            tensors[name] = CacheTensor(array, axis, shape[1:axis] + shape[axis + 1 :], name in rings)
        caches = cls(tensors, np.dtype(types.pop()), capacity, ring, window)
        for keys, values in caches.layers:
            if (keys.row[0], keys.is_ring) != (values.row[0], values.is_ring):
                raise model.unsupported(f"values that differ from {keys.array} in their heads or their length")
        return caches

    @property
    def layers(self) -> list[tuple[CacheTensor, CacheTensor]]:
        tensors = list(self.tensors.values())
        return list(zip(tensors[::2], tensors[1::2], strict=True))


def _time_axes(graphs: Graphs, decode: Signature) -> dict[str, int]:
    """The axis of positions in each cache tensor. Older files do not say it."""
    names = {_parsed(name): name for name in decode.inputs if CACHE.fullmatch(name)}
    axes = {}
    for layer in sorted({layer for layer, _ in names}):
        shapes = [decode.inputs[names[layer, kind]].shape if (layer, kind) in names else () for kind in "kv"]
        if any(len(shape) != 4 or shape[0] != 1 for shape in shapes):
            raise graphs.decoder.unsupported(f"keys and values of the shapes {shapes} in layer {layer}")
        keys, values = shapes
        # Either [1, C, heads, size] for both, or keys [1, heads, C, size] and values [1, heads, size, C].
        guesses = (1, 1) if keys[1] > keys[2] else (2, 3 if values[3] == keys[2] else 2)
        for kind, guess in zip("kv", guesses, strict=True):
            name = names[layer, kind]
            axes[name] = graphs.executor.time_axes.get(name, guess)
            if not 1 <= axes[name] <= 3:
                raise graphs.decoder.unsupported(f"positions along axis {axes[name]} of {name}")
    return axes


def _parsed(name: str) -> tuple[int, str]:
    """A cache tensor's layer, and "k" or "v"."""
    match = CACHE.fullmatch(name)
    assert match
    return int(match[3]), match[1] or match[2]
