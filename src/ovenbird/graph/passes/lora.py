"""LoRA as ordinary ops, so that no backend knows of it and the base weights are never copied."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ovenbird import graph as g
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Axis, Graph, Node, ops
from ovenbird.graph.rewrite import Pass, rewrite


class LowRank(NamedTuple):
    """A change of `up @ down` to a matrix [out, in]: `down` is [rank, in] and `up` is [out, rank]."""

    down: Tensor
    up: Tensor


AdapterWeights = Mapping[str, LowRank]  # by the name of the matrix that each changes


def scale_key(index: int) -> str:
    """The graph's input [tokens, 1] with the strength of adapter `index`: 0 for the tokens of other sequences."""
    return f"lora.{index}.scale"


def lookup_key(table: str) -> str:
    """The name of a change to a table's rows as tokens look them up. Its `down` is [tokens, rank]."""
    return f"{table}.lookup"


def adaptable_matrices(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The shape of each matrix that an adapter can change, by its tensor's name."""
    tables = {lookup_key(tensor.name): tensor.shape for node in graph.nodes if (tensor := _table_of(node))}
    return tables | {tensor.name: tensor.shape for node in graph.nodes if (tensor := _matrix_of(node))}


def with_adapters(graph: Graph, adapters: Sequence[AdapterWeights]) -> Graph:
    """The graph with `y += up @ ((down @ x) * scale)` after each product whose matrix an adapter names."""
    rows = next((node for node in graph.nodes if node.op == ops.BatchInput("output_rows")), g.output_rows())
    per_token = [g.input(scale_key(index), (Axis.TOKENS, 1)) for index in range(len(adapters))]
    scales = {Axis.TOKENS: per_token, Axis.OUTPUTS: [g.get_rows(scale, rows) for scale in per_token]}

    def adapt(product: Node, _: Callable[[Node], bool]) -> Node | None:
        if not (matrix := _matrix_of(product)):
            return None
        assert product.dynamic_axis
        x = product.inputs[1]
        y = product
        for adapter, scale in zip(adapters, scales[product.dynamic_axis], strict=True):
            if change := adapter.get(matrix.name):
                if len(x.shape) > 2:
                    scale = g.reshape(scale, (x.shape[0], *[1] * (len(x.shape) - 1)))
                y = g.add(y, g.mul_mat(g.weight(change.up), g.mul(g.mul_mat(g.weight(change.down), x), scale)))
        return y

    def adapt_lookup(lookup: Node, _: Callable[[Node], bool]) -> Node | None:
        if not (table := _table_of(lookup)):
            return None
        y = lookup
        for adapter, scale in zip(adapters, per_token, strict=True):
            if change := adapter.get(lookup_key(table.name)):
                low = g.get_rows(g.weight(change.down), lookup.inputs[1])
                y = g.add(y, g.mul_mat(g.weight(change.up), g.mul(low, scale)))
        return y

    return rewrite(graph, [Pass("lora", ops.MulMat, adapt), Pass("lora of tables", ops.GetRows, adapt_lookup)])


def _table_of(node: Node) -> Tensor | None:
    if isinstance(node.op, ops.GetRows) and node.inputs[1].op == ops.BatchInput("tokens"):
        match node.inputs[0].op:
            case ops.Weight(tensor):
                return tensor
    return None


def _matrix_of(node: Node) -> Tensor | None:
    if isinstance(node.op, ops.MulMat) and node.dynamic_axis:
        match node.inputs[0].op:
            case ops.Weight(tensor) if len(tensor.shape) == 2:
                return tensor
    return None
