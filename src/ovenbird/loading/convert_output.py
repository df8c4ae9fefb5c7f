"""Writing a planned GGUF file, a few megabytes of weights at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovenbird.base.options import Options
from ovenbird.formats.gguf_header import Encoded
from ovenbird.formats.gguf_writer import Entry, Progress, write_gguf
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.models.convert.conversion import Planned
from ovenbird.models.convert.storing import storable
from ovenbird.quantise.mixes import Mix, choose_types, find_mix

_QUANTISATION_VERSION = 2  # of the blocks' layouts, which GGUF files name


@dataclass(frozen=True)
class FilePlan:
    """What a GGUF file is to hold. `float32` has parts of the names of further matrices that are never quantised."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, Planned]
    float32: tuple[str, ...] = ()
    encoded: Mapping[str, Encoded] = field(default_factory=dict)  # values of `metadata` as their file had them

    def types(self, mix: Mix | None, *, calibrated: bool = False) -> dict[str, TensorType]:
        return choose_types(mix, self.metadata, self.tensors, self.float32, calibrated=calibrated)

    def entries(self, types: Mapping[str, TensorType]) -> dict[str, Entry]:
        return {name: Entry(types[name], planned.shape) for name, planned in self.tensors.items()}

    def labelled(self, entries: Mapping[str, Entry], mix: Mix | None) -> dict[str, Any]:
        """The metadata, with the keys that say how the file is quantised: by its `mix`, or its commonest type."""
        file_type = mix.file_type if mix else _commonest_file_type(entries)
        labels = {"general.file_type": int(file_type), "general.quantization_version": _QUANTISATION_VERSION}
        return {**self.metadata, **labels}

    def header_values(self, entries: Mapping[str, Entry], mix: Mix | None) -> dict[str, Any]:
        return {key: self.encoded.get(key, value) for key, value in self.labelled(entries, mix).items()}

    def write(
        self,
        target: Path,
        types: Mapping[str, TensorType],
        mix: Mix | None,
        options: Options,
        progress: Progress | None = None,
        *,
        for_cache: bool = False,
    ) -> None:
        """Write `target` whole or not at all. Each tensor is rounded to its type, unless it has that already.

        Only a file `for_cache` may have types that llama.cpp does not read.
        """
        from ovenbird.quantise.importance import guess_guide
        from ovenbird.quantise.rounding import Guide, Rounder

        tensors, types = storable(self.tensors, types, for_cache)

        def pieces() -> Iterator[tuple[Tensor, TensorType, Guide | None]]:
            for name, planned in tensors.items():
                guide = guess_guide(name, tensors)
                for piece in planned.pieces():
                    yield piece, types[name], guide

        # A saved session names its weights, so an engine's own copy as Q4_0 to Q8_0 must never change.
        rounder = Rounder(options, searches=not (for_cache and mix is not None and mix.output == TensorType.Q8_0))
        entries = replace(self, tensors=tensors).entries(types)
        write_gguf(target, self.header_values(entries, mix), entries, rounder.encode(pieces()), progress)


def chosen_type(quantize: str | None) -> Mix | None:
    return None if quantize is None else find_mix(quantize)


def write_planned(
    target: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Planned],
    mix: Mix | None,
    progress: Progress | None,
    float32: tuple[str, ...] = (),
    options: Options | None = None,
) -> None:
    """Write a `FilePlan` of these parts in the types of `mix`. `options` give the threads and the cache."""
    plan = FilePlan(metadata, tensors, float32)
    plan.write(target, plan.types(mix), mix, options or Options(), progress)


def _commonest_file_type(entries: Mapping[str, Entry]) -> int:
    from gguf import LlamaFileType  # slow to import

    sizes: Counter[TensorType] = Counter()
    for entry in entries.values():
        sizes[entry.type] += entry.nbytes if len(entry.shape) > 1 else 0
    name = sizes.most_common(1)[0][0].name
    labels = LlamaFileType.__members__
    spellings = (f"ALL_{name}", f"MOSTLY_{name}", f"MOSTLY_{name}_M", f"MOSTLY_{name}_MOE", "GUESSED")
    return next(labels[spelling] for spelling in spellings if spelling in labels)
