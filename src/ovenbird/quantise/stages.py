"""A model cut before each product with a matrix that is to be rounded. One such stage is in memory at a time.

All of the text goes through a stage before the next is compiled, so a matrix's inputs are known before it is needed.
"""

import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.compose.split import cut
from ovenbird.backends.program import Arrays, Program
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.options import Options
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Graph, Node, ops
from ovenbird.graph.rewrite import Pass, rewrite

_TAPE_MEMORY = 32 << 20  # a longer tape moves to a file


class Tape:
    """One of the graph's values for each sequence of the text. All are of one shape."""

    def __init__(self, folder: Path, shape: Sequence[int], dtype: str) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.item_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        self._file = tempfile.SpooledTemporaryFile(_TAPE_MEMORY, dir=str(folder))  # noqa: SIM115 (it closes with the tape)
        self._count = 0

    def append(self, values: np.ndarray) -> None:
        self._file.seek(self._count * self.item_bytes)
        self._file.write(np.ascontiguousarray(values).data.cast("B"))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        self._file.seek(range(self._count)[index] * self.item_bytes)
        return np.frombuffer(self._file.read(self.item_bytes), self.dtype).reshape(self.shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(self._count))

    def rows(self, sequences: range, width: int) -> np.ndarray:
        """The values of some sequences, as one matrix."""
        self._file.seek(sequences.start * self.item_bytes)
        return np.frombuffer(self._file.read(len(sequences) * self.item_bytes), self.dtype).reshape(-1, width)

    def __del__(self) -> None:
        self._file.close()


Tapes = dict[str, Tape]  # by the keys of stages' inputs


class Product(NamedTuple):
    """The matrices that multiply one input, such as Q, K and V. The other fields are keys of their stage's inputs."""

    matrices: tuple[Tensor, ...]
    x: str
    experts: str | None  # the ids of those that each token chose
    residual: str | None  # what a lone matrix's result is added to


@dataclass(frozen=True)
class Stage:
    """A part of a model's graph. It begins with `products`, and the stages after it need the values `kept`."""

    graph: Graph
    products: tuple[Product, ...]
    kept: frozenset[str]

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return {node.op.tensor.name: node.op.tensor for node in self.graph.weights if isinstance(node.op, ops.Weight)}

    @contextmanager
    def compiled(self, changed: Mapping[str, Tensor], length: int, options: Options) -> Iterator["CompiledStage"]:
        """For sequences of `length` tokens, with the `changed` tensors in place of those of their names."""

        def change(node: Node, has_one_reader: object) -> Node | None:
            assert isinstance(node.op, ops.Weight)
            tensor = changed.get(node.op.tensor.name)
            return replace(node, op=ops.Weight(replace(tensor, shape=node.op.tensor.shape))) if tensor else None

        graph = rewrite(self.graph, [Pass("changed weights", ops.Weight, change)])
        with closing(compile_graph(graph, replace(options, map_weights=False), length, chunk=length)) as program:
            yield CompiledStage(self, program)


class CompiledStage(NamedTuple):
    """A stage that is ready to run."""

    stage: Stage
    program: Program

    def run(self, tokens: Sequence[int], values: Arrays, outputs: int) -> Arrays:
        """The results for one sequence, valid until the next run. Its last `outputs` tokens get logits."""
        span = Span(tokens, 0, lone_tables(self.program.cache.layout, len(tokens)), outputs)
        return self.program.run(Batch([span]), {key: values[key] for key in self.stage.graph.inputs})

    def advance(self, sequences: np.ndarray, tapes: Tapes, folder: Path) -> Tapes:
        """The tapes that the later stages need, from those that this one was given."""
        results: Tapes = {}
        for index, tokens in enumerate(sequences.tolist()):
            inputs = {key: tapes[key][index] for key in self.stage.graph.inputs}
            for key, values in self.run(tokens, inputs, len(tokens)).items():
                if key not in results:
                    results[key] = Tape(folder, values.shape, values.dtype.name)
                results[key].append(values)
        return {key: tape for key, tape in (tapes | results).items() if key in self.stage.kept}


def cut_into_stages(graph: Graph, names: Collection[str]) -> list[Stage]:
    """`names` are those of the matrices to be rounded. One that is used again belongs to its first product."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        if node.view_origin.inputs:
            ready = max(depths.get(source, 0) for source in node.inputs)
            depths[node] = ready + bool(_matrix_of(node, names))
    graphs = list(cut(graph, depths).values())
    waiting = set(names)
    return [
        Stage(part, _take_products(part, waiting), frozenset(key for later in graphs[end:] for key in later.inputs))
        for end, part in enumerate(graphs, 1)
    ]


def _matrix_of(node: Node, names: Collection[str]) -> Tensor | None:
    if isinstance(node.op, ops.MulMat | ops.MulMatId) and node.dynamic_axis:
        match node.inputs[0].op:
            case ops.Weight(tensor) if tensor.name in names:
                return tensor
    return None


def _take_products(graph: Graph, waiting: set[str]) -> tuple[Product, ...]:
    siblings: dict[tuple[Node, ...], dict[Node, Tensor]] = {}
    for node in graph.nodes:
        if matrix := _matrix_of(node, waiting):
            waiting.remove(matrix.name)
            siblings.setdefault(node.inputs[1:], {})[node] = matrix
    products = []
    for (x, *ids), matrices in siblings.items():
        residual = _residual_of(graph, *matrices) if len(matrices) == 1 else None
        products.append(Product(tuple(matrices.values()), _key(x), _key(*ids) if ids else None, residual))
    return tuple(products)


def _residual_of(graph: Graph, node: Node) -> str | None:
    """The input that the node is added to, perhaps after a bias."""
    while graph.has_one_reader(node) and (total := graph.readers[node][0]).op == ops.Binary("add"):
        other = total.inputs[total.inputs[0] is node]
        if isinstance(other.op, ops.Input) and other.shape == node.shape:
            return other.op.key
        if not isinstance(other.op, ops.Weight):
            break
        node = total
    return None


def _key(node: Node) -> str:
    assert isinstance(node.op, ops.Input)
    return node.op.key
