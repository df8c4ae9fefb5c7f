"""Compiled models: one for each content in the process, and one in the disk cache where a plugin can import it."""

import io
import logging
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any

from ovenbird.backends.openvino.api import core, device_errors, ov, shared_tensor
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.integer_kernels import integer_types
from ovenbird.backends.openvino.ports import Form, Keeping
from ovenbird.backends.openvino.translate import translate
from ovenbird.backends.openvino.weights import Weights, release_pages
from ovenbird.base.code import code_digest
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.formats.tensor import TensorType
from ovenbird.graph import Graph
from ovenbird.graph.rewrite import rewrite

log = logging.getLogger(__name__)

_KIND = "openvino-model"
_IDENTIFYING_PROPERTIES = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES", "NPU_DRIVER_VERSION")


class Compiled:
    """A plugin's model, and the mapped memory that it was made from. It is freed when its last user lets go."""

    def __init__(self) -> None:
        self.model: Any = None
        self.release_source: Callable[[], None] = lambda: None  # it also keeps that memory alive
        self.compiling = threading.Lock()


_shared: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
_shared_lock = threading.Lock()


def obtain(graph: Graph, form: Form, device: Device, disk: DiskCache) -> Compiled:
    """The graph after the device's passes, compiled. Of two threads that ask for it at once, one does the work."""
    pass_names = [one.name for one in device.passes]
    traits = (device.half, device.fuses_norms, device.shifts, device.folds)
    key = cache_key(graph.digest, form, pass_names, sorted(device.properties.items()), traits, _versions(device.name))
    with _shared_lock:
        compiled = _shared.setdefault(key, Compiled())
    with compiled.compiling:
        if compiled.model is not None:
            log.info("sharing the model on openvino:%s with another engine", device.name)
        elif form.keeping == Keeping.PAGES:  # its blob would not import, so the cache has its translated weights
            _compile(compiled, graph, form, device, disk, keep_weights=True)
        elif _import(compiled, device, disk, key):
            log.info("loaded the model for openvino:%s from the cache", device.name)
        else:
            _compile(compiled, graph, form, device, disk, keep_weights=False)
            _export(compiled, device, disk, key)
            if device.repacks and not form.tokens:  # it has yet to repack, and a mapped source can be let go then
                _import(compiled, device, disk, key)
    return compiled


def _compile(compiled: Compiled, graph: Graph, form: Form, device: Device, disk: DiskCache, keep_weights: bool) -> None:
    log.info("compiling for openvino:%s", device.name)
    graph = rewrite(graph, device.passes)
    repacked = _repacked_types(graph, form, device)
    weights = Weights(graph, disk, keep=keep_weights, repacked=repacked, shifts=device.shifts)
    with device_errors(f"compile the model for {device.name}"):
        model = core().compile_model(translate(graph, form, device, weights), device.name, dict(device.properties))
    compiled.model = model
    compiled.release_source = weights.release


def _repacked_types(graph: Graph, form: Form, device: Device) -> Collection[TensorType]:
    """The types of matrix that the plugin would lay out a second time, for some lengths of step."""
    if form.tokens or not device.repacks:
        return ()
    return set(TensorType) - integer_types(device, graph)


def _import(compiled: Compiled, device: Device, disk: DiskCache, key: str) -> bool:
    if (blob := disk.load(_KIND, key)) is None:
        return False
    try:
        compiled.model = core().import_model(shared_tensor(blob), device.name, dict(device.properties))
    except RuntimeError as error:  # a new driver, perhaps
        log.warning("openvino:%s refuses its cached model, which will be compiled again: %s", device.name, error)
        return False
    compiled.release_source = lambda: release_pages(blob)
    return True


def _export(compiled: Compiled, device: Device, disk: DiskCache, key: str) -> None:
    blob = io.BytesIO()  # the binding takes no other kind of file
    try:
        compiled.model.export_model(blob)
    except RuntimeError as error:
        log.warning("openvino:%s cannot export the model; the next start will be as slow: %s", device.name, error)
    else:
        disk.store(_KIND, key, lambda file: file.write(blob.getbuffer()))


@cache
def _versions(device: str) -> str:
    """A hash of the device, its software, and the code of the translation and the passes."""
    parts = [device, ov.get_version()]
    for name in _IDENTIFYING_PROPERTIES:
        with suppress(RuntimeError):  # another kind of device has it
            parts.append(core().get_property(device, name))
    return cache_key(parts, code_digest("ovenbird.backends", "ovenbird.graph", "ovenbird.formats"))
