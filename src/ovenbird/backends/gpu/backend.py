"""What the engine knows of this backend: from options to a program on a checked device."""

import logging
from dataclasses import replace

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.compose.split import Placement, SplitProgram
from ovenbird.backends.cpu import program as cpu
from ovenbird.backends.gpu.adapters import find_adapter
from ovenbird.backends.gpu.cache import fit_layout
from ovenbird.backends.gpu.device import Device
from ovenbird.backends.gpu.process import Handle
from ovenbird.backends.gpu.program import PASSES, GpuProgram
from ovenbird.backends.gpu.self_check import is_portable, sound_device
from ovenbird.backends.program import Backend, Limits, Program
from ovenbird.backends.shared.buffers import ITEM
from ovenbird.base.options import Options
from ovenbird.graph import Axis, Graph, Node, ops

log = logging.getLogger(__name__)


def compile_graph(graph: Graph, options: Options, layout: CacheLayout, limits: Limits) -> Program:
    quantised = options.cache_type == "q8_0"
    device, tuning = sound_device(graph, options)
    log.info("gpu is %s, with the features %s and %s", device.adapter.label, sorted(device.features), tuning)
    layout = fit_layout(layout, device, quantised=quantised)
    limits = _fit_limits(limits, graph, device)
    scratch: list[Handle] = []

    def on_gpu(part: Graph, layout: CacheLayout) -> Program:
        return GpuProgram(device, tuning, part, layout, limits, scratch, quantised_cache=quantised)

    def on_cpu(part: Graph, layout: CacheLayout) -> Program:
        return cpu.compile_graph(
            part, replace(options, device="cpu", offload_layers=None, cpu_experts=False), layout, limits
        )

    if not options.splits_graph:
        return on_gpu(graph, layout)
    placement = Placement(lambda node: not (options.cpu_experts and _is_expert_work(node)), options.offload_layers)
    return SplitProgram(graph, placement, [("cpu", on_cpu), ("gpu", on_gpu)], layout, limits)


def machine(options: Options) -> object:
    return find_adapter(options.device).identity, is_portable(), options.splits_graph and cpu.machine(options)


def _is_expert_work(node: Node) -> bool:
    """Whether it is a product with chosen experts, or lies between one and the weighted sum of their results.

    So a layer crosses to the host once, with one row for each token each way.
    """
    if isinstance(node.op, ops.MulMatId):
        return not isinstance(node.inputs[2].op, ops.HeadIds)
    sources = (source.layer == node.layer and _is_expert_work(source) for source in node.inputs)
    if len(node.shape) == 3 or node.op.is_view or node.op == ops.Binary("mul"):
        return any(sources)
    return node.op == ops.Binary("add") and all(sources)


def _fit_limits(limits: Limits, graph: Graph, device: Device) -> Limits:
    """A step has no more tokens than one binding holds rows of logits."""
    widest = max((node.row_size for node in graph.nodes if node.dynamic_axis is Axis.OUTPUTS), default=1)
    tokens = min(limits.tokens, max(1, device.binding_bytes // (ITEM * widest)))
    return Limits(tokens, min(limits.sequences, tokens), limits.context)


BACKEND = Backend(compile_graph, lambda _: PASSES, machine, cache_types=("f16", "q8_0"), has_devices=True)
