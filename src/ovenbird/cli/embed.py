"""`ovenbird embed`: a vector for each line of a file, in memory that does not grow with the file."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

import ovenbird
from ovenbird.base.errors import ContextOverflowError, InputError, OptionError
from ovenbird.base.files import atomic_path
from ovenbird.base.progress import reporter
from ovenbird.cli.flags import ENGINE, ModelArgument, with_flags, without
from ovenbird.cli.terminal import mode_for_result_of, note

if TYPE_CHECKING:
    import numpy as np

MAX_LINE_CHARACTERS = 1 << 24
_BATCH_LINES = 128
_BATCH_CHARACTERS = 1 << 17


@with_flags(options=without(ENGINE, "chat_template", "draft", "mmproj", "image_tokens"))
def embed(
    model: ModelArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="One text on each line; - for standard input.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .npy file, or JSON Lines. Default: standard output."),
    ] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut long lines at the model's own limit.")] = False,
    dimensions: Annotated[int | None, typer.Option(metavar="N", help="Keep the first N values of a vector.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="NAME", help="One of the model's own, such as query.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Turn each line of a file into a vector."""
    if output:
        _check_output(output, file)
    with _opened(file) as source, ovenbird.Engine(model, **options) as engine:
        settings: dict[str, Any] = {"truncate": truncate, "dimensions": dimensions, "prompt": prompt}
        width = engine.embed([], **settings).shape[1]  # which also checks the settings

        def checked_lines() -> Iterator[str]:
            for name, line in source.lines():
                _check_line(engine, name, line, truncate, prompt)
                yield line

        lines: Iterable[str] = checked_lines()
        if source.size:  # a bad line should not come to light after hours of work
            for _ in lines:
                pass
            source.rewind()
            lines = (line for _, line in source.lines())
        batches = (engine.embed(batch, **settings) for batch in source.with_progress(_batches(lines)))
        if output is None:
            _write_json_lines(sys.stdout.buffer, batches)
            return
        with atomic_path(output, mode_for_result_of(file)) as partial, partial.open("wb") as target:
            is_array = output.suffix.lower() == ".npy"
            count = _write_array(target, batches, width) if is_array else _write_json_lines(target, batches)
    note(f"{output}: {count:,} vectors of {width} values")


class _Source:
    """A text file or a pipe. Only a file has a `size`, and can be read twice."""

    def __init__(self, name: str, file: io.TextIOWrapper, size: int) -> None:
        self._name = name
        self._file = file
        self.size = size

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each line's name for errors, and its text."""
        for number in itertools.count(1):
            name = f"line {number:,} of {self._name}"
            try:
                line = self._file.readline(MAX_LINE_CHARACTERS + 1)
            except UnicodeDecodeError as error:
                raise InputError(f"{self._name} is not UTF-8 text; save it as UTF-8") from error
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(f"{name} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters; split it")
            if not line:
                return
            yield name, line.removesuffix("\n")

    def rewind(self) -> None:
        self._file.seek(0)

    def with_progress(self, batches: Iterable[list[str]]) -> Iterator[list[str]]:
        report = reporter(f"Embedding {self._name}")
        done = 0
        for batch in batches:
            if self.size:
                report(min(done, self.size - 1), self.size)
            yield batch
            done += sum(len(line.encode()) + 1 for line in batch)
        report(self.size, self.size)


@contextmanager
def _opened(name: str) -> Iterator[_Source]:
    if name == "-":
        yield _Source("standard input", io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig"), 0)
        return
    path = Path(name)
    try:
        file = path.open(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    with file:
        yield _Source(name, file, path.stat().st_size if path.is_file() else 0)


def _check_output(output: Path, source: str) -> None:
    if not output.parent.is_dir():
        raise OptionError(f"--output: there is no folder {output.parent}")
    if output.exists() and not output.is_file():
        raise OptionError(f"--output: {output} is not a plain file; leave the flag out to write to standard output")
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise OptionError(f"--output: {output} is the file to embed; name another")


def _check_line(engine: "ovenbird.Engine", name: str, line: str, truncate: bool, prompt: str | None) -> None:
    if truncate and line:
        return
    length = len(engine.embedding_tokens(line, prompt=prompt))
    if length > engine.context_length:
        sizes = f"needs {length:,} tokens and the context holds {engine.context_length:,}"
        raise ContextOverflowError(f"{name} {sizes}; split it or add --truncate")
    if not length:
        raise InputError(f"{name} is empty, and {engine.name} has no vector for that")


def _batches(lines: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for line in lines:
        batch.append(line)
        characters += len(line)
        if len(batch) == _BATCH_LINES or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _write_json_lines(target: BinaryIO, batches: Iterable["np.ndarray"]) -> int:
    count = 0
    for vectors in batches:
        for vector in vectors.tolist():
            values = ", ".join(f"{value:.9g}" for value in vector)  # nine digits bring a float32 back exactly
            target.write(f"[{values}]\n".encode())
        target.flush()
        count += len(vectors)
    return count


def _write_array(target: BinaryIO, batches: Iterable["np.ndarray"], width: int) -> int:
    """NumPy leaves room in the header for the number of rows to grow, so it is written again at the end."""
    from numpy.lib.format import write_array_header_1_0

    header = {"descr": "<f4", "fortran_order": False}
    write_array_header_1_0(target, header | {"shape": (0, width)})
    count = 0
    for vectors in batches:
        target.write(vectors.astype("<f4").tobytes())
        count += len(vectors)
    target.seek(0)
    write_array_header_1_0(target, header | {"shape": (count, width)})
    return count
