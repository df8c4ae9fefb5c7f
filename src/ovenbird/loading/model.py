"""From a name or a path to a model that is ready to compile."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovenbird.backends import compile_graph, resident_bytes
from ovenbird.backends.program import Program
from ovenbird.base.disk_cache import owned_by
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.chat.template.chat_template import template_source
from ovenbird.formats.mapped import MappedFile, reading
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph
from ovenbird.loading.model_formats import CHECKPOINT, Reader
from ovenbird.loading.sources import Source, locate
from ovenbird.models import build_model
from ovenbird.models.head import Head
from ovenbird.vocabulary.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# The settings that a model may recommend, with the least and the greatest value of each.
_SAMPLING = {
    "temperature": (0, 1000),
    "top_k": (0, 1 << 31),
    "top_p": (0.001, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.001, 1000),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
    "max_tokens": (1, 1 << 30),
    "seed": (0, 1 << 62),
}
_WHOLE_NUMBERS = ("top_k", "max_tokens", "seed")
_GGUF_SPELLINGS = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}  # under `general.sampling`


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """`defaults` holds the sampling settings that the model recommends. A bundle has no `graph` and no `file`."""

    name: str
    trained_context: int
    context_length: int
    vocabulary_size: int
    width: int
    vocabulary: Vocabulary
    chat_template: str | dict[str, str] | None = field(repr=False)
    digest: Callable[[], str]
    compile: Callable[[Options], Program]
    graph: Graph | None = None
    file: ModelFile | None = None
    causal: bool = True
    head: Head = field(default_factory=Head)
    defaults: Mapping[str, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    preamble: tuple[Mapping[str, str], ...] = ()  # messages that open every conversation
    projector: Path | None = None  # the file or checkpoint that has its vision tower
    mapped: tuple[MappedFile, ...] = ()  # the user's files that weights are still read from

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.file.metadata if self.file else {}

    @property
    def can_generate(self) -> bool:
        """A causal model that was made for embeddings may have no logits."""
        return self.causal and (self.graph is None or "logits" in self.graph.outputs)

    @property
    def resident_bytes(self) -> int:
        """The memory that the weights take once compiled, if there is room for them all."""
        return resident_bytes(self.graph) if self.graph else sum(len(file.data) for file in self.mapped)

    def check_unchanged(self) -> None:
        """Raise a `ModelError` if the model's file was written to since it was opened. It takes a microsecond."""
        for file in self.mapped:
            file.check_unchanged()

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.mapped)


def load_model(model: str | os.PathLike[str], options: Options) -> Model:
    """Find, fetch and convert as needed, and build the graph. No weight is read."""
    source = locate(model)
    with opening(source, options) as reader:
        loaded = reader.load(source, options)

    def compile_model(options: Options) -> Program:
        with owned_by(source.path), loaded.reading():
            return loaded.compile(options)

    projector = Path(options.mmproj).expanduser() if options.mmproj else loaded.projector
    if options.mmproj and loaded.file is None:
        raise OptionError(f"{source.path} is {source.format.noun}, which takes no mmproj", field="mmproj")
    return replace(loaded, compile=compile_model, projector=projector)


def load_vocabulary(model: str | os.PathLike[str]) -> Vocabulary:
    source = locate(model)
    if (source.path / "tokenizer.json").exists():  # a tokenizer may be published without a model
        return CHECKPOINT.import_reader(source.path).load_vocabulary(source)
    return source.reader.load_vocabulary(source)


@contextmanager
def opening(source: Source, options: Options) -> Iterator[Reader]:
    """The reader of the source's format. What it adds to the disk cache is noted as a copy of that model."""
    reader = source.reader
    if options.quantize is not None and not source.format.quantizable:
        raise OptionError(f"quantize applies to checkpoints, and {source.path} is {source.format.noun}; leave it out")
    with owned_by(source.path):
        yield reader


def sampling_defaults(name: str, recommended: Mapping[str, Any]) -> dict[str, float]:
    """The usable ones among the settings that a model recommends. A bad one is no reason to refuse the model."""
    defaults: dict[str, float] = {}
    for setting, (low, high) in _SAMPLING.items():
        if (value := recommended.get(setting)) is None:
            continue
        if type(value) not in (int, float) or not low <= value <= high:
            log.warning("%s recommends %s=%.40r, which cannot be used; the usual default applies", name, setting, value)
        elif setting in _WHOLE_NUMBERS:
            defaults[setting] = int(value)
        else:
            defaults[setting] = float(f"{value:.6g}")  # 0.7, not 0.69999999
    return defaults


def model_from_file(name: str, file: ModelFile, options: Options, vocabulary: Vocabulary | None = None) -> Model:
    """The model that a file's metadata describes. `vocabulary` is for a format that keeps it elsewhere."""
    if "adapter.type" in file.metadata:
        raise ModelError(f"{file.path} is an adapter; open its base model and give this file as `lora`")
    built = build_model(file, options.context_length)
    keys = {setting: f"general.sampling.{_GGUF_SPELLINGS.get(setting, setting)}" for setting in _SAMPLING}
    recommended = {setting: file.metadata.get(key) for setting, key in keys.items()}
    return Model(
        name=name,
        graph=built.graph,
        file=file,
        trained_context=built.trained_context,
        context_length=built.context_length,
        vocabulary_size=built.vocabulary_size,
        width=built.width,
        causal=built.causal,
        head=built.head,
        vocabulary=vocabulary or Vocabulary.from_metadata(file.metadata, str(file.path)),
        chat_template=template_source(file.metadata),
        defaults=sampling_defaults(name, recommended),
        digest=file.digest,
        mapped=file.mapped,
        compile=lambda options: compile_graph(built.graph, options, built.context_length),
    )
