"""Choosing the device, the mode and what runs where."""

import importlib
import logging
from dataclasses import replace
from pathlib import Path

from ovenbird.backends import split
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.contiguous import ContiguousProgram
from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import device_errors, ov
from ovenbird.backends.openvino.devices import Device, describe_device, find_device
from ovenbird.backends.openvino.dynamic import DynamicProgram
from ovenbird.backends.openvino.stateful import StatefulRunner
from ovenbird.backends.openvino.static import StaticRunner
from ovenbird.backends.openvino.translate import translate
from ovenbird.backends.openvino.weights import Weights
from ovenbird.backends.program import Limits, Program
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.rewrite import rewrite

log = logging.getLogger(__name__)

_STATIC_CONTEXT = 4096
_STATIC_CHUNK = 256


def compile_graph(graph: Graph, options: Options, layout: CacheLayout, limits: Limits) -> Program:
    device = find_device(options)
    limits = _tightened(graph, options, device, limits)
    disk = DiskCache(options.cache_folder)

    def on_device(part: Graph, layout: CacheLayout) -> Program:
        if device.modes[0] == "dynamic":
            return DynamicProgram(part, device, disk, layout, limits)
        runner = StaticRunner if device.modes[0] == "static" else StatefulRunner
        return ContiguousProgram(runner(part, device, disk, layout, limits), layout)

    def on_cpu(part: Graph, layout: CacheLayout) -> Program:
        plain = replace(options, device="cpu", mode=None, offload_layers=None, requantize=None, device_properties={})
        return importlib.import_module("ovenbird.backends.cpu.program").compile_graph(part, plain, layout, limits)

    label = f"openvino:{device.name}"
    log.info("%s runs in the %s mode", label, device.modes[0])
    if options.requantize:
        log.warning("requantize=%r rounds the weights on %s again, which loses accuracy", options.requantize, label)
    if options.offload_layers is None and all(map(device.supports, graph.nodes)):
        return on_device(graph, layout)
    placement = split.Placement(device.supports, options.offload_layers)
    return split.SplitProgram(graph, placement, [("cpu", on_cpu), (label, on_device)], layout, limits)


def save_ir(graph: Graph, options: Options, limits: Limits, path: Path, *, passes: bool = True) -> None:
    """Write the mode's first model as OpenVINO IR: `path`, and its weights beside it. The device need not be here."""
    device = describe_device(options)
    runner = {"dynamic": DynamicProgram, "static": StaticRunner, "stateful": StatefulRunner}[device.modes[0]]
    graph = rewrite(graph, device.passes if passes else ())
    form = runner.forms(graph, _tightened(graph, options, device, limits))[0]
    weights = Weights(graph, None)
    with device_errors(f"write {path}"):
        ov.save_model(translate(graph, form, device, weights), path, compress_to_fp16=False)


def _tightened(graph: Graph, options: Options, device: Device, limits: Limits) -> Limits:
    if device.modes[0] == "dynamic":
        return limits
    limits = replace(limits, sequences=1)
    if device.modes[0] == "static":
        if options.context_length is None and limits.context > _STATIC_CONTEXT:
            log.warning(
                "the static mode holds %d tokens, not %d; set context_length for more", _STATIC_CONTEXT, limits.context
            )
            limits = replace(limits, context=_STATIC_CONTEXT)
        whole_texts = not all(op.causal for op in ports.cached_attentions(graph))
        chunk = limits.tokens if options.chunk_size or whole_texts else min(limits.tokens, _STATIC_CHUNK)
        limits = replace(limits, tokens=min(chunk, limits.context))
    return limits
