"""Feeding tokens to signatures of fixed lengths."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ovenbird.base.options import Options
from ovenbird.litert.backend.caches import LOCAL_MASK, MASK
from ovenbird.litert.backend.decoder import EMBEDDINGS, PARAMETERS, POSITIONS, TOKENS, Decoder, Step
from ovenbird.litert.backend.native import Call
from ovenbird.litert.backend.prepared import bind

# Every call reads all the weights, which takes about as long as computing this many more tokens.
_CALL_COST = 6
# What a mask holds for a position that is seen, and for one that is not: low, but with room to add a score.
_MASK_VALUES = {np.bool_: (True, False), np.float32: (0.0, -2.4e38), np.float16: (0.0, -45824.0)}


def plan(count: int, room: int, lengths: Sequence[int], call_cost: int = _CALL_COST) -> list[int]:
    """The lengths of the calls that take `count` tokens soonest. `lengths` ascend from 1; the last call may be padded.

    Padding must stay within the `room` left in the cache: LiteRT would slide the call back over earlier rows.
    """
    if not count:
        return []
    filled = max(length for length in lengths if length <= count)
    calls, rest = divmod(count, filled)
    split = [filled] * calls + plan(rest, room - calls * filled, lengths, call_cost)
    padded = [[length] for length in lengths if count < length <= room]
    return min([split, *padded], key=lambda chosen: sum(chosen) + call_cost * len(chosen))


class Rows(NamedTuple):
    """Consecutive tokens from `position` on. `features` stand in for the embeddings of those that are a medium's."""

    position: int
    tokens: Sequence[int]
    is_medium: np.ndarray
    features: np.ndarray
    two_way: bool = False  # they see each other

    def part(self, start: int, stop: int, *, two_way: bool = False) -> "Rows":
        rows = slice(start, stop)
        return Rows(self.position + start, self.tokens[rows], self.is_medium[rows], self.features[rows], two_way)


class Stage:
    """One signature of the decoder, with the embedders that fill its inputs."""

    def __init__(self, decoder: Decoder, step: Step, call: Call, embedders: Mapping[str, Call]) -> None:
        self.key = step.key
        self.length = step.length
        self.call = call
        self._caches = decoder.caches
        self._executor = decoder.graphs.executor
        self._embedders = embedders

    def run(self, rows: Rows) -> None:
        """Padding counts as tokens. It writes rows after the last, which nothing sees before they are written again."""
        count = len(rows.tokens)
        padded = [*rows.tokens, *[0] * (self.length - count)]
        positions = range(rows.position, rows.position + self.length)
        last_seen = [max(position, positions[count - 1]) for position in positions] if rows.two_way else positions
        for name, array in self.call.inputs.items():
            if name in TOKENS:
                array.flat[:] = padded
            elif name in POSITIONS:
                array.flat[:] = positions
            elif name == PARAMETERS:
                array.flat[:3] = positions.start, positions.stop, positions.stop
            elif name in MASK:
                _fill_mask(array[0, 0], last_seen if self._executor.two_way_globally else positions)
            elif name in LOCAL_MASK:
                self._fill_local_mask(
                    array[0, 0], positions, last_seen if self._executor.two_way_locally else positions
                )
            elif name in self._embedders:
                _embed(self._embedders[name], np.array(padded), array)
        if rows.is_medium.any():
            embeddings = self.call.inputs[EMBEDDINGS].reshape(self.length, -1)[:count]
            embeddings[rows.is_medium] = rows.features[rows.is_medium]
        self.call.run()

    def _fill_local_mask(self, mask: np.ndarray, positions: range, last_seen: Sequence[int]) -> None:
        """Its columns are the cache's rows after this call, or those before it and then the call's own tokens."""
        size = self._caches.ring or self._caches.capacity
        has_own = mask.shape[1] > size
        newest = positions.start - 1 if has_own else positions.stop - 1
        held = newest - (newest - np.arange(size)) % size  # the position in each row, or a negative number
        columns = np.concatenate([held, positions]) if has_own else held
        is_near = np.abs(columns - np.array(positions)[:, None]) < self._caches.window
        is_seen = is_near & (columns >= 0) & (columns <= np.array(last_seen)[:, None])
        mask[:] = np.where(is_seen, *_MASK_VALUES[mask.dtype.type])


def _fill_mask(mask: np.ndarray, last_seen: Sequence[int]) -> None:
    seen, unseen = _MASK_VALUES[mask.dtype.type]
    for row, last in zip(mask, last_seen, strict=True):
        row[: last + 1] = seen
        row[last + 1 :] = unseen


def _embed(embedder: Call, tokens: np.ndarray, target: np.ndarray) -> None:
    [ids] = embedder.inputs.values()
    [result] = embedder.outputs.values()
    for some, rows in zip(tokens.reshape(-1, ids.size), target.reshape(-1, result.size), strict=True):
        ids.flat[:] = some
        embedder.run()
        rows[:] = result.ravel()


def load_stages(decoder: Decoder, steps: Sequence[Step], options: Options) -> list[Stage]:
    # A ring buffer is not updated in place: attention still needs the rows that a prefill replaces.
    in_place = {name: not tensor.is_ring for name, tensor in decoder.caches.tensors.items()}
    calls = bind(decoder.graphs.decoder, {step.key for step in steps}, options, in_place)
    embedders = {
        name: bind(model, keys, options)
        for name, model in decoder.graphs.embedders.items()
        if (keys := {step.embedders[name] for step in steps if name in step.embedders})
    }
    return [
        Stage(decoder, step, calls[step.key], {name: embedders[name][key] for name, key in step.embedders.items()})
        for step in steps
    ]
