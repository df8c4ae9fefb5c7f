"""Choosing each matrix's type, so that a file of a given size departs least from the original.

Each matrix is rounded once, alone, and the *harm* is measured: the Kullback-Leibler divergence of the model's
predictions from the original's. Small harms add up, and each grows with its matrix's weighted squared error. So that
one measurement, and the errors of a few rows in each type, give the harm of every choice.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovenbird.backends.program import Arrays
from ovenbird.base.options import Options
from ovenbird.formats.gguf_writer import Entry, Progress
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType
from ovenbird.graph import Graph
from ovenbird.quantise.calibration import gather, looked_up, part_of
from ovenbird.quantise.divergence import Predictions
from ovenbird.quantise.grids import GRIDS
from ovenbird.quantise.rounding import Guide, Rounder
from ovenbird.quantise.stages import CompiledStage, Stage, Tapes, cut_into_stages

Harms = dict[str, dict[TensorType, float]]  # by a matrix's name and its type

_TRIAL_TYPE = TensorType.Q4_0
_TRIAL_TOKENS = 128  # each matrix's trial takes them through all the later layers
_SCORED_TOKENS = 96
_TRIAL_SEQUENCES = 4  # for the statistics with which the trials are rounded
_SAMPLE_ROWS = 32


class _Step(NamedTuple):
    """A change of one matrix to a larger type. The best sorts first."""

    harm_per_byte: float
    name: str
    kind: TensorType


def choices(shape: tuple[int, ...]) -> dict[TensorType, int]:
    """The types that can hold a matrix, and its size in each."""
    return {kind: Entry(kind, shape).padded_bytes for kind in GRIDS if shape[-1] % BLOCK_SIZES[kind][0] == 0}


def measurable(graph: Graph, names: Collection[str]) -> set[str]:
    """Those of the matrices that the graph multiplies by or looks up."""
    products = (product for stage in cut_into_stages(graph, names) for product in stage.products)
    return {matrix.name for product in products for matrix in product.matrices} | looked_up(graph) & set(names)


def allot(harms: Harms, shapes: Mapping[str, tuple[int, ...]], room: int) -> dict[str, TensorType]:
    """Types that fit in `room` bytes. All start at their smallest, and the step that saves most for a byte is next."""
    sizes = {name: choices(shapes[name]) for name in harms}
    chosen = {name: min(sizes[name], key=lambda kind: (sizes[name][kind], harms[name][kind])) for name in harms}
    room -= sum(sizes[name][kind] for name, kind in chosen.items())

    def best_step(name: str) -> list[_Step]:
        now = chosen[name]
        steps = [
            _Step((harms[name][kind] - harms[name][now]) / (size - sizes[name][now]), name, kind)
            for kind, size in sizes[name].items()
            if 0 < size - sizes[name][now] <= room and harms[name][kind] < harms[name][now]
        ]
        return sorted(steps)[:1]

    steps = sorted(step for name in harms for step in best_step(name))
    while steps:
        _, name, kind = heapq.heappop(steps)
        growth = sizes[name][kind] - sizes[name][chosen[name]]
        if growth <= room:
            room -= growth
            chosen[name] = kind
        for step in best_step(name):
            heapq.heappush(steps, step)
    return chosen


@dataclass
class _Trial:
    """A text on its way through a model in which one use of one matrix is rounded, and then the harm of that."""

    name: str
    losses: Mapping[TensorType, float]
    values: Arrays
    harm: float = 0.0

    def run(self, compiled: CompiledStage, tokens: list[int], expected: Predictions | None) -> None:
        self.values = _run(compiled, tokens, self.values)
        if expected:
            self.harm = float(expected.divergences(self.values["logits"]).mean())
            self.values = {}


def measure_harms(
    graph: Graph, sequences: np.ndarray, names: Collection[str], folder: Path, options: Options, progress: Progress
) -> Harms:
    """The harm of each of the graph's matrices in `names`. A tied table's is that of both of its uses."""
    tokens = sequences[-1, :_TRIAL_TOKENS].tolist()
    sequences = sequences[: max(1, len(sequences) - 1)][:_TRIAL_SEQUENCES]  # the trials' text is new to them
    stages = cut_into_stages(graph, names)
    rounder = Rounder(options)
    tables = looked_up(graph) & set(names)
    work = [_size(stage, names) * turn // len(stages) for turn, stage in enumerate(stages, 1)]
    tapes: Tapes = {}
    values: Arrays = {}
    trials: list[_Trial] = []
    for turn, stage in enumerate(stages):
        progress(sum(work[:turn]), sum(work))
        with stage.compiled({}, sequences.shape[1], options) as compiled:
            next_tapes = compiled.advance(sequences, tapes, folder) if stage.kept else {}
            next_values = _run(compiled, tokens, values)
            expected = Predictions(next_values["logits"]) if "logits" in next_values else None
            for trial in trials:
                trial.run(compiled, tokens, expected)
        for matrix, losses in _rounded_for_trials(stage, tapes, tables, rounder):
            trials.append(_Trial(matrix.name, losses, values))
            with stage.compiled({matrix.name: matrix}, len(tokens), options) as compiled:
                trials[-1].run(compiled, tokens, expected)
        tapes = next_tapes
        values = next_values
    progress(sum(work), sum(work))

    harms: Harms = {}
    for trial in trials:
        harm = harms.setdefault(trial.name, dict.fromkeys(trial.losses, 0.0))
        for kind, loss in trial.losses.items():
            harm[kind] += trial.harm * loss / (trial.losses[_TRIAL_TYPE] or 1)
    return harms


def _run(compiled: CompiledStage, tokens: list[int], values: Arrays) -> Arrays:
    results = compiled.run(tokens, values, min(_SCORED_TOKENS, len(tokens)))
    kept = {key: array for key, array in values.items() if key in compiled.stage.kept}
    return kept | {key: array.copy() for key, array in results.items()}


def _size(stage: Stage, names: Collection[str]) -> int:
    return sum(tensor.nbytes for name, tensor in stage.weights.items() if name in names)


def _rounded_for_trials(
    stage: Stage, tapes: Tapes, tables: set[str], rounder: Rounder
) -> Iterator[tuple[Tensor, Mapping[TensorType, float]]]:
    """Each matrix that the stage is the first to use, rounded, and the loss of a sample of its rows in each type.

    Tables are taken out of `tables` as they come.
    """
    for name in sorted(tables & looked_up(stage.graph)):
        tables.remove(name)
        table = stage.weights[name]
        rounded = replace(table, type=_TRIAL_TYPE, stored=rounder.round(table, _TRIAL_TYPE).data, identity=None)
        yield rounded, _sample_losses(table, dict.fromkeys(choices(table.shape)), rounder)
    for product in stage.products:
        parts: dict[Tensor, list[np.ndarray]] = {matrix: [] for matrix in product.matrices}
        losses: dict[Tensor, Counter[TensorType]] = {matrix: Counter() for matrix in product.matrices}
        for expert, statistics in enumerate(gather(product, tapes)):
            guide_for = cache(statistics.guide)
            for matrix in product.matrices:
                part = part_of(matrix, expert)
                guides = {kind: guide_for(GRIDS[kind].group) for kind in choices(matrix.shape)}
                parts[matrix].append(rounder.round(part, _TRIAL_TYPE, guides[_TRIAL_TYPE]).data)
                losses[matrix].update(_sample_losses(part, guides, rounder))
        for matrix in product.matrices:
            yield _as_floats(matrix, parts.pop(matrix), rounder), losses[matrix]


def _sample_losses(
    matrix: Tensor, guides: Mapping[TensorType, Guide | None], rounder: Rounder
) -> dict[TensorType, float]:
    sample = matrix.take(np.linspace(0, matrix.rows - 1, min(_SAMPLE_ROWS, matrix.rows)).astype(int))
    sample = Tensor.from_array(matrix.name, sample.to_array())
    return {kind: rounder.search(sample, kind, guide).loss for kind, guide in guides.items()}


def _as_floats(matrix: Tensor, parts: Iterable[np.ndarray], rounder: Rounder) -> Tensor:
    """A product with quantised weights rounds its input too, a harm that does not shrink with a finer type."""
    rounded = Tensor(matrix.name, _TRIAL_TYPE, matrix.shape, np.concatenate(list(parts)))
    return Tensor(matrix.name, TensorType.F16, matrix.shape, rounder.round(rounded, TensorType.F16).data)
