"""The plan of a GGUF file that is to be made from a checkpoint. Matrices are read only when they are written."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ovenbird.base.errors import ModelError
from ovenbird.formats.derived import PIECE_VALUES, Derived, has_blocks, widened, with_columns, with_rows
from ovenbird.formats.tensor import Tensor, TensorType, row_bytes
from ovenbird.models.convert import prediction
from ovenbird.models.convert.config import Config
from ovenbird.models.reader import MAX_LAYERS

log = logging.getLogger(__name__)

Rearrange = Callable[[np.ndarray], np.ndarray]

_PREFIXES = re.compile(
    r"(?:(?:model|thinker|language_model|text_model|llm|transformer|backbone|bert|roberta|mpnet|distilbert|lfm2)\.)*"
)
_IN_LAYER = re.compile(r"(?:layers?|h|encoder\.layers?)\.(\d{1,9})\.(.+)")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(.+)")
_SUFFIXES = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
_BUFFERS = ("inv_freq", "attn.bias", "attn.masked_bias", "position_ids", "token_type_ids")
_OTHER_PARTS = re.compile(
    r"""(vision|visual|audio|image|video|perception|embed_vision|embed_audio)[._]  # towers
      | (multi_modal_projector|mm_projector|connector)\.                         # and their projectors
      | (mtp|masked_embedding)[._]                                               # heads that draft tokens
      | (v_head|multiple_choice_head|pooler)\.                                   # heads for training
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Planned:
    """A tensor of `shape`, made of the rows of `sources`, each of which goes through `rearrange` first.

    Only floats can be rearranged at will, so that widens a quantised source. `formats.derived` has moves that do not.
    """

    shape: tuple[int, ...]
    sources: tuple[Tensor, ...]
    rearrange: Rearrange | None = None

    def __post_init__(self) -> None:
        if self.rearrange and has_blocks(self.sources[0]):
            object.__setattr__(self, "sources", tuple(map(widened, self.sources)))

    @classmethod
    def of(cls, tensor: Tensor) -> "Planned":
        return cls(tensor.shape, (tensor,))

    @property
    def type(self) -> TensorType:
        return self.sources[0].type

    def pieces(self) -> Iterator[Tensor]:
        """The rows, a few megabytes at a time. The memory of one piece is given back before the next comes."""
        for source in self.sources:
            tensor = source
            if self.rearrange:
                words = source.data.view(np.uint32 if source.type == TensorType.F32 else np.uint16)
                moved = np.ascontiguousarray(self.rearrange(words.reshape(source.shape)))
                tensor = Tensor(source.name, source.type, moved.shape, moved.reshape(-1).view(np.uint8))
            yield from tensor.pieces(max(PIECE_VALUES // tensor.shape[-1], 1))

    def to_array(self) -> np.ndarray:
        return np.concatenate([piece.to_array() for piece in self.pieces()], axis=None).reshape(self.shape)

    def equals(self, other: "Planned") -> bool:
        alike = (self.shape, self.type) == (other.shape, other.type)
        return alike and all(map(_same_piece, self.pieces(), other.pieces()))

    def outline(self, name: str) -> Tensor:
        """A tensor with the right shape, to check the plan with. Its values are right unless it is computed."""
        size = math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1])
        if len(self.sources) == 1 and self.sources[0].nbytes == size:
            return Tensor(name, self.type, self.shape, self.sources[0].stored)
        return Tensor(name, self.type, self.shape, np.broadcast_to(np.uint8(0), size))


def _same_piece(a: Tensor, b: Tensor) -> bool:
    return np.array_equal(a.to_array(), b.to_array()) if has_blocks(a) else np.array_equal(a.data, b.data)


def matrices_of(stack: Tensor) -> tuple[Tensor, ...]:
    """The matrices of [count, rows, columns], without a copy."""
    count, rows, _ = stack.shape
    return tuple(stack.slice_rows(index * rows, (index + 1) * rows) for index in range(count))


