"""Rounding matrices to a type, in pieces, on as many threads as there are."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ovenbird.backends.cpu.compiler import Compiler, Routine
from ovenbird.backends.cpu.isa.choice import candidates
from ovenbird.backends.cpu.kernels.rounding import PANEL_ROWS, RoundPanels, ToPanels
from ovenbird.backends.shared.weights.blocks import Float
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import OptionError
from ovenbird.base.host import reserve
from ovenbird.base.options import Options
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.quantise.grids import GRIDS, pack

_PIECE_VALUES = 1 << 18


class Guide(NamedTuple):
    """How to round a matrix: its columns' order, how much each matters, and how its error moves the later ones.

    `RoundPanels` describes the arrays. Without `shares`, no error is fed back.
    """

    order: np.ndarray
    importance: np.ndarray
    shares: np.ndarray | None = None

    @classmethod
    def weighing(cls, importance: np.ndarray) -> "Guide":
        return cls(np.arange(len(importance), dtype=np.int32), importance.astype(np.float32))


class Rounded(NamedTuple):
    """Rows in their new type, and the sum of their squared errors, each weighted by its column's importance."""

    data: np.ndarray
    loss: float = 0.0


class Rounder:
    """The means to quantise on this processor. The result does not depend on the number of threads.

    Unless it `searches`, a scale follows from its block's extremes, which only the types from Q4_0 to Q8_0 allow.
    """

    def __init__(self, options: Options, *, searches: bool = True) -> None:
        self._options = options
        self._searches = searches

    def encode(self, pieces: Iterable[tuple[Tensor, TensorType, Guide | None]]) -> Iterator[np.ndarray]:
        """The bytes of each piece in the type that comes with it."""
        return (rounded.data for rounded in self._in_turn(pieces))

    def round(self, matrix: Tensor, kind: TensorType, guide: Guide | None = None) -> Rounded:
        rows = max(1, _PIECE_VALUES // (matrix.shape[-1] * PANEL_ROWS)) * PANEL_ROWS
        pieces = (matrix.slice_rows(start, start + rows) for start in range(0, matrix.rows, rows))
        results = list(self._in_turn((piece, kind, guide) for piece in pieces))
        return Rounded(np.concatenate([each.data for each in results]), sum(each.loss for each in results))

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(candidates()[0], DiskCache(self._options.cache_folder))

    def _in_turn(self, work: Iterable[tuple[Tensor, TensorType, Guide | None]]) -> Iterator[Rounded]:
        """The results in order. No more pieces are in memory than the threads can work on."""
        threads = self._options.thread_count
        waiting: deque[Future[Rounded]] = deque()
        with ThreadPoolExecutor(threads, "ovenbird-quantise") as pool:
            for piece, kind, guide in work:
                waiting.append(pool.submit(self._round_piece, piece, kind, guide))
                while len(waiting) > (0 if kind in FLOAT_TYPES else threads):  # a cast only waits for the disk
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

    def _round_piece(self, piece: Tensor, kind: TensorType, guide: Guide | None) -> Rounded:
        if kind == piece.type:
            return Rounded(piece.data)
        gains = kind != TensorType.Q8_0 or (guide is not None and guide.shares is not None)
        try:
            with np.errstate(over="raise", invalid="ignore"):
                if kind in FLOAT_TYPES or not (self._searches and gains):
                    return Rounded(Tensor.from_array(piece.name, piece.to_array(), kind).data)
                return self.search(piece, kind, guide)
        except FloatingPointError as error:
            raise OptionError(f"{piece.name} has values that {kind.name} cannot hold; leave quantize out") from error

    def search(self, piece: Tensor, kind: TensorType, guide: Guide | None) -> Rounded:
        """A few rows, on this thread. Raises `FloatingPointError` if the type cannot hold them."""
        guide = guide or Guide.weighing(np.ones(piece.shape[-1]))
        grid = GRIDS[kind]
        if piece.type not in FLOAT_TYPES:
            piece = Tensor.from_array(piece.name, piece.to_array())
        columns = piece.shape[-1]
        count = -(-piece.rows // PANEL_ROWS)
        encoding = ENCODINGS[piece.type.name]
        assert isinstance(encoding, Float)
        panels = np.empty((count, columns, PANEL_ROWS), np.float32)
        self._call(ToPanels(encoding), np.ascontiguousarray(piece.data), piece.rows, columns, panels)

        scratch = reserve(4 * (columns + 96) * PANEL_ROWS)
        levels = np.empty(panels.shape, np.int8)
        factors = np.empty((count, columns // grid.group, 2, PANEL_ROWS), np.float32)
        units = np.empty((count, columns // (grid.group * grid.groups), 2, PANEL_ROWS), np.float32)
        losses = np.empty(count * PANEL_ROWS, np.float32)
        routine = RoundPanels(grid, feeds_back=guide.shares is not None)
        self._call(routine, panels, count, columns, *guide, scratch, levels, factors, units, losses)
        if not np.isfinite(losses).all():
            raise FloatingPointError
        data = pack(kind, levels, factors, units)[: piece.rows]
        return Rounded(data.ravel(), float(losses[: piece.rows].sum(dtype=np.float64)))

    def _call(self, routine: Routine, *arguments: np.ndarray | int | None) -> None:
        """ctypes lets other threads run meanwhile."""
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(self._compiler.address(routine))
        function(*(each.ctypes.data if isinstance(each, np.ndarray) else each or 0 for each in arguments))
