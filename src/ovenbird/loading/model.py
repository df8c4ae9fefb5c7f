"""A language model or a text encoder, as every format is read into it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovenbird.backends import DEFAULT_CHUNK, compile_graph
from ovenbird.base.errors import ModelError
from ovenbird.base.options import MAX_CONTEXT, Options
from ovenbird.chat.template.chat_template import template_source
from ovenbird.formats.fields import Fields
from ovenbird.formats.medium import Modality
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.token_rules import TokenRules, read_token_rules
from ovenbird.models import build_model
from ovenbird.models.architecture import Architecture
from ovenbird.models.drafter import is_drafter
from ovenbird.models.head import Head, read_strings
from ovenbird.runner.network import Network
from ovenbird.vocabulary.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_MAX_ENCODED_TOKENS = 8192

# The settings that a model may recommend, with the least and the greatest value of each.
_SAMPLING = {
    "temperature": (0, 1000),
    "top_k": (0, 1 << 31),
    "top_p": (0.001, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.001, 1000),
    "repeat_last_n": (-1, MAX_CONTEXT),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
    "max_tokens": (1, 1 << 30),
    "seed": (0, 1 << 62),
}
_WHOLE_NUMBERS = ("top_k", "repeat_last_n", "max_tokens", "seed")
# under `general.sampling`
_GGUF_SPELLINGS = {"temperature": "temp", "repeat_penalty": "penalty_repeat", "repeat_last_n": "penalty_last_n"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Model(Network):
    """A network with its vocabulary, its chat template and what it recommends. A bundle has no `file`."""

    name: str
    trained_context: int
    context_length: int
    vocabulary: Vocabulary
    chat_template: str | dict[str, str] | None = field(repr=False)
    digest: Callable[[], str]
    file: ModelFile | None = None
    architecture: Architecture | None = None
    head: Head = field(default_factory=Head)
    alias: str | None = None  # the named model that it was opened as
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the settings
    stop: tuple[str, ...] = ()
    token_rules: TokenRules | None = None
    preamble: tuple[Mapping[str, str], ...] = ()  # messages that open every conversation
    projector: Path | None = None  # the file or checkpoint that has its towers
    encoders: Mapping[Modality, Any] = field(default_factory=dict)  # a bundle's own, each a `media.encoder.Encoder`
    modalities: frozenset[Modality] = frozenset()  # of those that run
    media_problems: Mapping[Modality, str] = field(default_factory=dict)  # why the others cannot be used

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.file.metadata if self.file else {}

    @property
    def can_generate(self) -> bool:
        """A causal model that was made for embeddings may have no logits."""
        return self.causal and (self.graph is None or "logits" in self.graph.outputs)

    def check_generates(self) -> None:
        if self.head.reranks:
            raise ModelError(f"{self.name} is a reranker, which writes no text; use Engine.rerank")
        if self.head.labels:
            raise ModelError(f"{self.name} is a classifier, which writes no text; use Engine.classify")
        if not self.can_generate:
            raise ModelError(f"{self.name} is an embedding model, which writes no text; use Engine.embed")

    def chunk_size(self, options: Options) -> int | None:
        """An encoder's text must fit in one step, and so must a picture whose tokens see each other."""
        if not self.causal:
            return options.chunk_size or min(self.context_length, _MAX_ENCODED_TOKENS)
        if not (self.projector and self.architecture and self.architecture.two_way_tokens):
            return options.chunk_size
        least = min(max(self.architecture.two_way_tokens, options.image_tokens or 0), _MAX_ENCODED_TOKENS)
        return least if least > (options.chunk_size or DEFAULT_CHUNK) else options.chunk_size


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
    if is_drafter(file):
        raise ModelError(f"{file.path} is a drafter; open its model and give this as `draft`")
    built = build_model(file, options.context_length)
    keys = {setting: f"general.sampling.{_GGUF_SPELLINGS.get(setting, setting)}" for setting in _SAMPLING}
    recommended = {setting: file.metadata.get(key) for setting, key in keys.items()}
    return Model(
        name=name,
        graph=built.graph,
        file=file,
        architecture=built.architecture,
        trained_context=built.trained_context,
        context_length=built.context_length,
        vocabulary_size=built.vocabulary_size,
        width=built.width,
        causal=built.causal,
        long_rope=built.long_rope,
        head=built.head,
        vocabulary=vocabulary or Vocabulary.from_metadata(file.metadata, str(file.path)),
        chat_template=template_source(file.metadata),
        defaults=sampling_defaults(name, recommended),
        stop=tuple(filter(None, read_strings(Fields(file.path, file.metadata), "general.sampling.stop"))),
        token_rules=read_token_rules(file.path, file.metadata, built.vocabulary_size),
        digest=file.digest,
        files=file.files,
        compile=lambda options: compile_graph(built.graph, options, built.context_length),
    )
