"""What can be said of a model without loading it, from its header or its config.json."""

import hashlib
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovenbird import Engine
from ovenbird.base.errors import OvenbirdError
from ovenbird.formats.checkpoint import read_json
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.model_formats import CHECKPOINT, GGUF
from ovenbird.loading.ollama.chat import template_of_blob
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.projector import modalities_of
from ovenbird.loading.readers import chat_template_of
from ovenbird.loading.sources import Source
from ovenbird.models import architectures
from ovenbird.models.head import RANK_POOLING
from ovenbird.speech.qwen import transcribes
from ovenbird.vocabulary.special_tokens import INFILL_SPELLINGS

log = logging.getLogger(__name__)

LANGUAGE_JOBS = ("chat", "embeddings", "tokens")
EMBEDDING_JOBS = ("embeddings", "tokens")
RERANKING_JOBS = ("rerank", "tokens")
SPEECH_JOBS = ("transcription",)

_REASONS = re.compile(r"<think>|enable_thinking|reasoning_content|\[THINK\]|<\|channel\|>")
_GENERATING_CLASS = re.compile(r"ForCausalLM|ForConditionalGeneration|LMHeadModel")


@dataclass(kw_only=True)
class Card:
    """A model's description, from its header. Loading the model corrects whatever that left open.

    `jobs` are the kinds of request that it answers, and its other `abilities` are tools, thinking, insert, vision
    and audio. `metadata` has the header's single values. `num_ctx` is the context that its `modelfile` asks for.
    """

    jobs: tuple[str, ...] = LANGUAGE_JOBS
    abilities: set[str] = field(default_factory=lambda: {"tools"})  # A template that has none is taught a syntax.
    is_embedder: bool = False  # a decoder that was trained to embed, though it may still write
    context_length: int | None = None
    format: str = ""
    family: str = ""
    parameters: int = 0
    weight_type: str = ""
    size: int = 0
    modified: float = 0.0
    digest: str = ""
    template: str = ""
    has_go_template: bool = False  # `template` is the translation of its Modelfile's
    metadata: Mapping[str, Any] = field(default_factory=dict)
    modelfile: Modelfile = field(default_factory=Modelfile)
    num_ctx: int | None = None

    def learn_from(self, engine: Engine) -> None:
        if engine.can_rerank:
            self.jobs = (*LANGUAGE_JOBS, "rerank") if engine.can_generate else RERANKING_JOBS
        else:
            self.jobs = LANGUAGE_JOBS if engine.can_generate else EMBEDDING_JOBS
        if transcribes(engine):
            self.jobs += SPEECH_JOBS
        self.set_template(engine.chat_template)
        self.context_length = engine.context_length
        self.weight_type = _file_type(engine.metadata.get("general.file_type")) or self.weight_type
        if engine.tokenizer.can_infill:
            self.abilities.add("insert")
        self.abilities -= {"vision", "audio"}
        if engine.can_see:
            self.abilities.add("vision")
        if engine.can_hear:
            self.abilities.add("audio")

    def set_template(self, template: object) -> None:
        self.template = template if isinstance(template, str) else ""
        self.abilities.discard("thinking")
        if _REASONS.search(self.template):
            self.abilities.add("thinking")


def read_card(source: Source) -> Card:
    """A damaged model gets a card too: what is wrong with it is for the request that loads it to hear."""
    card = Card()
    try:
        _read_files(card, source)
        card.format = source.format.name
        if source.format.speech:
            card.jobs = SPEECH_JOBS
            card.family = "whisper"
        elif source.format is GGUF:
            _read_gguf(card, source)
        elif source.format is CHECKPOINT:
            _read_checkpoint(card, source)
        _read_modelfile(card, source)
        if "chat" in card.jobs:
            card.abilities |= {"vision"} if source.named and "mmproj" in source.named.keys else modalities_of(source)
        if "audio" in card.abilities and card.family.startswith("qwen3"):
            card.jobs += SPEECH_JOBS
    except (OvenbirdError, OSError) as error:
        log.info("%s cannot be described: %s", source.name, error)
    return card


