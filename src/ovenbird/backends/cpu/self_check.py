"""Freshly compiled matmuls are checked against the reference backend before a model relies on them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np

from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.cpu.compiler import Compiler
from ovenbird.backends.program import Limits, Program
from ovenbird.backends.reference.program import ReferenceProgram
from ovenbird.backends.shared.fusion import constant_matrix
from ovenbird.backends.shared.weights.quants import encoding_of
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.base.disk_cache import cache_key
from ovenbird.base.options import Options
from ovenbird.formats.tensor import TensorType

log = logging.getLogger(__name__)

MakeProgram = Callable[[g.Graph, Options, CacheLayout, Limits, Compiler], Program]
_ROWS = 70
_COLUMNS = 512
_TOKEN_COUNTS = (*range(1, 9), 15, 22, 25)  # between them they take every path and every size of tile
_TOLERANCE = 0.03


def first_sound(compilers: Sequence[Compiler], graph: g.Graph, make_program: MakeProgram) -> Compiler:
    """The first compiler whose matmuls are right for the graph's types of weight. The last is taken on trust."""
    kinds = {encoding_of(tensor): tensor.type for tensor in map(constant_matrix, graph.nodes) if tensor}
    for compiler, fallback in pairwise(compilers):
        wrong = [kind.name for kind in kinds.values() if not _is_sound(compiler, kind, make_program)]
        if not wrong:
            return compiler
        log.warning(
            "the %s kernels for %s are wrong here; using %s", compiler.isa.name, ", ".join(wrong), fallback.isa.name
        )
    return compilers[-1]


def _is_sound(compiler: Compiler, kind: TensorType, make_program: MakeProgram) -> bool:
    key = cache_key(compiler.key, "self-check", kind.name)
    return compiler.disk.remember("kernels", key, lambda: bytes([_agrees(compiler, kind, make_program)])) == b"\1"


def _agrees(compiler: Compiler, kind: TensorType, make_program: MakeProgram) -> bool:
    random = np.random.default_rng(0)
    weight = g.weight(random_tensor(kind, (_ROWS, _COLUMNS), random))
    graph = g.Graph({"y": g.mul_mat(weight, g.input("x", (g.Axis.TOKENS, _COLUMNS)))})
    layout = CacheLayout((), ())
    limits = Limits(max(_TOKEN_COUNTS), 1, max(_TOKEN_COUNTS))
    with closing(make_program(graph, Options(threads=1, map_weights=False), layout, limits, compiler)) as program:
        for tokens in _TOKEN_COUNTS:
            batch = Batch([Span([0] * tokens, 0, ())])
            inputs = {"x": random.standard_normal((tokens, _COLUMNS), np.float32)}
            actual, expected = (
                each.run(batch, inputs)["y"] for each in (program, ReferenceProgram(graph, layout, limits))
            )
            if not np.linalg.norm(actual - expected) <= _TOLERANCE * np.linalg.norm(expected):
                return False
    return True
