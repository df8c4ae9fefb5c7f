"""A graph as native plans: one call into machine code for each step of the model."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import get_args

import llvmlite
import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import Cache, CacheLayout
from ovenbird.backends.cpu.cache import CpuCache
from ovenbird.backends.cpu.compiler import Compiler
from ovenbird.backends.cpu.isa.choice import candidates, host
from ovenbird.backends.cpu.kernels.batch_words import encode_batch
from ovenbird.backends.cpu.lowering import lower
from ovenbird.backends.cpu.lowering.context import Lowering
from ovenbird.backends.cpu.plan import Plan, Step, allocate
from ovenbird.backends.cpu.self_check import first_sound
from ovenbird.backends.cpu.threads.pool import POOL
from ovenbird.backends.cpu.weight_store import WeightStore
from ovenbird.backends.guard import Guard
from ovenbird.backends.program import Arrays, Backend, Limits
from ovenbird.backends.shared.buffers import Buffer, fixed_lengths
from ovenbird.backends.shared.fusion import constant_matrix, stored_table
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.host import reserve
from ovenbird.base.options import Options
from ovenbird.graph import Axis, Graph, Node, ops
from ovenbird.graph.passes.adjustments import ADJUSTMENTS
from ovenbird.graph.passes.convolution import CONVOLUTION
from ovenbird.graph.rewrite import Pass, rewrite


def passes(options: Options) -> tuple[Pass, ...]:
    """Other fusions need no pass: the lowering finds them."""
    return (ADJUSTMENTS, CONVOLUTION)


def machine(options: Options) -> object:
    return host(), candidates(options.precision)[0].name, llvmlite.__version__


def compile_graph(graph: Graph, options: Options, layout: CacheLayout, limits: Limits) -> "CpuProgram":
    disk = DiskCache(options.cache_folder)
    compiler = first_sound([Compiler(isa, disk) for isa in candidates(options.precision)], graph, CpuProgram)
    return CpuProgram(graph, options, layout, limits, compiler)


def _run_once(compiler: Compiler, threads: int, steps: Sequence[Step], batch: Batch) -> None:
    described = encode_batch(batch, len(batch.spans[0].tables), threads)
    Plan(steps, compiler, threads).run(described.buffer_info()[0])


class _Compiled:
    """The plans that compute some of a graph's outputs."""

    def __init__(self, lowering: Lowering, compiler: Compiler, threads: int, keys: Sequence[str]) -> None:
        buffers = lower(lowering)
        allocate(lowering.steps, buffers.values())
        self.setup = Plan(lowering.setup, compiler, threads)
        self.steps = Plan(lowering.steps, compiler, threads)
        self.set_up = False
        nodes = lowering.graph.outputs
        self.outputs = [
            (k, nodes[k].dynamic_axis, buffers[k].array(nodes[k].dtype, lowering.limits.tokens)) for k in keys
        ]


class CpuProgram:
    """A graph compiled for this processor, with its packed weights and its KV cache."""

    def __init__(self, graph: Graph, options: Options, layout: CacheLayout, limits: Limits, compiler: Compiler) -> None:
        self.limits = limits
        run_steps = partial(_run_once, compiler, options.thread_count)
        self._memory = CpuCache(layout, run_steps, quantised=options.cache_type == "q8_0")
        self.cache: Cache = self._memory
        self._compiler = compiler
        self._threads = options.thread_count
        self._groups = len(layout.groups)
        self._weights = WeightStore(compiler, self._threads, options.map_weights)
        self._batch_fields = {field: np.zeros(limits.tokens, "i").data for field in get_args(ops.BatchField)}
        self._seconds: defaultdict[str, float] | None = None
        self._passes = passes(options)
        self._open = True
        POOL.join(compiler)
        try:
            self.recompile(graph)
        except BaseException:
            self.close()
            raise

    def recompile(self, graph: Graph) -> None:
        guard = Guard(graph, self.cache.layout, self.limits)
        graph = rewrite(graph, self._passes)
        self._weights.keep(filter(None, map(constant_matrix, graph.nodes)))
        self._graph = graph
        self._guard = guard
        self._files = {table.file for table in map(stored_table, graph.nodes) if table and table.file}
        self._inputs = {key: self._room_for(node) for key, node in graph.inputs.items()}
        self._leaves: dict[ops.Op, Buffer] = {}
        self._compiled: dict[tuple[str, ...], _Compiled] = {}
        self._compile(tuple(graph.outputs)[:1])

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        for key, values in self._guard.check(batch, inputs).items():
            self._inputs[key][: len(values)] = values
            if self._graph.inputs[key].op == ops.Input(key, held=True):
                for each in self._compiled.values():
                    each.set_up = False
        keys = tuple(outputs or self._graph.outputs)
        compiled = self._compiled.get(keys) or self._compile(keys)
        for field, words in self._batch_fields.items():
            given = getattr(batch, field)
            words[: len(given)] = array("i", given)
        for span in batch.spans:
            for group, table in enumerate(span.tables):
                self._memory.commit(group, table)
        described = encode_batch(batch, self._groups, self._threads)
        for plan in (compiled.steps,) if compiled.set_up else (compiled.setup, compiled.steps):
            if self._seconds is None:
                plan.run(described.buffer_info()[0])
            else:
                plan.run_timed(described.buffer_info()[0], self._seconds)
        for file in self._files:  # the plans have read rows from them
            file.check_unchanged()
        compiled.set_up = True
        lengths = {Axis.TOKENS: len(batch.tokens), Axis.OUTPUTS: len(batch.output_rows), None: None}
        return {key: values[: lengths[axis]] for key, axis, values in compiled.outputs}

    def profile(self, enabled: bool) -> Mapping[str, float]:
        seconds = self._seconds
        self._seconds = defaultdict(float) if enabled else None
        return dict(seconds or {})

    def close(self) -> None:
        if self._open:
            self._open = False
            self._compiled = {}
            self._leaves = {}
            self._weights.matrices = {}
            self._memory.release()
            POOL.leave()

    def _compile(self, keys: tuple[str, ...]) -> _Compiled:
        graph = self._graph.for_outputs(keys)
        lowering = Lowering(graph, self.limits, self._memory, self._weights.matrices, self._leaf, self._compiler.isa)
        self._compiled[keys] = _Compiled(lowering, self._compiler, self._threads, keys)
        return self._compiled[keys]

    def _leaf(self, node: Node) -> Buffer:
        if node.op not in self._leaves:
            match node.op:
                case ops.Weight(tensor):
                    values = np.array(tensor.to_array())
                case ops.Input(key):
                    values = self._inputs[key]
                case ops.BatchInput(field):
                    values = np.frombuffer(self._batch_fields[field], np.int32)
            whole = Buffer.over(values)
            self._leaves[node.op] = whole.window(node.shape, whole.strides)
        return self._leaves[node.op]

    def _room_for(self, node: Node) -> np.ndarray:
        shape = (self.limits.tokens,) * bool(node.dynamic_axis) + fixed_lengths(node.shape)
        return reserve(4 * shape[0] * node.row_size).view(node.dtype).reshape(shape)


BACKEND = Backend(compile_graph, passes, machine, cache_types=("f16", "q8_0"))
