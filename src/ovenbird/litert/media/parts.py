"""The graphs that make up an encoder: the encoder proper, its adapter, and the embedding of an end token."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ovenbird.base.errors import ModelError, StateError
from ovenbird.base.options import Options
from ovenbird.litert.backend.decoder import Decoder, check_buffers
from ovenbird.litert.formats.tflite import FlatModel, Port

if TYPE_CHECKING:
    from ovenbird.litert.backend.native import Call

_ROWS = "features"  # the output of a graph that has several


class Part(NamedTuple):
    """A signature of one of those graphs, and the name of the output that has its rows."""

    model: FlatModel
    key: str
    output: str

    @property
    def inputs(self) -> Mapping[str, Port]:
        return self.model.signatures[self.key].inputs

    @property
    def outputs(self) -> Mapping[str, Port]:
        return self.model.signatures[self.key].outputs

    @property
    def rows(self) -> int:
        return self.outputs[self.output].shape[-2]

    @property
    def width(self) -> int:
        return self.outputs[self.output].shape[-1]

    def check_feeds(self, decoder: Decoder) -> None:
        if self.width != decoder.embedding_width:
            raise self.model.unsupported(f"rows of {self.width} values, which the decoder does not take")

    def unknown_inputs(self) -> ModelError:
        described = ", ".join(f"{name} {list(port.shape)}" for name, port in self.inputs.items())
        return self.model.unsupported(f"the inputs {described:.200}")


def parts_of(decoder: Decoder, section: str) -> list[Part]:
    """The signatures of one of the bundle's sections, from the fewest rows up. There are none if it is absent."""
    if section not in decoder.graphs.media:
        return []
    model = FlatModel.read(decoder.graphs.media[section])
    model.check_ends()
    parts = []
    for key, (_, outputs) in model.signatures.items():
        check_buffers(model, key)
        names = [_ROWS] if _ROWS in outputs else list(outputs)
        if len(names) != 1 or len(outputs[names[0]].shape) < 2:
            raise model.unsupported(f"no one output of rows in {key}")
        parts.append(Part(model, key, names[0]))
    if not parts:
        raise model.unsupported("no signature")
    return sorted(parts, key=lambda part: part.rows)


class RunningParts:
    """An encoder's parts, compiled, until this is closed."""

    def __init__(self, parts: Iterable[Part | None], options: Options) -> None:
        from ovenbird.litert.backend.prepared import bind

        self._calls = {part: bind(part.model, [part.key], options)[part.key] for part in parts if part}

    def __getitem__(self, part: Part) -> "Call":
        if (call := self._calls.get(part)) is None:
            raise StateError("the engine is closed")
        return call

    def run(self, part: Part) -> np.ndarray:
        """Its rows, for what its inputs hold now."""
        call = self[part]
        try:
            call.run()
        except RuntimeError as error:
            raise ModelError(f"{part.model.section.file.path}: LiteRT failed in {part.key} ({error})") from error
        return call.outputs[part.output].reshape(-1, part.width).astype(np.float32)

    def close(self) -> None:
        self._calls.clear()
