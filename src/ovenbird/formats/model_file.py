"""What every weight format is read into: GGUF's metadata keys and tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovenbird.formats.mapped import MappedFile
from ovenbird.formats.tensor import Tensor


@dataclass(frozen=True, eq=False)
class ModelFile:
    """Metadata values are Python scalars, NumPy arrays of numbers, or sequences of strings or of further arrays.

    They come from an untrusted file, so whoever reads one checks its type and range. `digest` returns a hash of the
    file's content, the same on every machine; the first call may have to read all of it.
    """

    path: Path
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    digest: Callable[[], str] = field(repr=False)
    mapped: tuple[MappedFile, ...] = field(default=(), repr=False)  # the files that the tensors lie in

    def check_unchanged(self) -> None:
        for file in self.mapped:
            file.check_unchanged()
