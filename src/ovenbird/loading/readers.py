"""From a name or a path to a model that is ready to compile, through the reader of its format."""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from ovenbird.backends.program import Program
from ovenbird.base.disk_cache import owned_by
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.formats.open_file import FileStamp
from ovenbird.loading.model import Model
from ovenbird.loading.model_formats import CHECKPOINT, Format
from ovenbird.loading.ollama.chat import template_of
from ovenbird.loading.sources import Source, locate
from ovenbird.vocabulary.vocabulary import Vocabulary

Template = str | dict[str, str] | None


class Reader(Protocol):
    """The functions of a module that opens one format of language model."""

    def load(self, source: Source, options: Options) -> Model: ...

    def load_vocabulary(self, source: Source) -> Vocabulary: ...

    def describe(self, source: Source, options: Options) -> dict[str, Any]:
        """What `inspect` shows."""

    def prepare(self, source: Source, options: Options) -> None:
        """Do ahead of time whatever conversion the first start would."""


def load_model(model: str | os.PathLike[str], options: Options) -> Model:
    """Find, fetch and convert as needed, and build the graph. No weight is read."""
    source = locate(model)
    stamps = source.stamps()  # first, so that a file replaced during the load counts as changed
    with opening(source, options) as reader:
        loaded = _as_told(reader.load(source, options), source)

    def compile_model(options: Options) -> Program:
        loaded.check_unchanged()
        with owned_by(source.path):
            return loaded.compile(options)

    projector = Path(options.mmproj).expanduser() if options.mmproj else loaded.projector
    if options.mmproj and loaded.file is None:
        raise OptionError(f"{source.path} is {source.format.noun}, which takes no mmproj", field="mmproj")
    if projector and projector != source.path:
        stamps += (FileStamp(projector),)
    return replace(loaded, compile=compile_model, projector=projector, stamps=stamps, path=source.path.resolve())


def load_vocabulary(model: str | os.PathLike[str]) -> Vocabulary:
    source = locate(model, must_run=False)
    has_tokenizer = any((source.path / name).exists() for name in ("tokenizer.json", "tekken.json"))  # perhaps no model
    return _reader_of(CHECKPOINT if has_tokenizer else source.format, source.path).load_vocabulary(source)


@contextmanager
def opening(source: Source, options: Options) -> Iterator[Reader]:
    """The reader of the source's format. What it adds to the disk cache is noted as a copy of that model."""
    reader = _reader_of(source.format, source.path)
    if options.quantize is not None and not source.format.quantizable:
        raise OptionError(f"quantize applies to checkpoints, and {source.path} is {source.format.noun}; leave it out")
    with owned_by(source.path):
        yield reader


def describe_source(source: Source, options: Options) -> dict[str, Any]:
    with opening(source, options) as reader:
        return reader.describe(source, options)


def chat_template_of(source: Source, metadata: Mapping[str, Any], own: Template) -> Template:
    """The template of a model whose file has this one as its `own`."""
    if source.named and "chat_template" in source.named.keys:
        return source.named.keys["chat_template"]
    modelfile = source.modelfile()
    return template_of(modelfile, metadata, own) if modelfile.template or modelfile.renderer else own


def _as_told(model: Model, source: Source) -> Model:
    """With what its Modelfile and its named model say."""
    named = source.named
    return replace(
        model,
        alias=named.name if named else None,
        chat_template=chat_template_of(source, model.metadata, model.chat_template),
        preamble=source.modelfile().preamble or model.preamble,
        defaults={**model.defaults, **(named.settings if named else {})},
    )


def _reader_of(format: Format, path: Path) -> Reader:
    if format.reader is None:
        raise ModelError(f"{path} is {format.noun}; use `ovenbird transcribe` or ovenbird.Transcriber")
    return importlib.import_module(format.reader)