class Conversion:
    """The plan of a GGUF file, made from a checkpoint.

    An architecture's `convert` reads `config`, and fills `metadata` (without its own name) and `tensors`.
    """

    def __init__(self, config: Config, checkpoint: Mapping[str, Tensor], *, keeps_drafter: bool = False) -> None:
        self.config = config
        self.layers = config.count(config.spelling("n_layer", "n_layers", "num_hidden_layers"), most=MAX_LAYERS)
        self.metadata: dict[str, Any] = {"block_count": self.layers}
        self.tensors: dict[str, Planned] = {}
        with_drafter = prediction.with_prediction_layer(checkpoint, self.layers) if keeps_drafter else None
        self.has_drafter = with_drafter is not None
        self._checkpoint = with_drafter or checkpoint

    def copy_counts(self, keys: Mapping[str, str]) -> None:
        """Set each metadata key to a field of the configuration."""
        self.metadata |= {key: self.config.count(field) for key, field in keys.items()}

    def copy_numbers(self, keys: Mapping[str, str]) -> None:
        self.metadata |= {key: self.config.number(field) for key, field in keys.items()}

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a tensor, named without a wrapper's prefix."""
        return any(_PREFIXES.sub("", full_name, count=1) == name for full_name in self._checkpoint)

    def rename(
        self,
        names: Mapping[str, str],
        unused_heads: tuple[str, ...] = (),
        *,
        prefix: str = "",
        buffers: tuple[str, ...] = (),
    ) -> None:
        """Take the checkpoint's tensors under GGUF's names.

        Keys leave out a wrapper's prefix, the layer and the expert's number. A key that is not a whole name stands
        for a module, whose weight and bias keep their suffix. Any other tensor means a variant that we would get wrong,
        unless it belongs to a tower, a drafter, or one of the `unused_heads`, given as the starts of their names.
        `prefix` is the architecture's own, and `buffers` has the endings of its names for what is no weight.
        """
        names = {**prediction.NAMES, **names}
        experts: dict[str, dict[int, Tensor]] = {}
        predictors = self.config.count("num_nextn_predict_layers", 0, least=0)  # layers that only draft tokens
        for full_name, tensor in self._checkpoint.items():
            name = _PREFIXES.sub("", full_name.removeprefix(prefix), count=1)
            name = name.replace("midlayer.", "layers.0.")  # as EAGLE-3 calls its only one
            block = ""
            if layer := _IN_LAYER.fullmatch(name):
                if self.layers + self.has_drafter <= int(layer[1]) < self.layers + predictors:
                    continue
                name = layer[2]
                block = f"blk.{int(layer[1])}."
            if expert := _ONE_EXPERT.fullmatch(name):
                name = f"{expert[1]}.{expert[3]}"
            module, _, suffix = name.rpartition(".")
            target = f"{names[module]}.{_SUFFIXES[suffix]}" if module in names and suffix in _SUFFIXES else None
            target = names.get(name, target)
            if target is None:
                is_other_part = not layer and (_OTHER_PARTS.match(name) or name.startswith(unused_heads))
                if not (is_other_part or name.endswith(_BUFFERS + buffers)):
                    raise self.config.unsupported(f"a model with the tensor {full_name}")
                log.debug("%s is left out", full_name)
            elif 0 in tensor.shape:
                raise self.config.damaged(f"the tensor {full_name} is empty")
            elif expert:
                experts.setdefault(block + target, {})[int(expert[2])] = tensor
            else:
                self.tensors[block + target] = Planned.of(tensor)
        for name, numbered in experts.items():
            self.tensors[name] = self._stacked(name, numbered)

    def check_switch(self, key: str, *endings: str) -> None:
        """The flag `key` says whether the model has the tensors whose names end so. A missing bias is zero."""
        found = [name for ending in endings for name in self.named(ending)]
        is_on = self.config.flag(key, False)
        if found and not is_on:
            source = self.tensors[found[0]].sources[0]
            raise self.config.damaged(f"{key} is not set, but it has the tensor {source.name}")
        if is_on and not found and not endings[0].endswith(".bias"):
            raise self.config.damaged(f"{key} is set, but the tensor that becomes {endings[0]} is missing")

    def add(self, name: str, values: ArrayLike) -> None:
        self.tensors[name] = Planned.of(Tensor.from_array(name, np.asarray(values)))

    def update(self, ending: str, change: Rearrange) -> None:
        """Compute new float32 values for the small tensors whose names end so."""
        for name in self.named(ending):
            try:
                with np.errstate(all="ignore"):
                    self.add(name, change(self.tensors[name].to_array()))
            except ValueError as error:
                raise self._misshapen(name) from error

    def reorder(self, ending: str, length: int, order: Callable[[int], np.ndarray], axis: int = 0) -> None:
        """Put the rows, or the columns, of the tensors whose names end so in a new order. There must be `length`."""
        for name in self.named(ending):
            planned = self.tensors[name]
            if len(planned.sources) > 1 or planned.shape[axis] != length:
                raise self._misshapen(name)
            if has_blocks(source := planned.sources[0]):
                move = with_rows if axis == 0 else with_columns
                self.tensors[name] = Planned.of(move(source, order(length)))
            else:
                self.tensors[name] = replace(planned, rearrange=lambda values: values.take(order(length), axis))

    def transpose(self, ending: str) -> None:
        """For the matrices of a Conv1D, which are [in, out]. A quantised one is read as [out, in] already."""
        for name in self.named(ending):
            planned = self.tensors[name]
            if not isinstance(planned.sources[0], Derived):
                self.tensors[name] = Planned(planned.shape[::-1], planned.sources, np.transpose)

    def split_rows(self, name: str, rows: Mapping[str, int]) -> None:
        """Part each layer's matrix `name` into matrices with these names and numbers of rows."""
        for full_name in self.named(name):
            source = self.take(full_name, sum(rows.values()), None)
            start = 0
            for part, count in rows.items():
                self.tensors[full_name.removesuffix(name) + part] = Planned.of(source.slice_rows(start, start + count))
                start += count

    def take(self, name: str, *shape: int | None) -> Tensor:
        """Remove a tensor from the plan, to make others of it. It must have this shape; `None` is any length."""
        if name not in self.tensors:
            raise self.config.damaged(f"the tensor that becomes {name} is missing")
        source, *others = self.tensors[name].sources
        fits = len(shape) == len(source.shape) and all(n in (None, m) for n, m in zip(shape, source.shape, strict=True))
        if others or not fits:
            raise self._misshapen(name)
        del self.tensors[name]
        return source

    def split_experts(self) -> None:
        """Part gates and ups that a checkpoint keeps in one tensor, which llama.cpp reads for few architectures."""
        for name in self.named("ffn_gate_up_exps.weight"):
            fused = self.tensors[name]
            if len(fused.sources) > 1 or len(fused.shape) != 3 or fused.shape[1] % 2:
                raise self._misshapen(name)
            count, rows, width = fused.shape
            size = rows // 2
            halves = tuple(fused.sources[0].slice_rows(half * size, (half + 1) * size) for half in range(2 * count))
            for index, part in enumerate(("gate", "up")):
                self.tensors[name.replace("gate_up", part)] = Planned((count, size, width), halves[index::2])
            del self.tensors[name]

    def named(self, ending: str) -> list[str]:
        return [name for name in self.tensors if name.endswith(ending)]

    def _stacked(self, name: str, numbered: Mapping[int, Tensor]) -> Planned:
        parts = tuple(numbered[number] for number in sorted(numbered))
        if any(map(has_blocks, parts)) and len({part.type for part in parts}) > 1:  # some experts were left unquantised
            parts = tuple(map(widened, parts))
        if max(numbered) != len(parts) - 1 or len({(part.type, part.shape) for part in parts}) > 1:
            raise self.config.damaged(f"the experts of {name} are incomplete or unlike each other")
        return Planned((len(parts), *parts[0].shape), parts)

    def _misshapen(self, name: str) -> ModelError:
        source = self.tensors[name].sources[0]
        return self.config.damaged(f"its sizes contradict the shape {list(source.shape)} of {source.name}")
