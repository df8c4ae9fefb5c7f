"""The inputs and outputs of a translated model, and the inputs that the host works out for each step.

Masks and RoPE's angles are made here: one of each serves all layers, and float16 could not hold a position.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from ovenbird.backends.cache import group_slots
from ovenbird.graph import Axis, Graph, Node, ops

UNUSED = -1  # the position of a row that is only padding
FAR_AHEAD = 2**30  # the offset of such a row from any query
REAL_TOKENS = "real_tokens"


class Keeping(StrEnum):
    """Where a model finds the keys and values of earlier steps. Recurrent states are variables or else are fed."""

    PAGES = "pages"  # in pools that paged attention reads and writes in place
    FED = "fed"  # in inputs, with the new rows as outputs
    VARIABLES = "variables"  # inside the request


@dataclass(frozen=True)
class Form:
    """One way to translate a graph. The lengths are None where they are dynamic."""

    keeping: Keeping
    tokens: int | None = None
    outputs: int | None = None
    past: int | None = None

    def length(self, axis: Axis) -> int | None:
        return self.tokens if axis == Axis.TOKENS else self.outputs


def input_port(key: str) -> str:
    return f"input.{key}"


def past_port(array: str) -> str:
    return f"past.{array}"


def pool_port(array: str) -> str:
    return f"pool.{array}"


def mask_port(window: int | None, causal: bool) -> str:
    return f"mask.{window or ('causal' if causal else 'all')}"


def offsets_port(window: int | None) -> str:
    return f"offsets.{window or 'all'}"


def block_ports(op: ops.Attention) -> list[str]:
    return [f"{name}.{op.block_size}.{op.blocks_kept}" for name in ("block_ends", "key_blocks", "unfinished")]


def new_arrays(graph: Graph, keeping: Keeping) -> list[str]:
    """The arrays of the cache whose new rows or states follow the graph's own outputs, in that order."""
    groups = group_slots(graph.slots) if keeping != Keeping.VARIABLES else ()
    return [name for group in groups if group.recurrent or keeping == Keeping.FED for name in group.arrays]


def cached_attentions(graph: Graph) -> list[ops.Attention]:
    return [node.op for node in graph.nodes if isinstance(node.op, ops.Attention) and node.op.slot]


def masks(kinds: Iterable[bool], window: int | None, queries: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
    """What to add to the scores [queries, keys], for each of `kinds`: causal or not. Both arrays hold positions."""
    age = queries[:, None] - keys
    near = (keys != UNUSED) & (age < window if window else True)
    seen = np.float32(0)
    hidden = np.float32(-np.inf)
    return {mask_port(window, causal): np.where(near & ((age >= 0) | (not causal)), seen, hidden) for causal in kinds}


def needs_offsets(op: ops.Attention) -> bool:
    is_bounded = op.radius is not None or bool(op.within) or op.chunked
    return is_bounded or not {"relative_bias", "lookahead"}.isdisjoint(op.extras)


def offsets(window: int | None, queries: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
    """[queries, keys]: each key's position minus each query's."""
    return {offsets_port(window): np.where(keys == UNUSED, FAR_AHEAD, keys - queries[:, None]).astype(np.int32)}


def block_count(op: ops.Attention, keys: int) -> int:
    return max(-(-keys // op.block_size), op.blocks_kept)


def blocks(op: ops.Attention, queries: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
    """For sparse attention: the key that ends each block, each key's block, and the blocks unfinished at each query."""
    count = block_count(op, len(keys))
    used = np.flatnonzero(keys != UNUSED)
    key_at = np.zeros(count * op.block_size, np.int32)
    key_at[keys[used]] = used
    ends = np.arange(op.block_size - 1, len(key_at), op.block_size)
    arrays = key_at[ends], keys.clip(0) // op.block_size, ends > queries[:, None]
    return {port: array.astype(np.int32) for port, array in zip(block_ports(op), arrays, strict=True)}


class Rotation:
    """RoPE on heads of `size` values, as x * cos(angles) * cos_gain + x[partners] * sin(angles) * sin_gain.

    `source` is the port that has the positions, if the host knows them and so can work out the tables.
    """

    def __init__(self, op: ops.Rope, size: int, source: str | None, number: int) -> None:
        self.source = source
        self.axes = np.zeros(size, int)
        pairs = len(op.frequencies)
        first = np.arange(pairs) * (2 if op.interleaved else 1)
        second = first + (1 if op.interleaved else pairs)
        self.partners = np.arange(size)
        self.frequencies = np.zeros(size)
        self.cos_gain = np.ones(size)
        self.sin_gain = np.zeros(size)
        for own, other, sign in (first, second, -1), (second, first, 1):
            self.partners[own] = other
            self.frequencies[own] = op.frequencies
            self.axes[own] = op.axes or 0
            self.cos_gain[own] = op.magnitude
            self.sin_gain[own] = sign * op.magnitude
        self.ports = (f"cos.{number}", f"sin.{number}")

    def tables(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        angles = positions.reshape(len(positions), 1, -1)[..., self.axes] * self.frequencies
        tables = np.cos(angles) * self.cos_gain, np.sin(angles) * self.sin_gain
        return {port: table.astype(np.float32) for port, table in zip(self.ports, tables, strict=True)}


def rotations(graph: Graph) -> dict[Node, Rotation]:
    """The rotation of each RoPE node. Nodes that turn alike share one."""
    distinct: dict[tuple[ops.Rope, int, str | None], Rotation] = {}
    found = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Rope):
            if (kind := (node.op, node.dim(-1), _host_port(node.inputs[1]))) not in distinct:
                distinct[kind] = Rotation(*kind, len(distinct))
            found[node] = distinct[kind]
    return found


def _host_port(positions: Node) -> str | None:
    match positions.op:
        case ops.BatchInput("positions"):
            return "positions"
        case ops.Input(key) if positions.dynamic_axis == Axis.TOKENS:
            return input_port(key)
    return None
