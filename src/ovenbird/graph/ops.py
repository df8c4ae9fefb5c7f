"""Every op, as a frozen value that holds its typed attributes. The builder function of the same name defines it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeVar

from ovenbird.formats.tensor import Tensor

T = TypeVar("T")
UnaryFunction = Literal[
    "silu", "gelu", "gelu_erf", "relu", "sigmoid", "tanh", "softplus", "exp", "round_f16", "abs", "sqrt"
]
BinaryFunction = Literal["add", "sub", "mul", "div"]
BatchField = Literal["tokens", "positions", "output_rows"]
AttentionInput = Literal["sinks", "relative_bias", "lookahead", "index_queries", "index_keys", "bounds"]


def _optional(default: Any) -> Any:
    """An attribute that counts only where it is set. Saved sessions hold a graph's digest, which must not change."""
    return field(default=default, metadata={"optional": True})


def attributes(value: Any) -> dict[str, Any]:
    """The attributes of an op or a slot, without the optional ones that are not set."""
    pairs = ((each, getattr(value, each.name)) for each in fields(value))
    return {each.name: given for each, given in pairs if not (each.metadata and given == each.default)}


def _describe(value: Any) -> str:
    return f"{type(value).__name__}({', '.join(f'{name}={given!r}' for name, given in attributes(value).items())})"


@dataclass(frozen=True)
class KVSlot:
    """One layer's keys and values, as float16. A token sees the last `window` positions, its own included.

    A `latent` slot keeps only keys, whose first `value_size` columns are also the values. For sparse attention, each
    token has an index key of `index_size` too.
    """

    key: str
    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    latent: bool = _optional(False)
    index_size: int = _optional(0)

    __repr__ = _describe

    @property
    def arrays(self) -> dict[str, tuple[int, int]]:
        """The name of each array that the cache keeps, and the shape of one token's row in it."""
        shapes = {f"{self.key}.keys": (self.heads, self.key_size)}
        if not self.latent:
            shapes[f"{self.key}.values"] = (self.heads, self.value_size)
        if self.index_size:
            shapes[f"{self.key}.index"] = (1, self.index_size)
        return shapes


@dataclass(frozen=True)
class StateSlot:
    """One layer's recurrent state: float32 of `shape` for each sequence, zero before its first token."""

    key: str
    shape: tuple[int, ...]


Slot = KVSlot | StateSlot


@dataclass(frozen=True)
class Op:
    """An operation: what a node does with its inputs."""

    is_view: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The op's name as ggml spells it, such as `mul_mat`."""
        return getattr(self, "function", None) or re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()


# Leaves


@dataclass(frozen=True)
class Weight(Op):
    """A constant tensor."""

    tensor: Tensor


@dataclass(frozen=True)
class Input(Op):
    """An array that each run is given, or that is `held` from an earlier one."""

    key: str
    held: bool = False


@dataclass(frozen=True)
class BatchInput(Op):
    """One of the batch's own arrays of integers."""

    field: BatchField


# Arithmetic


@dataclass(frozen=True)
class Unary(Op):
    """A function of each value."""

    function: UnaryFunction


@dataclass(frozen=True)
class Binary(Op):
    """A function of each pair of values, with broadcasting."""

    function: BinaryFunction


@dataclass(frozen=True)
class Scale(Op):
    """The map x * factor + bias."""

    factor: float
    bias: float = 0.0


@dataclass(frozen=True)
class Clamp(Op):
    """A limit on each value."""

    low: float
    high: float


@dataclass(frozen=True)
class RmsNorm(Op):
    """The division of each row by its root mean square."""

    epsilon: float


@dataclass(frozen=True)
class Norm(Op):
    """Layer normalisation, with no learned scale or bias."""

    epsilon: float


@dataclass(frozen=True)
class SoftMax(Op):
    """The softmax of each row."""


@dataclass(frozen=True)
class SumRows(Op):
    """The sum of each row."""


# Products


@dataclass(frozen=True)
class MulMat(Op):
    """A matrix product."""


@dataclass(frozen=True)
class MulMatId(Op):
    """A product of each row with the experts' matrices that were chosen for it."""


@dataclass(frozen=True)
class Sweep:
    """The path of a convolution's kernel over its input, with one entry per spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def positions(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(lengths, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + 2 * pad - step * (size - 1) - 1) // stride + 1 for n, size, stride, pad, step in axes)


@dataclass(frozen=True)
class Im2col(Op):
    """The patches that a convolution would multiply, as rows."""

    sweep: Sweep


@dataclass(frozen=True)
class Conv(Op):
    """A convolution."""

    sweep: Sweep


# Indexing


@dataclass(frozen=True)
class GetRows(Op):
    """A look-up of rows in a table."""


@dataclass(frozen=True)
class TopK(Op):
    """The indices of each row's largest values."""


@dataclass(frozen=True)
class Take(Op):
    """The values of each row at given indices."""


@dataclass(frozen=True)
class HeadIds(Op):
    """The number of each head, for each row."""


# Along the sequence


@dataclass(frozen=True)
class Rope(Op):
    """A rotary position embedding (RoPE)."""

    frequencies: tuple[float, ...]
    interleaved: bool
    magnitude: float = 1.0
    axes: tuple[int, ...] = _optional(())

    __repr__ = _describe


@dataclass(frozen=True)
class Attention(Op):
    """Scaled dot-product attention. `extras` names the inputs that follow q, k and v."""

    scale: float
    slot: KVSlot | None
    causal: bool
    soft_cap: float | None = None
    radius: int | None = _optional(None)
    extras: tuple[AttentionInput, ...] = _optional(())
    bias_start: int = _optional(0)
    block_size: int = _optional(0)
    blocks_kept: int = _optional(0)
    within: range | None = _optional(None)
    chunked: bool = _optional(False)
    stores: bool = _optional(True)  # if not, q is the only input, and it reads a slot that another op fills

    __repr__ = _describe

    def by_name(self, extras: Sequence[T]) -> dict[AttentionInput, T]:
        return dict(zip(self.extras, extras, strict=True))


@dataclass(frozen=True)
class StoreKeys(Op):
    """The half of attention that fills the cache. Its inputs are the slot's arrays, and it gives the first."""

    slot: KVSlot


@dataclass(frozen=True)
class NgramIds(Op):
    """The hashes of the latest tokens, as rows of a table."""

    slot: StateSlot
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    separator: int


@dataclass(frozen=True)
class SsmConv(Op):
    """A causal convolution of each channel along the sequence."""

    slot: StateSlot


@dataclass(frozen=True)
class SsmScan(Op):
    """The state-space recurrence of Mamba-2."""

    slot: StateSlot


@dataclass(frozen=True)
class GatedDeltaNet(Op):
    """The gated delta rule, a linear attention."""

    slot: StateSlot


# Layout


@dataclass(frozen=True)
class Reshape(Op):
    """A view with another shape."""

    is_view = True


@dataclass(frozen=True)
class Permute(Op):
    """A view with the axes in another order."""

    is_view = True
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Slice(Op):
    """A view of a range of one axis."""

    is_view = True
    axis: int
    start: int


@dataclass(frozen=True)
class View(Op):
    """A view of any strided window."""

    is_view = True
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Concat(Op):
    """Several tensors joined along an axis."""

    axis: int


@dataclass(frozen=True)
class Write(Op):
    """A tensor with a strided window of it replaced."""

    strides: tuple[int, ...]
    offset: int
