"""Rounding a model stage by stage, so that on a text its results stay close to the original's.

The text goes through two models side by side: the original, and the one that is quantised so far. Each matrix is
rounded for the inputs that it will really meet, and towards the results that the original gives.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.base.options import Options
from ovenbird.formats.gguf_writer import Entry, Progress
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Graph, ops
from ovenbird.quantise.grids import GRIDS
from ovenbird.quantise.journal import Journal
from ovenbird.quantise.rounding import Guide, Rounder
from ovenbird.quantise.stages import Product, Tapes, cut_into_stages
from ovenbird.quantise.statistics import Statistics, token_weights

log = logging.getLogger(__name__)

_BATCH_SEQUENCES = 4
_SLAB_VALUES = 1 << 22  # of a matrix that are corrected at a time


def calibrate(
    graph: Graph,
    sequences: np.ndarray,
    entries: Mapping[str, Entry],
    journal: Journal,
    options: Options,
    progress: Progress,
) -> dict[str, Tensor]:
    """Round the graph's matrices to the types of their `entries`. `sequences` has a row of tokens for each.

    A table that is only looked up has no inputs to learn from, and is rounded by itself.
    """
    rounder = Rounder(options)
    stages = cut_into_stages(graph, entries)
    turns = {m.name: turn for turn, stage in enumerate(stages) for p in stage.products for m in p.matrices}
    for turn, stage in enumerate(stages):
        turns |= {name: turn for name in stage.weights if name in entries and name not in turns}
    tables = looked_up(graph)
    total = sum(entries[name].nbytes for name in turns)
    length = sequences.shape[1]

    done, (original, quantised) = journal.resume()
    if done:
        log.warning("the calibration goes on from step %d of %d", done + 1, len(stages))
    for turn, stage in enumerate(stages[done:], done):
        progress(sum(entries[name].nbytes for name in turns if turns[name] < turn), total)
        alone = {name for name in turns if turns[name] == turn}
        for product in stage.products:
            # A tied table is also looked up, where a correction for the logits would do harm.
            towards = None if any(matrix.name in tables for matrix in product.matrices) else original
            for name, data in _round_product(product, entries, quantised, towards, rounder).items():
                journal.put(name, data)
                alone.remove(name)
        for name in alone:
            journal.put(name, rounder.round(stage.weights[name], entries[name].type).data)
        if stage.kept:
            with stage.compiled({}, length, options) as compiled:
                original = compiled.advance(sequences, original, journal.folder)
            ready = journal.tensors([name for name in stage.weights if turns.get(name, len(stages)) <= turn])
            with stage.compiled(ready, length, options) as compiled:
                quantised = compiled.advance(sequences, quantised, journal.folder)
            journal.save_if_due(turn + 1, (original, quantised))
    progress(total, total)
    return journal.tensors(list(turns))


def looked_up(graph: Graph) -> set[str]:
    """The names of the tables whose rows are read one by one."""
    tables = (node.inputs[0].op for node in graph.nodes if isinstance(node.op, ops.GetRows))
    return {table.tensor.name for table in tables if isinstance(table, ops.Weight)}


def gather(product: Product, tapes: Tapes, original: Tapes | None = None) -> Iterator[Statistics]:
    """The statistics of each expert in turn, or the one of plain matrices. With `original`, those have the drift too.

    Experts have none: the two models may send a token to different ones.
    """
    each = _gather_for_experts(product, tapes) if product.experts else [_gather_plain(product, tapes, original)]
    for statistics in each:
        if not statistics.is_finite:
            raise ModelError(f"the inputs of {product.matrices[0].name} are not finite; the model is damaged")
        yield statistics


def part_of(matrix: Tensor, expert: int) -> Tensor:
    """An expert's rows. A plain matrix is its own only expert."""
    rows = matrix.shape[-2]
    return matrix.slice_rows(expert * rows, (expert + 1) * rows)


def _round_product(
    product: Product, entries: Mapping[str, Entry], tapes: Tapes, original: Tapes | None, rounder: Rounder
) -> dict[str, np.ndarray]:
    parts: dict[str, list[np.ndarray]] = {matrix.name: [] for matrix in product.matrices}
    for expert, statistics in enumerate(gather(product, tapes, original)):
        correction = statistics.correction()
        guide: Callable[[int], Guide] = cache(statistics.guide)
        for matrix in product.matrices:
            kind = entries[matrix.name].type
            for slab in _corrected(part_of(matrix, expert), correction, _drifts_in_results(product)):
                parts[matrix.name].append(rounder.round(slab, kind, guide(GRIDS[kind].group)).data)
    return {name: np.concatenate(found) for name, found in parts.items()}


def _drifts_in_results(product: Product) -> bool:
    """Whether drift is measured after the matrix. That takes in the residual's, and is less work for a narrow one."""
    first, *others = product.matrices
    return not others and (product.residual is not None or 2 * first.rows < first.shape[-1])


def _corrected(matrix: Tensor, correction: np.ndarray | None, in_results: bool) -> Iterator[Tensor]:
    if correction is None:
        yield matrix
        return
    rows = max(1, _SLAB_VALUES // matrix.shape[-1] // 32) * 32
    for start in range(0, matrix.rows, rows):
        values = matrix.slice_rows(start, start + rows).to_array()
        change = correction[start : start + rows] if in_results else values @ correction
        yield Tensor.from_array(matrix.name, values + change, TensorType.F32)


def _gather_plain(product: Product, tapes: Tapes, original: Tapes | None) -> Statistics:
    rows, width = product.matrices[0].shape
    statistics = Statistics(width)
    matrix = product.matrices[0].to_array() if original and _drifts_in_results(product) else None
    count = len(tapes[product.x])
    for part in _batches(count):
        x = tapes[product.x].rows(part, width)
        residuals = [tapes[product.residual].rows(part, rows)] if product.residual else []
        weights = token_weights(x, *residuals)
        weighted = x * weights
        statistics.add(weighted)
        if original:
            drift = original[product.x].rows(part, width) - x
            if matrix is not None:
                drift = drift @ matrix.T
            if product.residual:
                drift += original[product.residual].rows(part, rows) - residuals[0]
            statistics.add_drift(weighted, drift * weights, second_half=part.start >= count // 2)
    return statistics


def _batches(count: int) -> Iterator[range]:
    """The sequences, a few at a time. No batch has some of both halves."""
    for half in (range(count // 2), range(count // 2, count)):
        for start in range(0, len(half), _BATCH_SEQUENCES):
            yield half[start : start + _BATCH_SEQUENCES]


def _gather_for_experts(product: Product, tapes: Tapes) -> Iterator[Statistics]:
    """One expert's moments are in memory at a time, beside the inputs of all."""
    assert product.experts
    experts, _, width = product.matrices[0].shape
    x = np.concatenate(list(tapes[product.x]))
    ids = np.concatenate(list(tapes[product.experts]))
    for expert in range(experts):
        statistics = Statistics(width)
        tokens, choices = np.nonzero(ids == expert)
        if len(tokens):
            rows = x[tokens, choices % x.shape[1]]  # a token may have one row for all of its experts
            statistics.add(rows * token_weights(rows))
        yield statistics
