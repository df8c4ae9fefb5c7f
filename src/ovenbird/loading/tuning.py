"""What a fine-tune changes in its base model, whatever format it came in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.fields import Fields
from ovenbird.formats.quants import FLOAT_TYPES, FORMATS
from ovenbird.formats.tensor import Tensor

MAX_RANK = 1024
TABLE = "token_embd.weight"
HEAD = "output.weight"


class Change(NamedTuple):
    """An addition of `up @ down` to a matrix."""

    down: np.ndarray
    up: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]


class Rows(NamedTuple):
    """New values for some tokens' rows."""

    tokens: np.ndarray
    values: np.ndarray


@dataclass
class Tuning:
    """A fine-tune's changes, by GGUF's names for the matrices. They apply in the order of the fields.

    `TABLE` is the embeddings as they are looked up and `HEAD` the matrix of the logits, even where the base ties them.
    """

    path: Path
    copies: dict[str, Tensor] = field(default_factory=dict)  # of the base's own, perhaps with rows for new tokens
    trained: dict[str, Tensor] = field(default_factory=dict)  # whole
    rows: dict[str, Rows] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    lengths: dict[str, np.ndarray] = field(default_factory=dict)  # DoRA's, to which each row is scaled

    def add(self, matrix: str, down: np.ndarray, up: np.ndarray, factor: float) -> None:
        with np.errstate(all="ignore"):
            up = up * np.float32(factor)
        self.check_finite(matrix, down, up)
        self.changes[matrix] = Change(down, up)

    def check_finite(self, matrix: str, *arrays: np.ndarray) -> None:
        if not all(np.isfinite(array).all() for array in arrays):  # even at scale 0 they would reach other sessions
            raise ModelError(f"{self.path}: the change to {matrix} has values that are not finite; it is damaged")

    def check_fits(self, matrix: str, shape: tuple[int, ...] | None, model: object) -> None:
        """`shape` is that of the matrix in the model, if it is there to be changed."""
        if shape is None:
            raise ModelError(
                f"{self.path} changes {matrix}, which {model} lacks or cannot adapt; is it the right base?"
            )
        found = self.changes[matrix].shape if matrix in self.changes else shape
        if rows := self.rows.get(matrix):
            found = (max(found[0], int(rows.tokens.max()) + 1), rows.values.shape[1])
        if found != shape or len(self.lengths.get(matrix, range(shape[0]))) != shape[0]:
            raise ModelError(f"{self.path} is for another model: its {matrix} is {found}, not {shape}")


def factor_pairs(
    fields: Fields, tensors: Mapping[str, Tensor], pattern: re.Pattern[str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each changed matrix's name, with its factors A and B. `pattern` finds the `matrix` and the `half` in a name."""
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        half = pattern.fullmatch(name)
        readable = tensor.type in FLOAT_TYPES or tensor.type in FORMATS
        if not half or len(tensor.shape) != 2 or not readable:
            raise fields.unsupported(f"an adapter with the {tensor.type.name} tensor {name}", "merge it with PEFT")
        halves[half["matrix"]][half["half"].lower()] = tensor
    for matrix, pair in halves.items():
        rank_axis = matrix == TABLE  # llama.cpp looks up A's rows, so it keeps that transposed
        shapes = [pair[half].shape for half in sorted(pair)]
        if len(pair) < 2 or shapes[0][rank_axis] != shapes[1][1] or 0 in shapes[0] + shapes[1]:
            raise fields.damaged(f"the factors of {matrix} are incomplete or of different ranks")
        if (rank := shapes[1][1]) > MAX_RANK:
            raise fields.unsupported(f"the rank {rank:,} of {matrix}", f"the limit is {MAX_RANK:,}")
        yield matrix, pair["a"].to_array().copy(), pair["b"].to_array()