def _read_files(card: Card, source: Source) -> None:
    files = [file for file in source.path.iterdir() if file.is_file()] if source.path.is_dir() else [source.path]
    states = [file.stat() for file in files]
    card.size = sum(state.st_size for state in states)
    card.modified = max((state.st_mtime for state in states), default=0.0)
    # Clients use the digest to tell models apart, which does not take reading gigabytes.
    identity = source.manifest.path.read_bytes() if source.manifest else ascii((source.path, card.modified)).encode()
    if source.named and len(source.named.keys) > 1:  # It is more than another name for its source.
        identity += ascii(source.named.keys).encode()
    card.digest = hashlib.sha256(identity).hexdigest()


def _read_modelfile(card: Card, source: Source) -> None:
    card.modelfile = modelfile = source.modelfile()
    card.num_ctx = modelfile.context_length(card.context_length)
    own = card.template or (None if source.manifest else template_of_blob(card.metadata))
    card.set_template(chat_template_of(source, card.metadata, own))
    is_jinja = card.template in ("", own, source.named and source.named.keys.get("chat_template"))
    card.has_go_template = bool(modelfile.template) and not (is_jinja or modelfile.renderer)


def _read_gguf(card: Card, source: Source) -> None:
    file = read_gguf(source.path)
    values = {key: value for key, value in file.metadata.items() if _is_single(value)}
    card.family = str(values.get("general.architecture", ""))
    card.set_template(values.pop("tokenizer.chat_template", None))
    card.metadata = values
    card.context_length = _count(values.get(f"{card.family}.context_length"))

    pooling = values.get(f"{card.family}.pooling_type")
    if pooling == RANK_POOLING or "cls.output.weight" in file.tensors:
        card.jobs = RERANKING_JOBS
    elif values.get(f"{card.family}.attention.causal") is False:
        card.jobs = EMBEDDING_JOBS
    elif pooling:
        card.is_embedder = True
    if {"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"} & values.keys():
        card.abilities.add("insert")

    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        weights[tensor.type.name] += math.prod(tensor.shape)
    card.parameters = weights.total()
    card.weight_type = _file_type(values.get("general.file_type")) or max(weights, key=weights.__getitem__, default="")


def _ranks_by_question(model_type: str) -> bool:
    architecture = architectures.by_model_type().get(model_type)
    return bool(architecture and architecture.ranking_question)


def _read_checkpoint(card: Card, source: Source) -> None:
    config = read_json(source.path / "config.json")
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    card.format = "safetensors"
    card.family = str(config.get("model_type", ""))
    card.context_length = _count(text_config.get("max_position_embeddings") or text_config.get("n_positions"))
    card.weight_type = str(config.get("dtype") or config.get("torch_dtype") or "")
    card.metadata = {"general.architecture": card.family}

    classes = str(config.get("architectures") or "")
    is_two_way = config.get("is_causal") is False or config.get("use_bidirectional_attention") is True
    if "ForSequenceClassification" in classes:
        card.jobs = RERANKING_JOBS
    elif is_two_way or (classes and not _GENERATING_CLASS.search(classes)):
        card.jobs = EMBEDDING_JOBS
    elif "rerank" in source.name.lower() and _ranks_by_question(card.family):  # Its config is that of a language model.
        card.jobs = (*LANGUAGE_JOBS, "rerank")
    elif (source.path / "modules.json").exists():
        card.is_embedder = True

    tokenizer_file = source.path / "tokenizer_config.json"
    tokenizer = read_json(tokenizer_file) if tokenizer_file.exists() else {}
    if (template := source.path / "chat_template.jinja").exists():
        card.set_template(template.read_bytes().decode(errors="replace"))
    else:
        card.set_template(tokenizer.get("chat_template"))
    added_tokens = str(tokenizer.get("added_tokens_decoder"))
    if any(spelling in added_tokens for spelling in INFILL_SPELLINGS["prefix"]):
        card.abilities.add("insert")


def _file_type(number: object) -> str:
    """Such as Q4_K_M, which names a mixture of types."""
    from gguf.constants import LlamaFileType

    names = {kind.value: kind.name for kind in LlamaFileType if kind is not LlamaFileType.GUESSED}
    return names.get(number, "").removeprefix("MOSTLY_").removeprefix("ALL_") if isinstance(number, int) else ""


def _is_single(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
