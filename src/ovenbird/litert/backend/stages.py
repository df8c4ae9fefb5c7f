"""Feeding tokens to signatures of fixed lengths."""

from collections.abc import Mapping, Sequence

import numpy as np

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import Options
from ovenbird.litert.backend.decoder import MASK, POSITIONS, TOKENS, Decoder, Step
from ovenbird.litert.backend.native import Call
from ovenbird.litert.backend.prepared import open_graph
from ovenbird.litert.formats.flat import damaged
from ovenbird.litert.formats.tflite import FlatModel

# Every call reads all the weights, which takes about as long as computing this many more tokens.
_CALL_COST = 6
# What a mask holds for a position that is seen, and for one that is not: low, but with room to add a score.
_MASK_VALUES = {np.bool_: (True, False), np.float32: (0.0, -2.4e38), np.float16: (0.0, -45824.0)}


def plan(count: int, room: int, lengths: Sequence[int]) -> list[int]:
    """The lengths of the calls that take `count` tokens soonest. `lengths` ascend from 1; the last call may be padded.

    Padding must stay within the `room` left in the cache: LiteRT would slide the call back over earlier rows.
    """
    if not count:
        return []
    filled = max(length for length in lengths if length <= count)
    calls, rest = divmod(count, filled)
    split = [filled] * calls + plan(rest, room - calls * filled, lengths)
    padded = [[length] for length in lengths if count < length <= room]
    return min([split, *padded], key=lambda chosen: sum(chosen) + _CALL_COST * len(chosen))


class Stage:
    """One signature of the decoder, with the embedders that fill its inputs."""

    def __init__(self, step: Step, call: Call, embedders: Mapping[str, Call]) -> None:
        self.key = step.key
        self.length = step.length
        self.call = call
        self._embedders = [(embedder, call.inputs[name]) for name, embedder in embedders.items()]
        self._tokens, self._positions, self._masks = (
            [call.inputs[name] for name in names if name in call.inputs] for names in (TOKENS, POSITIONS, MASK)
        )

    def run(self, tokens: Sequence[int], position: int) -> None:
        """Padding writes rows after the last token's, where nothing looks before they are written again."""
        padded = [*tokens, *[0] * (self.length - len(tokens))]
        positions = range(position, position + self.length)
        for array in self._tokens:
            array.flat[:] = padded
        for array in self._positions:
            array.flat[:] = positions
        for mask in self._masks:
            seen, unseen = _MASK_VALUES[mask.dtype.type]
            for row, last in enumerate(positions):
                mask[0, 0, row, : last + 1] = seen
                mask[0, 0, row, last + 1 :] = unseen
        for embedder, target in self._embedders:
            _embed(embedder, np.array(padded), target)
        self.call.run()


def _embed(embedder: Call, tokens: np.ndarray, target: np.ndarray) -> None:
    [ids] = embedder.inputs.values()
    [result] = embedder.outputs.values()
    for some, rows in zip(tokens.reshape(-1, ids.size), target.reshape(-1, result.size), strict=True):
        ids.flat[:] = some
        embedder.run()
        rows[:] = result.ravel()


def load_stages(decoder: Decoder, steps: Sequence[Step], options: Options) -> list[Stage]:
    calls = _bind(decoder.graphs.decoder, {step.key for step in steps}, options)
    embedders = {
        name: _bind(model, keys, options)
        for name, model in decoder.graphs.embedders.items()
        if (keys := {step.embedders[name] for step in steps if name in step.embedders})
    }
    return [
        Stage(step, calls[step.key], {name: embedders[name][key] for name, key in step.embedders.items()})
        for step in steps
    ]


def _bind(model: FlatModel, keys: set[str], options: Options) -> dict[str, Call]:
    graph = open_graph(model.section, sorted(keys), DiskCache(options.cache_folder), options.thread_count)
    calls = {key: graph.bind(key) for key in keys}
    for key, call in calls.items():
        for arrays, ports in zip((call.inputs, call.outputs), model.signatures[key], strict=True):
            if {name: (array.dtype.name, array.shape) for name, array in arrays.items()} != ports:
                raise damaged(
                    model.section.file.path, f"the signature {key} does not compute the shapes that it declares"
                )
    return calls
