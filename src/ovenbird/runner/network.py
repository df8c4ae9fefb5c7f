"""What a runner needs to know of a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ovenbird.backends import DEFAULT_CHUNK, resident_bytes
from ovenbird.backends.program import Program
from ovenbird.base.options import Options
from ovenbird.formats.open_file import FileStamp, OpenFile
from ovenbird.graph import Graph, Node
from ovenbird.graph.passes.long_rope import LongRope
from ovenbird.models.drafter import BuiltDrafter


@dataclass(frozen=True, kw_only=True, eq=False)
class Network:
    """A neural network that is ready to compile. A LiteRT bundle brings its own program, and has no graph."""

    compile: Callable[[Options], Program]
    graph: Graph | None = None
    inputs: Mapping[str, Node] = field(default_factory=dict)  # what a program with no graph takes for each token
    files: tuple[OpenFile, ...] = ()  # the user's files that weights are still read from
    stamps: tuple[FileStamp, ...] = ()  # of all the files that it was made from
    path: Path | None = None  # of what the user opened, with links resolved
    vocabulary_size: int
    width: int
    causal: bool = True
    long_rope: LongRope | None = None
    drafter: BuiltDrafter | None = None  # its own, which `compile` then includes

    @property
    def resident_bytes(self) -> int:
        """The memory that the weights take once compiled, if there is room for them all."""
        if self.graph is None:
            return sum(file.size for file in self.files)
        return resident_bytes(self.drafter.attached_to(self.graph) if self.drafter else self.graph)

    def digests(self) -> list[str]:
        """Hashes that cover every weight and op. The first call may have to read all of the model's files."""
        if self.graph is None:
            return [file.digest for file in self.files]
        return [part.graph.digest for part in (self, self.long_rope, self.drafter) if part and part.graph]

    def working_bytes(self, options: Options) -> int:
        """About what a step's activations and the tokenizer's tables take."""
        activations = 16 * 4 * (options.chunk_size or DEFAULT_CHUNK) * self.width
        return min(activations + 256 * self.vocabulary_size, self.resident_bytes // 4)

    def chunk_size(self, options: Options) -> int | None:
        """The most tokens in one step."""
        return options.chunk_size

    def check_unchanged(self) -> None:
        """Raise `ModelChangedError` if the model's file was written to since it was opened. It takes a microsecond."""
        for file in self.files:
            file.check_unchanged()

    def files_changed(self) -> bool:
        return any(stamp.changed() for stamp in self.stamps) or any(file.changed() for file in self.files)
