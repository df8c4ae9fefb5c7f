"""The reader of `.litertlm`, `.task` and weights-only `.bin` files. It imports the `litert` extra on first use."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovenbird.backends.program import Program
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import DeviceError, ModelError, OptionError, needing_extra
from ovenbird.base.options import Options
from ovenbird.formats.mapped import MappedFile
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.formats.bundle import Bundle, Graphs
from ovenbird.litert.formats.gemma import GemmaWeights
from ovenbird.loading.model import Model, model_from_file, sampling_defaults
from ovenbird.loading.sources import Source
from ovenbird.vocabulary.vocabulary import Vocabulary

_KEY_AND_VALUE_BYTES = 4  # two float16s
if TYPE_CHECKING:
    from ovenbird.litert.formats.bundle import Bundle, Graphs


def load(source: Source, options: Options) -> Model:
    name = source.name
    cache = DiskCache(options.cache_folder)
    bundle = _read(source.path, cache)
    from ovenbird.litert.formats.gemma import GemmaWeights
    from ovenbird.litert.text import read_text

    text = read_text(bundle)
    if isinstance(bundle.model, GemmaWeights):
        model = model_from_file(name, bundle.model.model_file(cache), options, text.vocabulary)
    else:
        model = _with_own_graph(name, bundle, bundle.model, text.vocabulary, options)
    defaults = sampling_defaults(name, bundle.text.sampling)
    return replace(model, chat_template=text.template, stop=text.stop, defaults=defaults)


def load_vocabulary(source: Source) -> Vocabulary:
    bundle = _read(source.path)
    from ovenbird.litert.text import read_text

    return read_text(bundle).vocabulary


def describe(source: Source, options: Options) -> dict[str, Any]:
    """It compiles and converts nothing."""
    bundle = _read(source.path)

    return facts(bundle)


def prepare(source: Source, options: Options) -> None:
    """A bundle's weights are packed for the signatures that an engine chooses, so there is nothing to do yet."""


def _read(path: Path, cache: DiskCache | None = None) -> "Bundle":
    with needing_extra("litert", path, ModelError):
        from ovenbird.litert.formats.bundle import read_bundle

    return read_bundle(MappedFile(path, cache))


def _with_own_graph(name: str, bundle: "Bundle", graphs: "Graphs", vocabulary: Vocabulary, options: Options) -> Model:
    from ovenbird.litert.backend.decoder import Decoder

    path, decoder = bundle.file.path, Decoder.of(graphs)
    stated = bundle.text.context if 0 < bundle.text.context < decoder.capacity else decoder.capacity
    context = options.context_length or stated
    if context > decoder.capacity:
        raise OptionError(
            f"context_length={context} is more than the {decoder.capacity} tokens that the cache of {path} holds; "
            "lower it, or export the model with a larger --cache_length"
        )

    def compile_bundle(options: Options) -> Program:
        if options.device != "cpu":
            raise DeviceError(
                f"{path} carries its own graph, which runs only with device='cpu', not {options.device!r}; "
                "for other devices use a GGUF or the checkpoint of the model"
            )
        if options.cache_type != "f16":
            raise OptionError(f"the graph in {path} fixes the type of its cache; leave cache_type out")
        with needing_extra("litert", path, ModelError):
            from ovenbird.litert.backend.program import compile_decoder

        return compile_decoder(decoder, options, context)

    return Model(
        name=name,
        trained_context=stated,
        context_length=context,
        vocabulary_size=decoder.vocabulary_size,
        width=0,  # the graph returns no hidden states
        vocabulary=vocabulary,
        chat_template=None,
        digest=lambda: bundle.file.digest,
        compile=compile_bundle,
        mapped=(bundle.file,),
    )


def facts(bundle: Bundle) -> dict[str, Any]:
    text = bundle.text
    settings = {
        "start": text.start,
        "stops": text.stops,
        "sampling": {name: float(f"{value:.6g}") for name, value in text.sampling.items() if math.isfinite(value)},
        "roles": {role: affixes._asdict() for role, affixes in text.roles.items()},
        "chat_template": text.template,
    }
    return {
        "path": str(bundle.file.path),
        "format": bundle.format,
        "file_bytes": len(bundle.file.data),
        **(_of_weights(bundle.model) if isinstance(bundle.model, GemmaWeights) else _of_graphs(bundle.model)),
        "tokenizer": "tokenizer.json" if isinstance(bundle.tokenizer, str) else "SentencePiece",
        **{key: value for key, value in settings.items() if value},
        "sections": [{"name": section.name, "bytes": len(section.data)} for section in bundle.sections],
    }


def _of_graphs(graphs: Graphs) -> dict[str, Any]:
    signatures = list(graphs.decoder.signatures)
    try:
        decoder = Decoder.of(graphs)
    except ModelError as error:
        return {"signatures": signatures, "cannot_run": str(error)}
    weights = sum(len(model.section.data) for model in (graphs.decoder, *graphs.embedders.values()))
    per_token = sum(math.prod(cache.row) for cache in decoder.caches.values()) * decoder.cache_dtype.itemsize
    return {
        "signatures": signatures,
        "context_length": decoder.capacity,
        "vocabulary_size": decoder.vocabulary_size,
        "layers": len(decoder.caches) // 2,
        "cache_type": decoder.cache_dtype.name,
        "memory": _memory(weights, per_token, decoder.capacity),
    }


def _of_weights(model: GemmaWeights) -> dict[str, Any]:
    metadata, sizes = model.metadata, model.parameters.transformer
    context = metadata[f"{metadata['general.architecture']}.context_length"]
    per_token = sizes.layers * (sizes.kv_heads or sizes.heads) * sizes.head_size * _KEY_AND_VALUE_BYTES
    tensors = [
        {"name": name, "type": dtype, "shape": list(shape), "bytes": len(data)}
        for name, (dtype, shape, data) in model.weights.items()
    ]
    weights = sum(len(weight.data) for weight in model.weights.values())
    return {"metadata": metadata, "tensors": tensors, "memory": _memory(weights, per_token, context)}


def _memory(weights: int, per_token: int, context: int) -> dict[str, int]:
    """Bytes, counting every layer's cache in full."""
    full = per_token * context
    return {
        "weights": weights,
        "cache_per_token": per_token,
        "context_length": context,
        "cache_at_context_length": full,
    }
