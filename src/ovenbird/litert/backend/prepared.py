"""The two files that LiteRT maps for a graph, kept in the cache: the graph itself and its packed weights.

LiteRT's Python API takes a whole file or a `bytes`, never part of a file. A copy on disk costs no memory.
LiteRT also insists on the exact length of its packed weights, so checksums are kept in a receipt beside the files.
"""

import errno
import platform
import shutil
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import ai_edge_litert
import numpy as np

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.files import atomic_path
from ovenbird.base.options import Options
from ovenbird.litert.backend.native import Call, NativeGraph
from ovenbird.litert.backend.trial import resized, try_out
from ovenbird.litert.formats.flat import damaged
from ovenbird.litert.formats.tflite import FlatModel

_KIND = "litert"
_PIECE_BYTES = 8 << 20
_ROOM_PER_GRAPH_BYTE = 4  # its copy, the packed weights twice, and some to spare


def bind(model: FlatModel, keys: Collection[str], options: Options, caches: Mapping[str, bool] = {}) -> dict[str, Call]:
    """Signatures of a graph, ready to run. `caches` is as for `NativeGraph.bind`."""
    graph = open_graph(model, sorted(keys), DiskCache(options.cache_folder), options.thread_count)
    calls = {key: graph.bind(key, caches) for key in keys}
    for key, call in calls.items():
        for arrays, ports in zip((call.inputs, call.outputs), model.signatures[key], strict=True):
            if {name: (array.dtype.name, array.shape) for name, array in arrays.items()} != ports:
                path = model.section.file.path
                raise damaged(path, f"the signature {key} does not compute the shapes that it declares")
    return calls


def open_graph(model: FlatModel, keys: Sequence[str], cache: DiskCache, threads: int) -> NativeGraph:
    """The graph, once these signatures of it are known to run."""
    section = model.section
    runtime = (ai_edge_litert.__version__, platform.machine())
    key = cache_key(section.file.digest, section.start, model.resize, *runtime, sorted(keys))
    graph = cache.path(_KIND, f"{key}-graph")
    packed = cache.path(_KIND, f"{key}-packed")
    if _is_intact(cache.load(_KIND, key), graph, packed):
        cache.mark_used(graph)
        cache.mark_used(packed)
        return NativeGraph(graph, packed, threads)

    def add() -> NativeGraph:
        _prepare(model, keys, graph, packed, threads)
        cache.mark_used(graph)
        cache.mark_used(packed)
        opened = NativeGraph(graph, packed, threads)  # before storing, which may evict them
        cache.store(_KIND, key, lambda file: file.write(_checksums(graph, packed)))
        return opened

    if prepared := cache.try_adding(packed, add):
        return prepared
    try_out(model, keys, threads)
    return NativeGraph(resized(section.read(), model.resize), None, threads)


def _prepare(model: FlatModel, keys: Sequence[str], graph: Path, packed: Path, threads: int) -> None:
    section = model.section
    if shutil.disk_usage(graph.parent).free < _ROOM_PER_GRAPH_BYTE * len(section.data):
        raise OSError(errno.ENOSPC, "the disk is nearly full")  # LiteRT would abort
    with atomic_path(graph) as new_graph, atomic_path(packed) as new_packed:
        with new_graph.open("wb") as file:
            file.writelines(section.pieces())
        try_out(model, keys, threads, (new_graph, new_packed))
        _rewrite_in_large_pieces(new_packed)


def _rewrite_in_large_pieces(path: Path) -> None:
    """Linux holds such a file in huge pages, unlike one that LiteRT wrote, and decoding is up to a tenth faster."""
    with atomic_path(path) as copy, path.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target, _PIECE_BYTES)


def _is_intact(receipt: np.ndarray | None, *paths: Path) -> bool:
    return receipt is not None and receipt.tobytes() == _checksums(*paths)


def _checksums(*paths: Path) -> bytes:
    sums = []
    for path in paths:
        checksum = 0
        with suppress(OSError), path.open("rb") as file:
            for piece in iter(partial(file.read, _PIECE_BYTES), b""):
                checksum = zlib.crc32(piece, checksum)
        sums.append(checksum)
    return repr(sums).encode()
