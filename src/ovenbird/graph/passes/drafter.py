"""A model and its own drafter as one graph, so that they share weights, a program and a cache.

The drafter guesses the token after position p from the token at p and the model's hidden state at p - 1, its
`FEATURES`. So the drafter's keys and values at p depend on the tokens up to p alone, as the model's do. They are
further slots of the same pages, and whatever shares, cuts or saves a cache does so for both.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from ovenbird import graph as g
from ovenbird.base.errors import GraphError
from ovenbird.base.options import MAX_CONTEXT
from ovenbird.graph import Axis, Graph, Node, ops
from ovenbird.graph.graph import DRAFTER, in_order
from ovenbird.graph.rewrite import Pass, rewrite

FEATURES = "features"  # an output of the model's part: a row for every token if the drafter has a cache

# The drafter's inputs, besides tokens and positions.
PREVIOUS = f"{DRAFTER}previous"  # the features of the position before, or the drafter's own estimate of them
FIRST_POSITION = f"{DRAFTER}first_position"  # of the draft, for a drafter that makes all of its guesses there

# Its outputs.
LOGITS = f"{DRAFTER}logits"
COMMON_LOGITS = f"{DRAFTER}common_logits"  # of the commonest tokens only
HIDDEN = f"{DRAFTER}hidden"  # its estimate of the features, for the next guess
STORED = f"{DRAFTER}stored"  # only puts its keys and values in the cache

_OUTPUT_ROWS = ops.BatchInput("output_rows")


class Features(NamedTuple):
    """What a drafter reads of its model: the outputs or nodes with these `names`, made one by `fuse`."""

    names: tuple[str, ...] = ("hidden",)
    fuse: Callable[[list[Node]], Node] = itemgetter(0)


def with_own_slot(drafter: Graph) -> Graph:
    """The drafter with its cache under a name of its own, and with the output `STORED` if it has one."""

    def rename(node: Node, _: Callable[[Node], bool]) -> Node | None:
        op = node.op
        assert isinstance(op, ops.Attention) and op.slot
        if not op.stores:
            return None
        # The first position has no features before it, and was never seen in training.
        slot = replace(op.slot, key=DRAFTER + op.slot.key)
        return replace(node, op=replace(op, slot=slot, within=range(1, MAX_CONTEXT)))

    drafter = rewrite(drafter, [Pass("drafter's slot", ops.Attention, rename)])
    if not drafter.slots:
        return drafter
    [slot] = drafter.slots
    assert isinstance(slot, ops.KVSlot)
    [(_, k, v)] = (node.inputs for node in drafter.nodes if isinstance(node.op, ops.Attention))
    return Graph({**drafter.outputs, STORED: Node(ops.StoreKeys(slot), (k,) if slot.latent else (k, v), k.shape)})


def with_drafter(model: Graph, drafter: Graph, features: Features) -> Graph:
    """Both graphs as one."""
    nodes = {**{node.name: node for node in model.nodes}, **model.outputs}
    if missing := set(features.names) - nodes.keys():
        raise GraphError(f"the drafter reads {min(missing)}, which the model lacks")
    read = [nodes[name] for name in features.names]
    outputs = dict(model.outputs)
    if STORED in drafter.outputs:
        rows = next(node for node in model.nodes if node.op == _OUTPUT_ROWS)
        whole = {node: _for_every_token(node) for node in read if node.dynamic_axis == Axis.OUTPUTS}
        outputs = _substituted(model, {node: g.get_rows(whole[node], rows) for node in whole})
        read = [whole.get(node, node) for node in read]
    fused = features.fuse(read)
    if fused.row_size != drafter.inputs[PREVIOUS].row_size:
        raise GraphError("the drafter was made for a model of another width")
    outputs[FEATURES] = g.reshape(fused, (fused.shape[0], -1))
    leaves = {node.op: node for node in model.nodes if not node.inputs}
    shared = {node: leaves[node.op] for node in drafter.nodes if not node.inputs and node.op in leaves}
    return Graph(outputs | _substituted(drafter, shared))


def _for_every_token(root: Node) -> Node:
    """A model's last layer computes only the rows that are wanted. This is `root` without that saving."""
    whole: dict[Node, Node] = {}
    for node in in_order([root]):
        if node.dynamic_axis != Axis.OUTPUTS or node.op == _OUTPUT_ROWS:
            whole[node] = node
        elif isinstance(node.op, ops.GetRows) and node.inputs[1].op == _OUTPUT_ROWS:
            whole[node] = node.inputs[0]
        else:
            inputs = tuple(whole[source] for source in node.inputs)
            whole[node] = replace(node, inputs=inputs, shape=(Axis.TOKENS, *node.shape[1:]))
    return whole[root]


def _substituted(graph: Graph, stand_ins: Mapping[Node, Node]) -> dict[str, Node]:
    return dict(rewrite(graph, [Pass("substitute", ops.Op, lambda node, _: stand_ins.get(node))]).outputs)
