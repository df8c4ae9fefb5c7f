"""Choosing the device, the mode and what runs where."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.compose import split
from ovenbird.backends.compose.contiguous import ContiguousProgram
from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import device_errors, ov
from ovenbird.backends.openvino.devices import Device, describe_device, find_device
from ovenbird.backends.openvino.dynamic import DynamicProgram
from ovenbird.backends.openvino.integer_kernels import fit_activation_groups
from ovenbird.backends.openvino.stateful import StatefulMode
from ovenbird.backends.openvino.static import StaticMode
from ovenbird.backends.openvino.support import translatable
from ovenbird.backends.openvino.translate import translate
from ovenbird.backends.openvino.weights import Weights
from ovenbird.backends.program import Backend, Limits, Program
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import DeviceError
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.rewrite import Pass

log = logging.getLogger(__name__)

_STATIC_CONTEXT = 4096
_STATIC_CHUNK = 256
_MODES: dict[str, type[DynamicProgram | StaticMode | StatefulMode]] = {
    "dynamic": DynamicProgram,
    "static": StaticMode,
    "stateful": StatefulMode,
}


def compile_graph(graph: Graph, options: Options, layout: CacheLayout, limits: Limits) -> Program:
    device = find_device(options)
    if device.name == "CPU" and not options.requantize:
        device = fit_activation_groups(device, graph)
    limits = _tightened(graph, options, device, limits)
    disk = DiskCache(options.cache_folder)

    def on_device(part: Graph, layout: CacheLayout) -> Program:
        mode = _MODES[device.mode](part, device, disk, layout, limits)
        return mode if isinstance(mode, DynamicProgram) else ContiguousProgram(mode, layout)

    def on_cpu(part: Graph, layout: CacheLayout) -> Program:
        from ovenbird.backends.cpu import program as cpu  # only a split graph pays for loading LLVM

        plain = replace(options, device="cpu", mode=None, offload_layers=None, requantize=None, device_properties={})
        return cpu.compile_graph(part, plain, layout, limits)

    label = f"openvino:{device.name}"
    log.info("%s runs in the %s mode", label, device.mode)
    if options.requantize:
        log.warning("requantize=%r rounds the weights on %s again, which loses accuracy", options.requantize, label)
    if options.offload_layers is None and all(map(device.supports, graph.nodes)):
        return on_device(graph, layout)
    placement = split.Placement(device.supports, options.offload_layers)
    return split.SplitProgram(graph, placement, [("cpu", on_cpu), (label, on_device)], layout, limits)


def passes(options: Options) -> tuple[Pass, ...]:
    return describe_device(options).passes


def save_ir(graph: Graph, options: Options, context: int, path: Path) -> None:
    """Write the mode's first model as OpenVINO IR: `path`, and its weights beside it. The device need not be here."""
    device = describe_device(options)
    if foreign := next((node for node in graph.nodes if not translatable(node)), None):
        raise DeviceError(f"OpenVINO IR cannot hold this graph's {foreign.op.name}, which runs on cpu")
    limits = _tightened(graph, options, device, Limits(options.chunk_size or _STATIC_CHUNK, 1, context))
    form = _MODES[device.mode].forms(graph, limits, device)[0]
    weights = Weights(graph, DiskCache(options.cache_folder), keep=False)
    with device_errors(f"write {path}"), TemporaryDirectory(dir=path.parent) as staging:
        ov.save_model(translate(graph, form, device, weights), Path(staging, path.name), compress_to_fp16=False)
        for written in sorted(Path(staging).iterdir()):
            written.replace(path.with_name(written.name))


def _tightened(graph: Graph, options: Options, device: Device, limits: Limits) -> Limits:
    if device.mode == "dynamic":
        return limits
    limits = replace(limits, sequences=1)
    if device.mode == "static":
        if options.context_length is None and limits.context > _STATIC_CONTEXT:
            log.warning(
                "the static mode holds %d tokens, not %d; set context_length for more", _STATIC_CONTEXT, limits.context
            )
            limits = replace(limits, context=_STATIC_CONTEXT)
        whole_texts = not all(op.causal for op in ports.cached_attentions(graph))
        chunk = limits.tokens if options.chunk_size or whole_texts else min(limits.tokens, _STATIC_CHUNK)
        limits = replace(limits, tokens=min(chunk, limits.context))
    return limits


BACKEND = Backend(compile_graph, passes, has_devices=True)
