"""What every weight format is read into: GGUF's metadata keys and tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import Tensor


@dataclass(frozen=True, eq=False)
class ModelFile:
    """A model's metadata and tensors, whatever format they came from.

    Metadata values are Python scalars, NumPy arrays of numbers, or sequences of strings or of further arrays. They
    come from an untrusted file, so whoever reads one checks its type and range. `digest` returns a hash of the
    file's content, the same on every machine; the first call may have to read all of it.
    """

    path: Path
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    digest: Callable[[], str] = field(repr=False)

    @cached_property
    def files(self) -> tuple[OpenFile, ...]:
        """The user's files that the tensors are still to be read from."""
        return tuple(dict.fromkeys(tensor.file for tensor in self.tensors.values() if tensor.file))

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()
