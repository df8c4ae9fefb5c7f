"""A whole graph, as backends read it."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property

from ovenbird.base.errors import GraphError
from ovenbird.graph import ops
from ovenbird.graph.node import Node

DRAFTER = "draft."  # begins the keys of a drafter's inputs, outputs and slots, where a graph holds a model and one


class Graph:
    """A computation graph: named outputs and all that they depend on. `nodes` has every node after its inputs."""

    def __init__(self, outputs: Mapping[str, Node]) -> None:
        if not outputs:
            raise GraphError("a graph needs an output")
        self.outputs: Mapping[str, Node] = dict(outputs)
        self.nodes = in_order(outputs.values())
        self.inputs: Mapping[str, Node] = self._find_inputs()
        self.slots = self._find_slots()

    @cached_property
    def weights(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if isinstance(node.op, ops.Weight))

    @cached_property
    def readers(self) -> Mapping[Node, tuple[Node, ...]]:
        """The nodes that take each node as an input, once for each time that they do."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                readers[source].append(node)
        return {node: tuple(found) for node, found in readers.items()}

    def has_one_reader(self, node: Node) -> bool:
        """Whether `node` may be absorbed by the node that reads it."""
        return len(self.readers[node]) == 1 and node not in self.outputs.values()

    def for_outputs(self, keys: Iterable[str]) -> "Graph":
        """What a run for these outputs computes. A run of the model advances all of its cache, needed or not."""
        wanted = Graph({key: self.outputs[key] for key in keys})
        if all(key.startswith(DRAFTER) for key in wanted.outputs):
            return wanted
        model = in_order(node for key, node in self.outputs.items() if not key.startswith(DRAFTER))
        stateful = [node for node in model if getattr(node.op, "slot", None) and node not in wanted.readers]
        return Graph({**wanted.outputs, **{f"\0{index}": node for index, node in enumerate(stateful)}})

    @cached_property
    def digest(self) -> str:
        """A hash of the ops, their wiring and the weights' values. Names are left out."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        digest = hashlib.sha256(repr({key: numbers[node] for key, node in self.outputs.items()}).encode())
        for node in self.nodes:
            op = (node.op.tensor.type.name, node.op.tensor.digest) if isinstance(node.op, ops.Weight) else node.op
            digest.update(repr((op, [numbers[source] for source in node.inputs], node.shape, node.dtype)).encode())
        return digest.hexdigest()

    def _find_inputs(self) -> dict[str, Node]:
        inputs: dict[str, Node] = {}
        for node in self.nodes:
            if isinstance(node.op, ops.Input) and inputs.setdefault(node.op.key, node) is not node:
                raise GraphError(f"two inputs have the key {node.op.key!r}")
        return inputs

    def _find_slots(self) -> tuple[ops.Slot, ...]:
        owners: dict[str, tuple[ops.Slot, tuple[Node, ...]]] = {}
        for node in self.nodes:
            if isinstance(node.op, ops.StoreKeys) or not getattr(node.op, "stores", True):
                continue
            if slot := getattr(node.op, "slot", None):
                written = node.inputs[1:3] if isinstance(slot, ops.KVSlot) else (node,)
                if owners.setdefault(slot.key, (slot, written)) != (slot, written):
                    raise GraphError(f"two ops keep different values under the cache key {slot.key!r}")
        return tuple(slot for slot, _ in owners.values())


def in_order(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The roots and all that they depend on, each node after its inputs."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:  # a deep model would overflow Python's stack
        node, inputs_done = stack.pop()
        if inputs_done:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return tuple(done)
